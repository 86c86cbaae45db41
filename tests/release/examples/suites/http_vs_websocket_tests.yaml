# One seeded workload over OpenEnv's WebSocket and over its HTTP routes. The closing table has a row for each.
# HTTP is stateless: the server builds an env for every request, so compare costs and not rewards.
# It runs against the bundled server. For your own, add `host: http://...` to the options.

websocket:
  run: episodes
  options: &workload
    seed: 1
    min-turns: 20
    max-turns: 20
    think-min: 0.05
    think-max: 0.2
  matrix: &sizes
    users: [10, 100]

http:
  run: openenv_http
  options: *workload
  matrix: *sizes
