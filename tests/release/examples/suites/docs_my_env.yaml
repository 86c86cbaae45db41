my-env:
  run: agent.py
  server: uvicorn app:app --port {port}
  options:
    verify: true                     # a switch
    tags: [act, read]                # several values
    reset-data: [{task_idx: 0}]      # JSON
  matrix: {users: [16, 256]}
  stop: {episode_reward_mean: 0.5, timesteps_total: 1e4, time_total_s: 600}
  retries: 1
