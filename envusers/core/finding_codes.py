"""The catalogue of findings: what each code means, how severe it is, and what to do about it."""

from typing import Literal, NamedTuple

Severity = Literal["fail", "invalid", "warning", "note"]
"""The first two decide the verdict. A warning must be read before trusting a pass, and a note need not be."""


class Code(NamedTuple):
    severity: Severity
    meaning: str
    remedy: str
    total: str = ""
    """A clause for the findings of several runs together, with their `{count}` and `{of}` added up."""
    is_symptom: bool = False
    """Whether another finding usually names its cause. It is then listed after the others of its severity."""


_READ_SOONER = (
    "Spread the users over more cores with --processes, or raise the last figure of net.ipv4.tcp_rmem on the "
    "generator to four times the largest reply."
)

CODES = {
    # Any run.
    "episodes_failed": Code(
        "fail",
        "Episodes failed.",
        "Look for the error in the server's log. The run's report quotes its words.",
        total="{count:,} of {of:,} episodes failed",
        is_symptom=True,
    ),
    "threshold_missed": Code(
        "fail",
        "A --threshold was not met, or had no data.",
        "Run more replicas, or find the slow line with `envusers run --stacks`.",
        is_symptom=True,
    ),
    "outage": Code(
        "fail",
        "For a time, the server answered no call properly.",
        "Look in the server's log, and in that of its proxy, at that time.",
        total="{count:,} episodes failed in outages",
    ),
    "server_frozen": Code(
        "fail",
        "The server stopped answering, and stayed so.",
        "Look for a lock that is never released, or output to a pipe that nobody reads. More replicas or a longer "
        "timeout will not help.",
    ),
    "server_paused": Code(
        "warning",
        "For ten seconds or more the server answered nothing, and then it went on.",
        "Look for a blocking call in its event loop, for swapping, or for a paused container.",
        total="the server paused {count:,} times",
    ),
    "rewards_lost": Code(
        "fail",
        "Replayed episodes earned less than their log.",
        "Look for a verifier that turns its own errors into 0. `envusers integrity --replay` shows whether load is the "
        "cause. If the env is not repeatable, allow a share with a threshold on replay.lost_ratio.",
        total="{count:,} of {of:,} replayed episodes earned less than their log",
    ),
    "errors_grow": Code(
        "fail",
        "Errors inside ordinary replies became more common with time or with load.",
        "Look in the server's log for what ran out or broke, and have it report such errors as failures.",
        total="{count:,} of {of:,} late or loaded calls got an error",
    ),
    "replies_turn_empty": Code(
        "fail",
        "Empty replies became more common with time or with load.",
        "Look for a tool that catches an error, such as a used-up quota, and returns nothing.",
        total="{count:,} of {of:,} late or loaded calls got an empty reply",
    ),
    "machine_busy": Code(
        "warning",
        "Other work on the machine held the server back.",
        "Repeat on a quiet machine. If that work is the env's own, such as its database, give it more cores.",
    ),
    "memory_spike": Code(
        "warning",
        "One call took many times the memory of the others.",
        "Limit what one call may allocate, or leave room for several such calls at once.",
    ),
    "close_failed": Code(
        "fail",
        "Reused sessions could not be closed.",
        "Look for the error in the server's log.",
        total="{count:,} reused sessions failed to close",
    ),
    "locustfile_error": Code(
        "fail", "The locustfile raised an exception outside an episode.", "Read the traceback in the log."
    ),
    "other_users_failed": Code(
        "fail", "Requests of plain Locust users in the same run failed.", "Read Locust's table of failures."
    ),
    "exit_code_set": Code(
        "fail", "A listener in the locustfile set an exit code other than 0.", "Look in the log for its reason."
    ),
    "mostly_errors": Code(
        "invalid",
        "Over nine tenths of the turns got an error, whoever's fault it was.",
        "Give good calls with --action or --replay. If the calls are right, the server is broken.",
        total="{count:,} of {of:,} turns got an error",
    ),
    "nothing_measured": Code(
        "invalid", "No turn was played, or no turn called the env.", "Let the run play for longer.", is_symptom=True
    ),
    "verify_refused": Code("invalid", "Every verify call was refused.", "If the env has no verifier, drop --verify."),
    "generator_lagged": Code(
        "invalid", "The generator lagged by more than --max-lag-ms.", "Raise --processes, with a free core for each."
    ),
    "generator_exhausted": Code(
        "invalid",
        "The generator ran out of ports or file descriptors.",
        "Give more addresses with --source-addresses, or raise `ulimit -Hn`.",
        total="{count:,} episodes failed in the generator",
    ),
    "threshold_undecided": Code(
        "invalid", "A threshold depends on latencies that are only upper bounds.", _READ_SOONER
    ),
    "worker_lost": Code("invalid", "A worker process was lost.", "Look in that worker's log, and repeat the run."),
    "run_broken": Code(
        "invalid",
        "The run could not start or go on, or was killed, or the locustfile stopped its users.",
        "Look in the log for the cause, and repeat the run.",
    ),
    "strict": Code(
        "fail",
        "There were warnings, and --strict was given.",
        "Fix the cause of each warning, or allow it with --waive CODE.",
        is_symptom=True,
    ),
    "results_not_saved": Code(
        "invalid", "A result file could not be written.", "Free some space, or choose another --out."
    ),
    "blame_unclear": Code(
        "warning",
        "Errors were blamed on the agent by their words alone, or an observation reports an error that nothing "
        "explains.",
        "Say whose fault these errors are with --agent-error or --server-error.",
        total="{count:,} calls ended with an error of unclear blame",
    ),
    "client_would_fail": Code(
        "warning",
        "A call broke a default limit of the protocol's official client.",
        "Raise that limit in the trainer's client.",
    ),
    "latency_upper_bound": Code(
        "warning",
        "Many latencies include time that replies waited for the generator.",
        _READ_SOONER,
    ),
    "mostly_refused": Code(
        "warning",
        "Over half of the turns were agent errors.",
        "Give real calls with --replay, a locustfile or --action, so that real work is measured.",
        total="{count:,} of {of:,} turns were refused",
    ),
    "env_blocks_loop": Code(
        "warning",
        "A Python env does blocking work on the event loop, which stops every other episode.",
        "Move that call to `asyncio.to_thread`. --env-runner threads avoids it for a plain function, and "
        "--env-runner processes for any.",
    ),
    "env_holds_gil": Code(
        "warning",
        "A Python env computes in Python, so its threads share one core.",
        "--env-runner processes avoids this. More threads do not help.",
    ),
    "env_calls_wait": Code(
        "warning",
        "A Python env's calls wait longer for each other than they take.",
        "Raise --env-workers. Use --env-runner threads for an env that waits, and processes for one that computes.",
    ),
    "env_needs_main_thread": Code(
        "warning",
        "A Python env uses signals, which work only on the main thread.",
        "--env-runner processes avoids this. Or replace the signal with another kind of time limit.",
    ),
    "env_shares_random": Code(
        "warning",
        "A Python env's episodes share the process-wide random generator, so a seed does not fix an episode.",
        "Give each env a `random.Random(seed)` of its own. --env-runner processes avoids this.",
    ),
    "env_shares_state": Code(
        "warning",
        "A default argument or a class attribute of a Python env changes, and all episodes in a process share it.",
        "Unless it is a cache, make it anew in `reset`. --env-runner processes separates episodes that run together, "
        "but not those that follow each other.",
    ),
    "proxy_watched": Code(
        "warning",
        "The watched process is a proxy, so the server's own memory and CPU were not measured.",
        "Give --server-pid or --server-metrics for each replica behind it.",
    ),
    "reward_differs_from_log": Code(
        "warning",
        "Replayed episodes got other rewards than their log.",
        "Run `envusers integrity --replay` to see whether the load is the cause.",
        total="{count:,} of {of:,} replayed episodes got another reward than their log",
    ),
    "reward_shift": Code(
        "warning",
        "Returns changed during the run, by more than chance explains.",
        "Unless the later episodes play other tasks, look in the server's log for a verifier that fails silently.",
    ),
    "server_near_limit": Code(
        "warning",
        "The server used nine tenths of its limit on descriptors, memory or processes.",
        "Raise that limit, or run more replicas.",
    ),
    "replica_slow": Code(
        "warning",
        "The turns of one replica took much longer than those of others.",
        "Look at that replica's machine and log, or take it out of the load balancer. It holds up every RL step.",
    ),
    "replica_lost": Code(
        "fail",
        "One replica died, stopped answering or was restarted. With no failed episode, it warns.",
        "Look for the cause in that replica's log. `envusers drill` shows what such a loss costs an RL step.",
    ),
    "uneven_spread": Code(
        "warning",
        "Sessions were not spread evenly over the replicas.",
        "Have the load balancer pick the replica with the fewest connections (least_conn in nginx, leastconn in "
        "HAProxy). A hash of the client's address sends all of one trainer's sessions to one replica.",
    ),
    "server_oom_kill": Code(
        "warning",
        "The kernel killed a process in the server's cgroup for lack of memory.",
        "Give the server more memory, make a session smaller, or run more replicas.",
    ),
    "server_throttled": Code(
        "warning",
        "The CPU limit of the server's cgroup held it back.",
        "Raise the CPU limit of the server's container, or run more replicas.",
    ),
    "server_zombies": Code(
        "warning",
        "Many children of the server had exited and were not reaped.",
        "Wait for each child process after it exits, or run the server under an init such as tini.",
    ),
    "sessions_dropped_together": Code(
        "warning",
        "Many sessions were lost within the same second.",
        "Look at that moment for a restart, an OOM kill, a proxy's timeout, or a blocked loop that missed its pings.",
        total="{count:,} sessions were lost together with others",
    ),
    "stopped_early": Code(
        "warning", "The run was stopped before it had played all that was asked.", "Let the run play to its end."
    ),
    "unknown_tool_name": Code(
        "warning",
        "A name in --tool-weights or --exclude-tools matches no tool that the server listed.",
        "Correct the name. `envusers check` lists the server's tools.",
    ),
    # Any study.
    "server_lost": Code(
        "fail",
        "The server exited, or stopped accepting connections.",
        "Look in the server's own log, and in the kernel's log for an out-of-memory kill.",
    ),
    "server_restarted": Code(
        "fail",
        "The server's processes were replaced during the test.",
        "Look in the server's own log for a crash, and in the kernel's log for an out-of-memory kill.",
    ),
    "cut_short": Code(
        "invalid", "The study ended before it had its answer.", "If time ran out, raise --time-limit.", is_symptom=True
    ),
    "run_failed": Code("fail", "One of the study's runs failed.", "Read the run's report.", is_symptom=True),
    "run_invalid": Code(
        "invalid", "One of the study's runs cannot judge the server.", "Read the run's report.", is_symptom=True
    ),
    # compare
    "fails_now": Code("fail", "Run B failed by its own verdict, and run A passed.", "Read the report of run B."),
    "more_errors": Code(
        "fail", "Run B has more failed episodes, errors or empty replies than run A.", "Read the errors in B's report."
    ),
    "returns_fell": Code(
        "fail", "The same workload earns less in run B.", "Look at what has changed in the verifier or the tasks."
    ),
    "more_memory": Code(
        "fail", "The server took more memory in run B.", "Run `envusers soak` to tell a leak from a larger session."
    ),
    "slower": Code(
        "fail", "Calls or RL steps took longer in run B.", "Find the slow line with `envusers run --stacks`."
    ),
    "not_comparable": Code(
        "invalid", "A run is invalid, or the two played different workloads.", "Repeat both with the same options."
    ),
    "comparison_unclear": Code(
        "invalid",
        "The runs are too short, or a figure got much worse and noise may be why.",
        "Play more episodes or RL steps, with the same --seed.",
    ),
    "returns_rose": Code(
        "warning", "The same workload earns more in run B.", "Check that the verifier has not become easier to pass."
    ),
    "both_fail": Code("warning", "Both runs failed by their own verdicts.", "Read the report of run B."),
    "no_baseline": Code(
        "warning",
        "The suite given as --baseline has no results of this experiment.",
        "Use the results of this suite as the next baseline.",
    ),
    # check
    "does_not_work": Code(
        "fail",
        "The server speaks no known protocol, or cannot play one episode or a few at once.",
        "Fix this first, and repeat `envusers check` until it passes.",
    ),
    "check_unfinished": Code(
        "invalid",
        "A step of the check was not played to its end.",
        "Raise --client-timeout, if the server is that slow.",
    ),
    "idle_connections_dropped": Code(
        "warning",
        "The server closes an idle HTTP connection while the official client would reuse it.",
        "Raise the server's keep-alive time above the client's.",
    ),
    "idle_sessions_die": Code(
        "warning",
        "The server ended an idle session. In a preflight this is a failure if the gap is one that the workload has.",
        "Raise the idle timeout of the server, or of its proxy, above your longest generation.",
    ),
    "short_ping_timeout": Code(
        "warning",
        "A session died within 20 s while its client did not answer pings.",
        "Raise the server's ping timeout, or keep the trainer's event loop free while it generates.",
    ),
    # capacity
    "no_session_held": Code(
        "fail",
        "Not even one session passed a trial.",
        "Repeat `envusers check` until it passes, and see whether one session alone can meet the thresholds.",
    ),
    "limit_unknown": Code(
        "invalid",
        "The trials that would have found the limit were invalid.",
        "Give the generator idle cores, or raise --processes.",
    ),
    "session_cap": Code(
        "fail",
        "The server admits fewer sessions than the training needs.",
        "Raise the server's session limit (max_concurrent_envs in OpenEnv), or run more replicas.",
    ),
    "descriptors": Code(
        "fail",
        "The server runs out of file descriptors below the sessions needed.",
        "Raise the server's `ulimit -n`, or run more replicas.",
    ),
    "memory": Code(
        "fail",
        "The server runs out of memory below the sessions needed.",
        "Give the server more memory, make a session smaller, or run more replicas.",
    ),
    "blocked_loop": Code(
        "fail",
        "A blocking call stops the server's event loop, so that all sessions wait for each other.",
        "Move the blocking call into a thread, or use its async form.",
    ),
    "burst_dropped": Code(
        "fail",
        "Connections were lost when many sessions started at once.",
        "Limit how many rollouts start at once in the trainer, or raise the server's accept backlog.",
    ),
    "rate_limit": Code(
        "fail",
        "The limit is on calls in a period, not on sessions.",
        "Raise that limit, or have the trainer pace its calls below it. If it is that of a service behind the server, "
        "replicas share it.",
    ),
    "server_worn_out": Code(
        "fail",
        "After some number of calls even one session fails, and time does not help.",
        "Look in the server's log for what it used up. Restart it, and run `envusers soak`. "
        "More replicas only delay this.",
    ),
    "capacity_shrank": Code(
        "warning",
        "A number of sessions that had passed failed later in the same search.",
        "Read what the soak found, and look in the server's log for errors that come at random.",
    ),
    "slow_at_target": Code(
        "warning",
        "The server held the sessions asked for, but its turns were much slower than alone.",
        "Check that you can afford the cost per step, or else run more replicas.",
    ),
    # integrity
    "shared_state": Code(
        "fail",
        "A session's replies held text that another session had sent.",
        "Give each session its own env object, database and working directory.",
    ),
    "replies_differ": Code(
        "fail",
        "The same calls got other replies under load than alone.",
        "Look for state that sessions share. If the field may vary, use `envusers integrity --ignore`.",
    ),
    "rewards_differ": Code(
        "fail",
        "The same episodes got other rewards under load than alone.",
        "Look for state that sessions share, and for a timeout that silently gives a reward of 0.",
    ),
    "state_kept": Code(
        "fail",
        "A reset on a reused session kept the state of the last episode.",
        "Clear all state in the reset, or have the trainer open a new session for each episode.",
    ),
    "state_corrupted": Code(
        "fail",
        "The same episodes got other replies at the end than at the start, and kept getting them.",
        "Look for a file, a table or a global that an episode changes and no reset restores, or for a used-up quota. "
        "Restart the server before you test again.",
    ),
    "episodes_unrepeatable": Code(
        "warning",
        "Some episodes do not repeat even alone, so their rewards were left out.",
        "Have the env draw its random numbers from the reset's seed, and log that seed.",
    ),
    "silent_reset": Code(
        "fail",
        "The server restarted an episode without an error.",
        "Make the server report a lost episode as an error, and not start a new one.",
    ),
    "late_reply": Code(
        "fail",
        "A reply was held back, and then answered the next request.",
        "Fix the server's reply order, and have the trainer drop a connection after any timeout.",
    ),
    "integrity_unclear": Code(
        "invalid",
        "Too little could be compared, or the differences were too rare to rule out chance.",
        "Raise --rounds, or give episodes that earn a reward with --replay.",
    ),
    "seed_ignored": Code(
        "warning",
        "The same seed, data and calls gave different observations.",
        "Seed the env's random numbers in its reset, if the rollouts of a group must start alike.",
    ),
    "reused_reset_differs": Code(
        "warning",
        "With the same seed and data, a second reset of a session gave another reply than a first.",
        "Clear all state in the reset, or have the trainer open a new session for each episode.",
    ),
    # soak
    "leaks_memory": Code(
        "fail",
        "The server's memory grows with each episode.",
        "Free a session's objects however it ends. Until then, restart the server on a schedule.",
    ),
    "leaks_slots": Code(
        "fail",
        "The server has fewer free session slots with each episode.",
        "Free the slot in a `finally` block, so that every way of ending a session reaches it.",
    ),
    "leaks_sessions": Code(
        "fail",
        "The server keeps one more closed session with each episode.",
        "Delete a session's state when its episode is verified or its session is closed.",
    ),
    "leaks_descriptors": Code(
        "fail",
        "The server's open files and sockets grow with each episode.",
        "Close a session's files and sockets however it ends.",
    ),
    "leaks_threads": Code(
        "fail",
        "The server's threads grow with each episode.",
        "Stop a session's threads or its executor however it ends.",
    ),
    "leaks_children": Code(
        "fail",
        "The server's child processes grow with each episode.",
        "End a session's child processes however it ends.",
    ),
    "leaks_zombies": Code(
        "fail",
        "The server's unreaped child processes grow with each episode.",
        "Wait for each child process after it exits, or run the server under an init such as tini.",
    ),
    "leaks_latency": Code(
        "fail",
        "The server's calls get slower with each episode.",
        "Find the growing call with `envusers run --stacks`. Until it is fixed, restart on a schedule.",
    ),
    "refused_from_start": Code(
        "fail",
        "The server did not admit the soak's first batch of sessions.",
        "Lower -u, or raise the server's session limit.",
    ),
    "memory_unread": Code(
        "invalid",
        "The server's memory could not be read, so a leak is not ruled out.",
        "Give --server-pid, or run `envusers agent` on the server's machine and give --monitor-url.",
    ),
    "soak_too_short": Code(
        "invalid",
        "Too few episodes were played to prove a leak or to rule one out.",
        "Raise --waves or -u. In a preflight, raise --time-limit.",
    ),
    "leak_unconfirmed": Code(
        "invalid",
        "A resource grew fast enough to end the training, and the soak ended before it could have levelled off.",
        "Raise --time-limit.",
        is_symptom=True,
    ),
    "growth_unclear": Code(
        "warning",
        "A resource of the server grew, but unevenly or less and less, as in a warm-up.",
        "Run `envusers soak --cache-life 10m` to see whether it levels off.",
    ),
    "silent_sessions_kept": Code(
        "warning",
        "The server still held the sessions of clients that had gone silent.",
        "End such sessions with pings or an idle timeout, or restart the server with the trainer.",
    ),
    "cancelled_calls_kept": Code(
        "warning",
        "A session that was cancelled during a call kept its slot or worker until the call ended.",
        "Cancel a call's work when its client leaves, or double the session limit.",
    ),
    # preflight
    "rewards_stopped": Code(
        "fail",
        "Episodes earned rewards at first, and from some point on every one got 0.",
        "Look at what computes the reward, and make it report an error when it cannot.",
    ),
    "call_stalled": Code(
        "invalid",
        "A call was still unanswered after far longer than the others took.",
        "Give that call a deadline in the server. If it may take this long, raise --time-limit.",
    ),
    "session_age_limit": Code(
        "fail",
        "Sessions die at an age, however busy they are.",
        "Raise the lifetime of a session or its sandbox, in the server or its platform, above your longest episode.",
    ),
    "group_blocked": Code(
        "fail",
        "A group's other episodes hang when one of them is lost.",
        "Give the wait for a group a deadline in the server, and mask the samples of a group that is incomplete.",
    ),
    "part_unfinished": Code(
        "invalid",
        "A part of the preflight was skipped or cut short.",
        "If time ran out, raise --time-limit. Otherwise read the report of that part.",
        is_symptom=True,
    ),
    "one_slow_call": Code(
        "warning",
        "One call took seconds, and many times as long as the others of its kind.",
        "Give that call a deadline in the server, or oversample and drop the slowest rollouts.",
    ),
    # drill
    "state_lost": Code(
        "fail",
        "After a disruption, episodes went on with lost state or a wrong reward, and without an error.",
        "Make the server refuse a session that it does not know, and keep the load balancer from retrying its calls "
        "on another replica.",
    ),
    "not_recovered": Code(
        "fail",
        "The server did not serve properly again after a disruption.",
        "Look in the server's log. If it is only slow to start, raise --recovery-timeout or --server-timeout.",
    ),
    "drill_unclear": Code(
        "invalid",
        "The drill cannot tell what a disruption does.",
        "Make the episodes longer, with --min-turns or --think-min.",
    ),
    # tune
    "nothing_carries": Code(
        "fail",
        "None of the settings that were tried carries the load.",
        "Try larger values with --vary, or more --replicas.",
    ),
    # sweep
    "sweep_failed": Code(
        "fail",
        "No batch succeeded, a threshold was missed, or the server is not the benchmark env.",
        "Read the causes in the report. For another env, use `envusers capacity`.",
    ),
}
