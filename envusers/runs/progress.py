"""Formats what is printed before and during a run."""

from collections.abc import Iterator, Mapping

from envusers.analysis.stalls import stall_limit_s
from envusers.core.results import RunDescription, TimeRow
from envusers.core.tally import CallTally
from envusers.core.text import counted, elapsed, size
from envusers.runs.layout import labelled, wrapped
from envusers.runs.wording import describe_target

_BAR_WIDTH = 20
_SHORTEST_STALL_S = 5.0
_LEFT_OUT_FIRST = ("sessions", "children", "resets", "server sessions", "CPU", "memory", "in flight")


def plan_lines(description: RunDescription, directory: object, estimate: str | None) -> Iterator[str]:
    """`estimate` is a sentence on when the first episodes should end."""
    yield wrapped(f"envusers {description['name']}: {description['plan']}")
    hint = ". Use --host to test your own." if description["bundled_server"] else ""
    yield labelled("Testing", describe_target(description) + hint)
    yield labelled("Episodes", f"{describe_episodes(description)}. {estimate or ''}")
    if thresholds := description["settings"]["threshold"]:
        yield labelled("Thresholds", ", ".join(thresholds))
    yield labelled("Writing", f"to {directory}, with seed {description['seed']}")


def describe_episodes(description: RunDescription) -> str:
    """Say what each class of user plays."""
    users = description["users"]
    return "; ".join(user["plan"] if len(users) == 1 else f"{user['name']}: {user['plan']}" for user in users)


def progress_line(row: TimeRow, width: int) -> str:
    """Describe one row of the time series. The less important figures are left out until the line fits `width`."""
    episodes, server = row["episodes"], row["server"]
    ended = sum(episodes.values()) - episodes["started"]
    failed = f" ({episodes['failed']:,} failed)" if episodes["failed"] else ""
    ours = {
        "episodes": f"{ended:,}/{episodes['started']:,}{failed}",
        "resets": f"{row['resets']:,}",
        "turns": f"{row['turns']:,}/{row['turns_planned']:,}",
        "in flight": f"{row['in_flight']:,}",
        "sessions": f"{row['sessions']:,}",
    }
    memory = server.get("pss_bytes") or server.get("rss_bytes")
    theirs = {
        key: shown(value)
        for key, value, shown in (
            ("server sessions", server.get("sessions"), "{:,}".format),
            ("children", server.get("children"), "{:,}".format),
            ("CPU", server.get("cpu_percent"), "{:.0f}%".format),
            ("memory", memory, size),
        )
        if value is not None
    }
    for left_out in _LEFT_OUT_FIRST:
        line = f"{row['t_s']:5.0f} s  {_pairs(ours)}" + (f" | server {_pairs(theirs)}" if theirs else "")
        if len(line) <= width:
            break
        ours.pop(left_out, None)
        theirs.pop(left_out, None)
    return line[:width]


def _pairs(figures: Mapping[str, str]) -> str:
    return ", ".join(f"{name.removeprefix('server ')} {value}" for name, value in figures.items())


def progress_bar(row: TimeRow, share: float | None, width: int) -> str:
    """`share` is how much of the run is over, or None if the run has no planned end."""
    if share is None:
        return progress_line(row, width)
    bar = f"[{'#' * int(share * _BAR_WIDTH):-<{_BAR_WIDTH}}] {int(share * 100):3}%"
    return (bar + progress_line(row, width - len(bar)))[:width]


def describe_waiting(row: TimeRow) -> str:
    """Say how many calls are waiting for a reply, and how long the oldest has waited."""
    if not (waits := row["longest_wait_s"]):
        return "No call is waiting for a reply."
    op = max(waits, key=waits.__getitem__)
    verb = "is" if row["in_flight"] == 1 else "are"
    return (
        f"{counted(row['in_flight'], 'call')} {verb} waiting for a reply. "
        f"The oldest ({op}) has waited {elapsed(waits[op])}."
    )


def is_stalled(row: TimeRow, ops: Mapping[str, CallTally]) -> bool:
    """Tell whether a call has waited for seconds, and far longer than its operation has needed so far."""
    limits_s = {op: stall_limit_s(calls.ms) for op, calls in ops.items()}
    return any(waited_s > max(_SHORTEST_STALL_S, limits_s.get(op, 0)) for op, waited_s in row["longest_wait_s"].items())
