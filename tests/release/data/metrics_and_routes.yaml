# The metrics and web routes of release dc7a5f1.

# Each subject goes with each figure, as in `reset.p95`. The limit has a unit that those metrics take.
thresholds:
  - subjects: &operations [connect, reset, list_tools, tool_call, step, state, verify, done, close]
    figures: &statistics [min, p50, p90, p95, p99, max, mean]
    limit: 2s
  - {subjects: [episode, queue, overhead], figures: *statistics, limit: 500ms}
  - {subjects: *operations, figures: [count, failed, unanswered], limit: 9}
  - {subjects: *operations, figures: [fail_ratio], limit: 1%}
  - {subjects: [episodes], figures: [started, ok, failed, aborted, incomplete, per_second], limit: 9}
  - {subjects: [episodes], figures: [fail_ratio], limit: 1%}
  - subjects: [failures]
    figures: [connect, capacity, timeout, disconnected, protocol, reset_failed, server_error, session_lost, user_error]
    limit: 9
  - {subjects: [agent_errors], figures: [count], limit: 9}
  - {subjects: [agent_errors], figures: [ratio], limit: 1%}
  - {subjects: [sessions], figures: [peak], limit: 9}
  - {subjects: [turns], figures: [count, per_second], limit: 9}
  - {subjects: [reward], figures: [mean, min, max], limit: 0.5}
  - {subjects: [arrivals], figures: [missed], limit: 9}
  - {subjects: [rl_step], figures: [wall, cost], limit: 2m}
  - {subjects: [rl_step], figures: [overhead], limit: 10%}
  - {subjects: [server], figures: [rss_peak, pss_peak], limit: 2GiB}
  - {subjects: [server], figures: [cpu_peak], limit: 150%}
  - {subjects: [server], figures: [children_peak, zombies_peak, threads_peak, descriptors_peak], limit: 9}
  - {subjects: [generator], figures: [lag_p99], limit: 900us}
  - {subjects: [generator], figures: [rss_peak], limit: 500MB}

# The other spellings of a statistic, and the other comparisons.
other_thresholds: [reset.p(95)<1h, reset.avg>0, reset.med>=0, reset.p99.9!=0, reset.count==10]

# The pages of the web UI. The test also posts to /swarm and /stop.
routes: [/, /stats/requests, /metrics, /envusers/live, /envusers/report]

# Each metric has its type, followed by its labels.
prometheus:
  during RL steps:
    envusers_running: [gauge]
    envusers_run_start_time_seconds: [gauge, name, shape]
    envusers_episodes_started_total: [counter]
    envusers_turns_total: [counter]
    envusers_episodes_total: [counter, outcome]
    envusers_episode_failures_total: [counter, kind]
    envusers_episode_duration_seconds: [histogram]
    envusers_queue_wait_seconds: [histogram]
    envusers_reward_mean: [gauge]
    envusers_operation_duration_seconds: [histogram, operation]
    envusers_operation_failures_total: [counter, operation]
    envusers_operation_agent_errors_total: [counter, operation]
    envusers_tool_duration_seconds: [histogram, tool]
    envusers_tool_failures_total: [counter, tool]
    envusers_tool_agent_errors_total: [counter, tool]
    envusers_rl_steps_total: [counter]
    envusers_rl_step_wall_seconds: [gauge]
    envusers_rl_step_ideal_seconds: [gauge]
    envusers_rl_step_env_cost_seconds: [gauge]
    envusers_users: [gauge]
    envusers_sessions: [gauge]
    envusers_queued: [gauge]
    envusers_in_flight: [gauge]
    envusers_server_rss_bytes: [gauge]
    envusers_server_pss_bytes: [gauge]
    envusers_server_cpu_cores: [gauge]
    envusers_server_children: [gauge]
    envusers_server_zombies: [gauge]
    envusers_server_threads: [gauge]
    envusers_server_descriptors: [gauge]
    envusers_server_descriptors_used_ratio: [gauge]
    envusers_server_machine_cpu_ratio: [gauge]
    envusers_server_machine_memory_ratio: [gauge]
    envusers_server_sessions: [gauge]
    envusers_generator_lag_seconds: [histogram]
    envusers_generator_workers: [gauge, state]
    envusers_generator_rss_bytes: [gauge]
    envusers_generator_busiest_cpu_cores: [gauge]
  after a run:
    envusers_verdict: [gauge, verdict]
  during a vector run:
    envusers_server_queue_depth: [gauge]
    # Waiting for this one too lets the run play a whole step before it is stopped.
    envusers_rl_steps_total: [counter]
