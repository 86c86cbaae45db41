smoke:
  run: benchmark
  options: {users: 20, min-turns: 2, max-turns: 2, think-min: 0, think-max: 0.1, wait: 0.1}
  thresholds: ["step.p95<1s"]
