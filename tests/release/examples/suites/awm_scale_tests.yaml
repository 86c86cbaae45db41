# Agent World Model's stress workload: one RL step of up to 2,000 episodes, about five minutes each.
# It runs against the bundled server. For your own, add `host: http://...` to the options.

awm-step:
  run: awm
  options:
    reset-concurrency: 256
    min-turns: 3
    max-turns: 20
    think-min: 1
    think-max: 20
    client-timeout: 600
    connect-timeout: 60
    verify: true
  matrix:
    users: [256, 2000]
  thresholds:
    - episodes.fail_ratio<1%
    - reset.p95<60s
    - tool_call.p99<5s
