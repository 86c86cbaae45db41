"""Joins the findings of a preflight's parts, so that one cause gives one finding. Nothing here does I/O."""

from collections.abc import Collection, Iterable

from envusers.core.findings import Finding, merged

_OF_FAILED_EPISODES = (
    *("episodes_failed", "outage", "no_session_held", "capacity_shrank", "limit_unknown", "refused_from_start"),
    *("sessions_dropped_together", "check_unfinished", "leak_unconfirmed", "soak_too_short", "integrity_unclear"),
)
_OF_A_FULL_SERVER = (*_OF_FAILED_EPISODES, "session_cap", "idle_sessions_die", "slow_at_target", "server_near_limit")
_OF_A_LOST_SERVER = (
    *_OF_A_FULL_SERVER,
    *("leaks_slots", "session_age_limit", "burst_dropped", "blocked_loop", "call_stalled", "memory_unread"),
    *("late_reply", "silent_reset", "client_would_fail", "one_slow_call", "server_paused", "growth_unclear"),
    *("silent_sessions_kept", "short_ping_timeout", "server_worn_out", "nothing_measured"),
)
_OF_LOST_REWARDS = ("reward_differs_from_log", "reward_shift", "integrity_unclear")
_EXPLAINS: dict[str, tuple[str, ...]] = {
    "server_lost": (*_OF_A_LOST_SERVER, "server_frozen", "server_restarted", "replica_lost"),
    "server_restarted": _OF_A_LOST_SERVER,
    "server_frozen": _OF_A_LOST_SERVER,
    "rate_limit": (*_OF_A_FULL_SERVER, "leaks_slots", "session_age_limit", "server_worn_out", "state_corrupted"),
    "leaks_slots": (*_OF_A_FULL_SERVER, "server_worn_out", "growth_unclear"),
    "leaks_descriptors": (*_OF_FAILED_EPISODES, "descriptors", "server_worn_out"),
    "leaks_memory": ("memory",),
    # The figures of a server include those of its children.
    "leaks_children": ("leaks_memory", "leaks_descriptors", "leaks_threads"),
    "server_worn_out": (*_OF_FAILED_EPISODES, "idle_sessions_die", "session_age_limit", "state_corrupted"),
    "session_age_limit": ("idle_sessions_die",),
    **dict.fromkeys(("session_cap", "descriptors", "memory", "burst_dropped", "uneven_spread"), _OF_FAILED_EPISODES),
    "blocked_loop": (*_OF_FAILED_EPISODES, "one_slow_call", "call_stalled"),
    "shared_state": ("replies_differ", "rewards_differ", "rewards_lost", *_OF_LOST_REWARDS),
    "rewards_stopped": ("state_corrupted", "rewards_differ", "rewards_lost", *_OF_LOST_REWARDS),
    "state_corrupted": ("rewards_lost", *_OF_LOST_REWARDS),
    "rewards_differ": ("rewards_lost", *_OF_LOST_REWARDS),
    "rewards_lost": _OF_LOST_REWARDS,
    "memory_unread": ("proxy_watched",),
    "errors_grow": ("mostly_errors", "mostly_refused", "rewards_stopped"),
    "mostly_errors": ("mostly_refused", "blame_unclear"),
}
"""What follows from each of these findings, when it is more than a warning."""


def joined(findings: Iterable[Finding], waived: Collection[str]) -> list[Finding]:
    """Return one finding for each cause. A cause that is waived explains nothing, so its effects still decide."""
    found = list(findings)
    causes = {each["code"] for each in found if each["severity"] in ("fail", "invalid")} - set(waived)
    effects = {code for cause in causes for code in _EXPLAINS.get(cause, ())}
    rank = ("note", "warning", "invalid", "fail").index
    worst = {
        (each["code"], _about(each)): each["severity"] for each in sorted(found, key=lambda e: rank(e["severity"]))
    }
    kept = [
        each for each in found if each["code"] not in effects and each["severity"] == worst[each["code"], _about(each)]
    ]
    order = list(_EXPLAINS)
    return sorted(merged(kept), key=lambda each: order.index(each["code"]) if each["code"] in order[:5] else len(order))


def _about(found: Finding) -> object:
    return found.get("data", {}).get("about")
