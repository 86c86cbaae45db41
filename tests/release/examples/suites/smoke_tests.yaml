# A few seconds against the bundled server: envusers suite suites/smoke_tests.yaml

smoke:
  run: benchmark
  options: {users: 20, min-turns: 2, max-turns: 2, think-min: 0, think-max: 0.1, wait: 0.1}
  thresholds: ["step.p95<1s"]

tools-on-a-started-server:
  run: episodes
  server: envusers serve --port {port} --tool-delay 5ms
  options:
    users: 20
    max-turns: 5
    think-min: 0
    think-max: 0.1
    reset-data: [{scenario: shop, task_idx: 0}, {scenario: shop, task_idx: 1}]
  thresholds: ["reset.p95<2s", "tool_call.p95<1s", "sessions.peak>=2"]
  retries: 1

# RLlib's pass rule: a mean return of 0.9, at 200 turns in 20 s or faster.
reward-and-throughput:
  run: benchmark
  options: {users: 10, wait: 0.05}
  stop: {episode_reward_mean: 0.9, timesteps_total: 200, time_total_s: 20}
