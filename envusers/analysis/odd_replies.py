"""Notices when errors that fail no episode, or empty replies, become more common with time or with load.

A policy can cause either, but not more often because the server is older or fuller. Late turns may differ from early
ones, and one tool from another, so a call is compared only with calls to the same tool in the same turn.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

from envusers.core.findings import Finding, finding
from envusers.core.results import ReplyCounts, RunFigures
from envusers.core.tally import MAX_NAMES
from envusers.core.text import counted, elapsed

ReplyKind = Literal["count", "errors", "empty"]
"""`count` is every reply to a turn that did not fail."""
ReplyKey = tuple[str, int, ReplyKind]
"""The tool or else the operation, the turn, and the kind."""

_ODD_KINDS: tuple[ReplyKind, ...] = ("errors", "empty")
_MOST_PERIODS = 32
_MOST_TURNS = 50
"""Later turns are only counted, which bounds the memory."""
_SURE_Z = 4.5
_FEWEST_EPISODES = 6
_LEAST_RISE = 0.2
_LEAST_FACTOR = 2
_TOTAL_RISE = 0.8
_NEARLY_ALL = 0.95

_ENVELOPE = frozenset(("type", "tool_name", "reward_type", "mimeType", "annotations", "metadata", "_meta", "meta"))
_NO_TEXT = frozenset(("", "[]", "{}", '""', "null", "None"))


def is_empty(observation: Mapping[str, object]) -> bool:
    """Whether a reply has no text where it has a place for some, or has nothing at all."""
    # This runs for every turn, and usually returns at the first text.
    pending: list[Iterable[tuple[object, object]]] = [observation.items()]
    has_number = has_blank = False
    for items in pending:
        for key, value in items:
            if value is None or key in _ENVELOPE:
                continue
            if type(value) is str:
                if len(value) > 8 or value.strip() not in _NO_TEXT:
                    return False
                has_blank = True
            elif type(value) is dict:
                pending.append(value.items())
            elif type(value) is list:
                pending.append(enumerate(value[:2]))
            elif type(value) is not bool:
                has_number = True
    return has_blank or not has_number


class _Rise(NamedTuple):
    z: float
    name: str | None
    """The tool, or None for all of them together."""
    before: tuple[int, int]
    after: tuple[int, int]
    """The odd replies, and all replies."""

    @property
    def size(self) -> float:
        return self.after[0] / self.after[1] - self.before[0] / self.before[1]


class ReplyHistory:
    def __init__(self) -> None:
        self._totals: Counter[tuple[str, ReplyKind]] = Counter()
        self._pending: Counter[ReplyKey] = Counter()
        self._by_period: defaultdict[int, Counter[ReplyKey]] = defaultdict(Counter)
        self._by_sessions: defaultdict[int, Counter[ReplyKey]] = defaultdict(Counter)
        """The keys are powers of two, each the least number of sessions of its band."""
        self._period_s = 1
        self._since_s = 0.0
        self._sessions = 0

    def add(self, counts: Iterable[tuple[str, int, ReplyKind, int]]) -> None:
        for name, turn, kind, count in counts:
            if len(self._totals) < 3 * MAX_NAMES or (name, "count") in self._totals:
                self._totals[name, kind] += count
                if turn <= _MOST_TURNS:
                    self._pending[name, turn, kind] += count

    def close_interval(self, now_s: float, sessions: int) -> None:
        """File the replies since the last call under their time, and under the sessions that were open."""
        if self._pending:
            self._by_period[round(self._since_s) // self._period_s].update(self._pending)
            if most := max(sessions, self._sessions):
                self._by_sessions[1 << most.bit_length() - 1].update(self._pending)
        if len(self._by_period) > _MOST_PERIODS:
            shorter, self._by_period, self._period_s = self._by_period, defaultdict(Counter), 2 * self._period_s
            for period, counts in shorter.items():
                self._by_period[period // 2].update(counts)
        self._pending, self._since_s, self._sessions = Counter(), now_s, sessions

    def summarise(self) -> dict[str, ReplyCounts]:
        totals = self._totals
        return {
            name: {"count": totals[name, "count"], "errors": totals[name, "errors"], "empty": totals[name, "empty"]}
            for name in sorted({name for name, _ in totals})
        }

    def findings(self, episodes: int, *, tasks_differ: bool) -> Iterator[Finding]:
        for kind in _ODD_KINDS:
            if not (names := {name for name, each in self._totals if each == kind}):
                continue
            in_time, in_load = (_clearest(each, kind, names, episodes) for each in (self._by_period, self._by_sessions))
            if in_load and not (in_time and in_time[0].z >= in_load[0].z):
                later = ", which was later in the run" if in_time else ""
                rise, when = in_load[0], (f"with under {counted(in_load[1], 'session')} open", f"with more{later}")
            elif in_time:
                fuller = ", when more sessions were open" if in_load else ""
                rise, first = in_time[0], elapsed(in_time[1] * self._period_s)
                when = f"in the first {first}", f"from then on{fuller}"
            else:
                continue
            yield _finding(kind, rise, *when, is_sure=not tasks_differ or rise.size >= _TOTAL_RISE)


def growth_between(first: RunFigures, second: RunFigures, first_when: str, second_when: str) -> Iterator[Finding]:
    """Compare two runs of the same tasks. The words say how they differ, such as "alone" and "under load"."""
    bands = {
        band: Counter(
            {(name, 0, kind): n[kind] for name, n in run["replies"].items() for kind in ("count", *_ODD_KINDS)}
        )
        for band, run in enumerate((first, second))
    }
    episodes = first["episodes"]["started"] + second["episodes"]["started"]
    for kind in _ODD_KINDS:
        if found := _clearest(bands, kind, set(second["replies"]), episodes):
            yield _finding(kind, found[0], first_when, second_when, is_sure=True)


def _finding(kind: ReplyKind, rise: _Rise, when_before: str, when_after: str, *, is_sure: bool) -> Finding:
    (odd_before, before), (odd, after) = rise.before, rise.after
    got = "got an error" if kind == "errors" else "got an empty reply"
    return finding(
        "errors_grow" if kind == "errors" else "replies_turn_empty",
        f"{odd_before:,} of {counted(before, 'call')}{f' to {rise.name}' if rise.name else ''} {got} {when_before}, "
        f"and {odd:,} of {after:,} {when_after}. "
        + ("The policy does not explain that." if is_sure else "Either the tasks or the server had changed."),
        severity="fail" if is_sure else "warning",
        count=odd,
        of=after,
    )


def _clearest(
    bands: Mapping[int, Counter[ReplyKey]], kind: ReplyKind, names: set[str], episodes: int
) -> tuple[_Rise, int] | None:
    """Return the clearest rise from the lower bands to the higher, with the first of the higher."""
    before, after, found = Counter[ReplyKey](), Counter[ReplyKey](), []
    for counts in bands.values():
        after.update(counts)
    strata: defaultdict[str | None, list[tuple[str, int]]] = defaultdict(list)
    for name, turn, each in after:
        if each == "count" and name in names:
            strata[name].append((name, turn))
    if len(strata) > 1:
        strata[None] = [stratum for group in strata.values() for stratum in group]
    for lower, higher in pairwise(sorted(bands)):
        before.update(bands[lower])
        after.subtract(bands[lower])
        for tool, keys in strata.items():
            tables = [(before[*k, kind], before[*k, "count"], after[*k, kind], after[*k, "count"]) for k in keys]
            if rise := _rise(tool, tables, episodes):
                found.append((rise, higher))
    return max(found, key=lambda each: each[0].z, default=None)


def _rise(name: str | None, tables: Sequence[tuple[int, int, int, int]], episodes: int) -> _Rise | None:
    """The test of Cochran, Mantel and Haenszel. A table has the odd and all replies before, and the same after."""
    excess = variance = weights = 0.0
    for odd_before, before, odd_after, after in tables:
        if before and after:
            count, odd = before + after, odd_before + odd_after
            excess += odd_after - odd * after / count
            variance += before * after * odd * (count - odd) / (count * count * (count - 1))
            weights += before * after / count
    if variance <= 0 or excess < _LEAST_RISE * weights:
        return None
    odd_before, before, odd_after, after = map(sum, zip(*tables, strict=True))
    # The calls of one episode may all go the same way, so together they count as one observation. That cannot explain
    # it if every episode goes that way from one moment on.
    per_episode = max(1.0, (before + after) / max(1, episodes))
    z = excess / math.sqrt(variance * (1 if odd_after >= _NEARLY_ALL * after else per_episode))
    is_large = odd_after / after >= _LEAST_FACTOR * odd_before / before and odd_after >= _FEWEST_EPISODES * per_episode
    return _Rise(z, name, (odd_before, before), (odd_after, after)) if is_large and z >= _SURE_Z else None
