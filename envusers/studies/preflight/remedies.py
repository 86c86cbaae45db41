"""What to do about each finding of a preflight, by the finding's code. `{part}` stands for the part that made it."""

REMEDIES = {
    # These findings make the answer no go.
    "does_not_work": "Fix this first, and repeat `envusers check` until it passes.",
    "session_cap": "Raise the server's session limit (max_concurrent_envs in OpenEnv), or run more replicas.",
    "descriptors": "Raise the server's `ulimit -n`, or run more replicas.",
    "memory": "Give the server more memory, make a session smaller, or run more replicas.",
    "blocked_loop": "Move the blocking call into a thread, or use its async form.",
    "burst_dropped": "Limit how many rollouts start at once in the trainer, or raise the server's accept backlog.",
    "episodes_failed": "Look for the error in the server's log. The report of the part {part} quotes its words.",
    "threshold_missed": "Run more replicas, or find the slow line with `envusers run --stacks`.",
    "shared_state": "Give each session its own env object, database and working directory.",
    "replies_differ": "Look for state that sessions share. If the field may vary, use `envusers integrity --ignore`.",
    "state_kept": "Clear all state in the reset, or have the trainer open a new session for each episode.",
    "silent_reset": "Make the server report a lost episode as an error, and not start a new one.",
    "late_reply": "Fix the server's reply order, and have the trainer drop a connection after any timeout.",
    "rewards_stopped": "Look at what computes the reward, and make it report an error when it cannot.",
    "idle_sessions_die": "Raise the idle timeout of the server, or of its proxy, above your longest generation.",
    "server_lost": "Look in the server's own log, and in the kernel's log for an out-of-memory kill.",
    "part_failed": "Read the report of the part {part}.",
    # These make it cannot tell.
    "part_invalid": "Remove that cause and repeat, or run the part {part} alone.",
    "part_unfinished": "Remove that cause and repeat. If time ran out, raise --time-limit.",
    # These are warnings.
    "slow_at_target": "Check that you can afford the cost per step, or else run more replicas.",
    "one_slow_call": "Give that call a deadline in the server, or oversample and drop the slowest rollouts.",
    "growth_unclear": "Run `envusers soak --waves 32`, or repeat with a longer --time-limit.",
    "short_ping_timeout": "Raise the server's ping timeout, or keep the trainer's event loop free while it generates.",
    "silent_sessions_kept": "Make sure that pings or an idle timeout end such sessions, or restart with the trainer.",
    "cancelled_calls_kept": "Cancel a call's work when its client leaves, or double the session limit.",
    "idle_connections_dropped": "Raise the server's keep-alive time above the client's.",
    "client_would_fail": "Raise that limit in the trainer's client.",
    "reward_differs_from_log": "Run `envusers integrity --replay` to see whether the load is the cause.",
    "reward_shift": "Compare the early and the late episodes in the report of the part {part}.",
    "seed_ignored": "Seed the env's random numbers in its reset, if the rollouts of a group must start alike.",
    "reused_reset_differs": "Clear all state in the reset, or have the trainer open a new session for each episode.",
    "mostly_refused": "Give real calls with --replay, a locustfile or --action, so that real work is measured.",
    "blame_unclear": "Say whose fault these errors are with --agent-error or --server-error.",
    "proxy_watched": "Give the server's own process with --server-pid.",
}

LEAK_REMEDIES = {
    "memory": "Free a session's objects however it ends. Until then, restart the server on a schedule.",
    "slots": "Free the slot in a `finally` block, so that every way of ending a session reaches it.",
    "descriptors": "Close a session's files and sockets however it ends.",
    "threads": "Stop a session's threads or its executor however it ends.",
    "children": "End a session's child processes however it ends.",
    "zombies": "Wait for each child process after it exits, or run the server under an init such as tini.",
    "latency": "Find the growing call with `envusers run --stacks`. Until it is fixed, restart on a schedule.",
}
