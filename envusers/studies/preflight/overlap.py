"""Finds a server that takes its calls one at a time, before the soak spends most of the time limit waiting for it."""

from envusers.studies.context import Context

USERS = 4


def takes_calls_one_by_one(part: Context, op: str, alone_s: float) -> bool:
    """A few sessions each take one turn at the same moment. `alone_s` is the latency of `op` with no load."""
    spec = part.short_episodes((1, 1), (0, 0), always=True).thinking(0, 0)
    spec = spec.changed(users=part.whole_groups(USERS), hold=True, threshold=None)
    calls = part.play("run", spec, keep=lambda found: False).summary["ops"].get(op)
    if not calls or calls["failed"]:
        return False
    # One by one, the median call waits for at least one other, and the last for all three.
    return (calls["ms"]["p50"] or 0) > 1500 * alone_s and (calls["ms"]["max"] or 0) > 3000 * alone_s
