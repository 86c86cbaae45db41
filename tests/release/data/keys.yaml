# The keys that release dc7a5f1 wrote in its result files. `tests/released_keys.py` checks a file against a section.
#
# Each line has the path of an object, and then its keys. `$` is the whole file, and `*` is any key, such as a tool's
# name. A path that reaches a list goes on into its items, and at least one of them must have each key.
# The sections of a run are named after its shape. A later one has only the keys that the earlier ones lack.

pool/run.json:
  $: [format, name, started_at, plan, shape, seed, user_count, run_time_s, users, bundled_server, settings, data_digest,
    versions, platform]
  $.users: [name, protocol, plan, hosts]
  $.settings: [min_turns, max_turns, think_min, think_max, think, reset_data, action, tool_weights, exclude_tools,
    empty_args, verify, wait, seed, shape, rl_steps, train_time, group_size, hold, reuse_sessions, keep, abort_style,
    episodes, arrival_rate, stop_after_turns, linger, reset_concurrency, hosts, client_timeout, connect_timeout,
    close_timeout, max_reply_size, ca_file, source_addresses, ws_engine, ws_compression, attach_session, mcp_dialect,
    new_connection_per_call, envs_per_user, threshold, max_lag_ms, gpus, server_pid, monitor_url, fixture, out,
    metrics_port]
  $.versions: [python, envusers, locust, gevent, websocket-client, websockets, geventhttpclient]

pool/summary.json:
  $: [format, verdict, reasons, notes, wall_s, episodes, reward, failures, failure_rows, failed_episodes, episode,
    queue, groups, labels, sessions, turns, rates, ops, tools, hosts, measures, agent_errors, server, generator,
    arrivals, rl_steps, step_cost, thresholds, seed]
  $.episodes: [started, ok, failed, aborted, incomplete]
  $.reward: [count, mean, min, max]
  $.failures: [connect, capacity, timeout, disconnected, protocol, reset_failed, server_error, session_lost, user_error]
  $.failure_rows: [phase, kind, reason, count]
  $.failed_episodes: [index, scenario, host, kind, reason, detail, phase, turn]
  $.episode: [ms]
  $.episode.ms: [min, p50, p90, p95, p99, max, mean]
  $.queue: [ms]
  $.queue.ms: [min, p50, p90, p95, p99, max, mean]
  $.sessions: [peak]
  $.turns: [count, per_second]
  $.rates: [fail_ratio, fail_ratio_ruled_out, episodes_per_second, agent_error_ratio, effective_concurrency]
  $.ops: [connect, reset, list_tools, tool_call, verify, done, close]
  $.ops.*: [count, failed, fail_ratio, agent_errors, unanswered, ms, generator_delay_ms, clock, by_timer, reply_bytes]
  $.ops.*.ms: [min, p50, p90, p95, p99, max, mean]
  $.ops.*.generator_delay_ms: [min, p50, p90, p95, p99, max, mean]
  $.ops.*.reply_bytes: [mean, max]
  $.tools.*: [count, failed, fail_ratio, agent_errors, unanswered, ms, generator_delay_ms, clock, by_timer, reply_bytes]
  $.tools.*.ms: [min, p50, p90, p95, p99, max, mean]
  $.tools.*.generator_delay_ms: [min, p50, p90, p95, p99, max, mean]
  $.tools.*.reply_bytes: [mean, max]
  $.hosts.*: [episodes, ops]
  $.hosts.*.episodes: [ok, failed, aborted, incomplete]
  $.hosts.*.ops.*: [count, failed, fail_ratio, agent_errors, unanswered, ms, generator_delay_ms, clock, by_timer,
    reply_bytes]
  $.hosts.*.ops.*.ms: [min, p50, p90, p95, p99, max, mean]
  $.hosts.*.ops.*.generator_delay_ms: [min, p50, p90, p95, p99, max, mean]
  $.hosts.*.ops.*.reply_bytes: [mean, max]
  $.measures.*: [count, min, p50, p90, p95, p99, max, mean]
  $.server: [rss_peak_bytes, pss_peak_bytes, children_peak, zombies_peak, threads_peak, descriptors_peak,
    descriptors_used_peak_ratio, cpu_peak_percent, system_cpu_peak_percent, system_memory_peak_percent, sessions_peak,
    queue_depth_peak, cpu_s]
  $.generator: [lag_p99_ms, lag_max_ms, cpu_s, rss_peak_bytes, workers]
  $.generator.workers: [worker, lag_p99_ms, lag_max_ms, cpu_s, cpu_peak_percent, rss_peak_bytes, lost]
  $.arrivals: [offered, missed, never_started, late_ms]
  $.arrivals.late_ms: [min, p50, p90, p95, p99, max, mean]
  $.thresholds: [threshold, metric, value, shown, passed]

pool/episodes.jsonl:
  $: [index, user, worker, step, group, outcome, start_s, end_s, queue_s, late_s, host, scenario, turns, turns_planned,
    reward, agent_errors, think_s, op_s, slowest, failure, labels, info]
  $.op_s: [connect, reset, list_tools, tool_call, verify, done, close]
  $.slowest: [op, tool, turn, ms]
  $.failure: [kind, reason, detail, phase, turn]

pool/histograms.json:
  $: [ops, tools, measures, episode, queue]
  $.ops: [connect, reset, list_tools, tool_call, verify, done, close]
  $.ops.*: [ms, delay_ms, failed, agent_errors, unanswered, by_timer, reply_bytes, largest_reply_bytes]
  $.ops.*.ms: [min, max, sum, buckets]
  $.ops.*.delay_ms: [min, max, sum, buckets]
  $.tools.*: [ms, delay_ms, failed, agent_errors, unanswered, by_timer, reply_bytes, largest_reply_bytes]
  $.tools.*.ms: [min, max, sum, buckets]
  $.tools.*.delay_ms: [min, max, sum, buckets]
  $.measures.*: [min, max, sum, buckets]
  $.episode: [min, max, sum, buckets]
  $.queue: [min, max, sum, buckets]

oversample/summary.json:
  $.groups: [size, count, damaged]
  $.rl_steps: [step, start_s, wall_s, ideal_s, env_cost_s, split_s, held_by, episodes, failed, groups, groups_damaged]
  $.rl_steps.split_s: [queue, connect, reset, turns, verify, done, think, generator]
  $.rl_steps.held_by: [index, user, scenario, outcome, turns, slowest]
  $.rl_steps.held_by.slowest: [op, tool, turn, ms]
  $.step_cost: [wall_mean_s, ideal_mean_s, env_cost_mean_s, overhead, gpus, idle_gpu_hours_per_1000_steps]

oversample/episodes.jsonl:
  $: [think_planned_s]

oversample/timeseries.jsonl:
  $: [t_s, users, sessions, queued, in_flight, episodes, resets, turns, turns_planned, ops, tools, server, generator]
  $.episodes: [started, ok, failed, aborted, incomplete]
  $.server: [rss_bytes, pss_bytes, cpu_percent, busiest_cpu_percent, cpu_s, children, zombies, threads, descriptors,
    descriptors_used_ratio, processes, system_cpu_percent, system_memory_percent, system_available_bytes, cores,
    sessions, queue_depth]
  $.generator: [lag_max_ms, cpu_percent, rss_bytes]
  $.ops.*: [count, failed, p50, p95, p99, max]
  $.tools.*: [count, failed, p50, p95, p99, max]

lockstep/episodes.jsonl:
  $: [thinks_s]

check.json:
  $: [format, command, hosts, bundled_server, interrupted, verdict, answer, protocol, dialect, episode, tools, sessions,
    idle, reset_data, next_command, seen, notes]
  $.episode: [verdict, reasons, failure, refusal, reward, guessed_actions, ops]
  $.episode.ops.*: [count, failed, median_ms]
  $.tools: [listed, accepted, tried]
  $.tools.tried: [name, result, ms, words]
  $.sessions: [asked, admitted, refusal, failure, unfinished]
  $.idle: [answered, unanswered]
  $.idle.answered: [longest_survived_s, shortest_fatal_s, rungs]
  $.idle.answered.rungs: [gap_s, survived, failure]
  $.idle.unanswered: [longest_survived_s, shortest_fatal_s, rungs]
  $.idle.unanswered.rungs: [gap_s, survived, failure]
  $.idle.unanswered.rungs.failure: [kind, reason, detail, phase, turn]
  $.seen: [request, answer]

capacity.json:
  $: [format, command, hosts, bundled_server, interrupted, verdict, answer, max_sessions, limit, at_least, confirmed,
    thresholds, workload, reset_rate, timeouts, target, replicas, saturation, trials, notes]
  $.workload: [turns_mean, think_mean_s]
  $.reset_rate: [per_second, at_least, concurrency]
  $.timeouts: [connect_s, client_s]
  $.trials: [users, outcome, held, full, memory_bytes, turn_p95_ms, reset_p95_ms, cpu_peak_percent, reasons, directory]

soak.json:
  $: [format, command, hosts, bundled_server, interrupted, verdict, answer, leaks, waves, episodes, episodes_per_step,
    endings, resources, steps]
  $.leaks: [resource, per_episode, interval, endings, every_ending, per_step, runs_out_at_step]
  $.resources: [memory, slots, descriptors, threads, children, zombies]
  $.resources.*: [status, growth]
  $.resources.*.growth: [per_episode, low, high, total, lately, typical]
  $.steps: [wave, ending, episodes, refused, before, after]
  $.steps.before: [memory, slots, descriptors, threads, children, zombies]
  $.steps.after: [memory, slots, descriptors, threads, children, zombies]

integrity.json:
  $: [format, command, hosts, bundled_server, interrupted, verdict, answer, mismatches, foreign_markers,
    mismatch_example, foreign_marker_example, mismatches_by_kind, unconfirmed, unconfirmed_example, failed_episodes,
    seed, sessions, values_compared, rewards_compared, marked_sessions, varying_fields, by_turn]
  $.mismatch_example: [kind, turn, field, expected, found, script, calls]
  $.mismatch_example.calls: [turn, op, request]
  $.foreign_marker_example: [turn, op, own_marker, foreign_marker, script, calls]
  $.foreign_marker_example.calls: [turn, op, request]
  $.sessions: [alone, loaded]
  $.by_turn: [turn, sessions, mismatches, foreign_markers]

suite.json:
  $: [format, time_taken, trial_states, last_update, passed, failures, not_passed, experiments]
  $.trial_states: [TERMINATED, ERROR]
  $.experiments: [name, file, attempts, verdict]
  $.experiments.attempts: [verdict, reasons, directory, time_taken, figures]
  $.experiments.attempts.figures: [episodes, turns_per_second, reward_mean, reset_p95_ms, turn_p50_ms, turn_p95_ms,
    server_cpu_s]
  $.experiments.attempts.figures.episodes: [started, ok, failed, aborted, incomplete]

sweep.json:
  $: [format, command, hosts, bundled_server, interrupted, verdict, answer, series, cells]
  $.series: [mode, wait_seconds, max_batch, limit, sizes]
  $.series.sizes: [num_requests, valid_runs, invalid_runs, success_ratio, passed, cause, total_p99, connect_p99,
    requests_per_second]
  $.cells: [mode, url, num_requests, batch_size, wait_seconds, repetition, timestamp, hardware, successful, failed,
    error_rate, total_wall_time, connect_p50, connect_p95, connect_p99, reset_p50, reset_p95, reset_p99, step_p50,
    step_p95, step_p99, total_min, total_max, total_avg, total_p50, total_p90, total_p95, total_p99,
    requests_per_second, effective_concurrency, unique_pids, unique_sessions, unique_hosts, directory, invalid_because,
    failures, failed_thresholds, sessions_peak, generator_lag_p99_ms]
