"""Reads the time series for two things that totals hide: a machine that others kept busy, and a spike of memory."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import fmean, median

from envusers.core.findings import Finding, finding
from envusers.core.results import TimeRow
from envusers.core.text import duration, elapsed, size

_FULL_PERCENT = 90
_LEAST_SHARE_OF_OTHERS = 0.25
_FEWEST_BUSY_ROWS = 5
_LEAST_WAIT_S = 3.0
_LEAST_SHARE_OF_THE_RUN = 0.2
_LEAST_SHARE_OF_ITS_CPU = 0.5

_LEAST_SPIKE_BYTES = 100e6
_SPIKE_FACTOR = 10
_FEWEST_PEERS = 3
_MOST_CANDIDATES = 3
_NEAR_ROWS = 2
_ROWS_TO_FALL = 10


def machine_findings(rows: Sequence[TimeRow]) -> Iterator[Finding]:
    """The server must have waited for a core, and for long, while the machine was full of other work."""
    waited_s = used_s = 0.0
    shares = []
    for before, row in pairwise(rows):
        server = row["server"]
        if (server.get("system_cpu_percent") or 0) >= _FULL_PERCENT and server.get("cpu_percent") is not None:
            ours = (server["cpu_percent"] + sum(row["generator"]["cpu_percent"])) / (server["cores"] or 1)
            if (share := (server["system_cpu_percent"] - ours) / 100) >= _LEAST_SHARE_OF_OTHERS:
                shares.append(share)
                waited_s += _rise(before, row, "cpu_waited_s")
                used_s += _rise(before, row, "cpu_s")
    if len(shares) >= _FEWEST_BUSY_ROWS and waited_s >= max(
        _LEAST_WAIT_S, _LEAST_SHARE_OF_THE_RUN * (rows[-1]["t_s"] - rows[0]["t_s"]), _LEAST_SHARE_OF_ITS_CPU * used_s
    ):
        yield finding(
            "machine_busy",
            f"For {elapsed(len(shares))}, other work took {fmean(shares):.0%} of the CPU of the server's machine and "
            f"left none free. The server ran for {elapsed(used_s)} and waited {elapsed(waited_s)} for a core, so its "
            "latencies and its cost per step are higher than the env's own.",
        )


def spike_findings(rows: Sequence[TimeRow]) -> Iterator[Finding]:
    """A rise of memory is a spike if seconds with as much work had nothing like it.

    A rise that stays may be a warm-up, unless such seconds came before it.
    """
    rises = [0.0, *(_rise(before, row, "rss_risen_bytes") for before, row in pairwise(rows))]
    large = sorted((i for i, rise in enumerate(rises) if rise >= _LEAST_SPIKE_BYTES), key=lambda i: -rises[i])
    work = [_work_near(rows, i) for i in range(len(rows))] if large else []
    for i in large[:_MOST_CANDIDATES]:
        rise, row = rises[i], rows[i]
        peers = [
            j for j in range(1, len(rows)) if j != i and all(2 * work[j][k] >= n for k, n in work[i].items() if n > 2)
        ]
        levels = [each["server"]["rss_bytes"] or 0 for each in rows[max(0, i - _NEAR_ROWS) : i + _ROWS_TO_FALL]]
        place = min(i, _NEAR_ROWS)
        if min(levels[place:]) > min(levels[:place]) + rise / 2:
            peers = [j for j in peers if j < i - _NEAR_ROWS and work[j]["calls"]]
        if len(peers) >= _FEWEST_PEERS and (usual := median(rises[j] for j in peers)) * _SPIKE_FACTOR <= rise:
            yield finding(
                "memory_spike",
                f"{elapsed(row['t_s'])} into the run, a process of the server took {size(rise)} more memory within a "
                f"second. In other seconds with as many calls it took {size(usual)}."
                f"{_slowest_call(rows[i - 1 : i + 2])}",
                bytes=rise,
            )
            return


def _rise(before: TimeRow, row: TimeRow, key: str) -> float:
    earlier, later = before["server"].get(key), row["server"].get(key)
    return 0.0 if earlier is None or later is None else max(0.0, float(later - earlier))


def _work_near(rows: Sequence[TimeRow], index: int) -> Counter[str]:
    """Samples and calls are not counted at the same moments, so the neighbouring rows count too."""
    near = rows[max(0, index - _NEAR_ROWS) : index + _NEAR_ROWS]
    work = Counter({"started": near[-1]["episodes"]["started"] - near[0]["episodes"]["started"]})
    for row in near:
        work.update({op: calls["count"] for op, calls in row["ops"].items()})
    work["calls"] = work.total() - work["started"]
    work["in flight"] = max(row["in_flight"] for row in near)
    return work


def _slowest_call(rows: Sequence[TimeRow]) -> str:
    calls = [(each["max"] or 0, name) for row in rows for name, each in (row["ops"] | row["tools"]).items()]
    slowest = max((call for call in calls if call[1] != "tool_call"), default=None)
    return f" The slowest call at that time was to {slowest[1]} ({duration(slowest[0])})." if slowest else ""
