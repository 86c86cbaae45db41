"""The catalogue of warnings. A warning is something that a person must read before trusting a pass."""

from collections.abc import Sequence

from envusers.core.findings import RunWarning

WARNINGS = {
    "blame_unclear": "Errors were blamed on the agent by their words alone, or an observation reports an error that "
    "nothing explains.",
    "cancelled_calls_kept": "A session that was cancelled during a call kept its slot or worker until the call ended.",
    "capacity_shrank": "A number of sessions that had passed failed later in the same search.",
    "client_would_fail": "A call broke a default limit of the protocol's official client.",
    "growth_unclear": "A resource of the server grew, but unevenly or less and less, as in a warm-up.",
    "idle_connections_dropped": "The server closes an idle HTTP connection while the official client would reuse it.",
    "idle_sessions_die": "The server ended a session that was idle for longer than the workload usually is.",
    "latency_upper_bound": "Many latencies include time that replies waited for the generator.",
    "mostly_refused": "Over half of the turns were agent errors.",
    "one_slow_call": "One call took seconds, and many times as long as the others of its kind.",
    "proxy_watched": "The watched process is a proxy, so the server's own memory and CPU were not measured.",
    "reused_reset_differs": "With the same seed and data, a second reset of a session gave another reply than a first.",
    "reward_differs_from_log": "Replayed episodes got other rewards than their log.",
    "reward_shift": "Returns changed during the run, by more than chance explains.",
    "seed_ignored": "Resets with the same seed and data gave different observations.",
    "server_near_limit": "The server used nine tenths of its limit on descriptors, memory or processes.",
    "server_oom_kill": "The kernel killed a process in the server's cgroup for lack of memory.",
    "server_throttled": "The CPU limit of the server's cgroup held it back.",
    "server_zombies": "Many children of the server had exited and were not reaped.",
    "sessions_dropped_together": "Many sessions were lost within the same second.",
    "short_ping_timeout": "A session died within 20 s while its client did not answer pings.",
    "silent_sessions_kept": "The server still held the sessions of clients that had gone silent.",
    "slow_at_target": "The server held the sessions asked for, but its turns were much slower than alone.",
    "stopped_early": "The run was stopped before it had played all that was asked.",
    "unknown_tool_name": "A name in --tool-weights or --exclude-tools matches no tool that the server listed.",
}
"""What each code means. `docs/verdicts.md` has a paragraph on each."""


def warning(code: str, message: str) -> RunWarning:
    if code not in WARNINGS:
        raise ValueError(f"the catalogue has no warning {code!r}")
    return {"code": code, "message": message}


def strict_reasons(warnings: Sequence[RunWarning]) -> list[str]:
    """The reason why --strict fails a result that has these warnings. The list is empty if it has none."""
    codes = ", ".join(dict.fromkeys(each["code"] for each in warnings))
    return [f"With --strict any warning is a failure, and these were raised: {codes}."] if warnings else []
