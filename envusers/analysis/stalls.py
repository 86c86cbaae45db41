"""Decides when a call has waited too long, and when a whole server has stopped answering."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from envusers.core.findings import Finding, finding
from envusers.core.histogram import Histogram
from envusers.core.records import ALWAYS_ANSWERED, EpisodeRecord, turn_operations
from envusers.core.results import TimeRow
from envusers.core.tally import CallTally
from envusers.core.text import counted, elapsed

PROBE_S = 5.0
"""How long a silent server is given to answer a plain HTTP request."""

_SHORTEST_STALL_S = 2.0
_STALL_OF_A_FIRST_CALL_S = 5.0
_LONG_S = 30.0
_ENOUGH_CALLS = 20
_SHORTEST_FREEZE_S, _LONGEST_FREEZE_S = 10.0, 60.0
_CALLS_OF_A_FREEZE = 6


def stall_limit_s(ms: Histogram) -> float:
    """How long a call may wait, given the latencies of its operation. An earlier stall cannot raise that far."""
    if not ms.count:
        return _STALL_OF_A_FIRST_CALL_S
    p90_s, p99_s = ((ms.percentile(percent) or 0) / 1000 for percent in (90, 99))
    limit_s = min(10 * p99_s, max(_LONG_S, 2 * p90_s))
    if ms.count >= _ENOUGH_CALLS:
        limit_s = min(limit_s, max(_STALL_OF_A_FIRST_CALL_S, 3 * ms.max / 1000))
    return max(_SHORTEST_STALL_S, limit_s)


@dataclass
class Silence:
    """A time in which calls to one host were waiting, and no turn was answered."""

    host: str
    from_s: float
    to_s: float
    limit_s: float
    """From this length on it may be a freeze."""
    turns_before: int
    in_flight_before: int
    new_calls: int = 0
    """The calls that were sent after it began, and are waiting or have timed out."""
    timeouts: int = 0
    holds_turns: bool = False
    """Whether a turn is among the calls that wait."""
    is_probed: bool = False
    is_mute: bool = False
    """Whether the host gave no answer to a plain HTTP request either."""
    waits_at: str | None = None
    """The line at which the server's stacks stood."""

    @property
    def is_freeze(self) -> bool:
        """A server whose workers all wait for one lock still answers a plain request, but none of many new turns."""
        is_long = self.to_s - self.from_s >= max(_LONG_S, self.limit_s)
        is_stuck = is_long and self.holds_turns and self.turns_before > 0 and self.new_calls >= _CALLS_OF_A_FREEZE
        return self.is_mute or is_stuck


class Silences:
    def __init__(self) -> None:
        self.open: dict[str, Silence] = {}
        self._paused: list[Silence] = []
        self._answered_s: dict[str, float] = {}

    def add(
        self,
        row: TimeRow,
        hosts: Mapping[str, Mapping[str, CallTally]],
        answered_s: Mapping[tuple[str, str], float],
        failed: Sequence[EpisodeRecord],
    ) -> list[Silence]:
        """Add one interval of the run. Returns the silences that have just become long enough to probe their host."""
        now_s, waits, due = row["t_s"], row["longest_wait_s"], []
        for host, ops in hosts.items():
            turns = turn_operations(ops)
            answers = {
                op: at_s for (each, op), at_s in answered_s.items() if each == host and op not in ALWAYS_ANSWERED
            }
            silence = self.open.get(host)
            # A server that is stuck in its turns may go on resetting. One that was mute has come back.
            if answers and (not silence or silence.is_mute or not silence.holds_turns or answers.keys() & set(turns)):
                self._answered_s[host] = max(answers.values())
                if (ended := self.open.pop(host, None)) and ended.is_mute:
                    ended.to_s = now_s
                    self._paused.append(ended)
            failures = [each["failure"] for each in failed if each.get("host") == host]
            timeouts = [each["phase"] for each in failures if each and each["kind"] == "timeout"]
            if not (waits or timeouts):
                continue
            if host not in self.open:
                from_s = max(self._answered_s.get(host, 0.0), now_s - max(waits.values(), default=0))
                answered = sum(ops[op].ms.count - ops[op].failed for op in turns)
                usual_s = max(((calls.ms.percentile(50) or 0) / 1000 for calls in ops.values()), default=0)
                limit_s = (
                    min(max(_SHORTEST_FREEZE_S, 3 * usual_s), _LONGEST_FREEZE_S) if answered else _LONGEST_FREEZE_S
                )
                self.open[host] = Silence(host, from_s, now_s, limit_s, answered, row["in_flight"] + len(timeouts))
            silence = self.open[host]
            silence.to_s = now_s
            silence.timeouts += len(timeouts)
            silence.holds_turns |= not {*waits, *timeouts}.isdisjoint(turns)
            # With several hosts, the calls in flight may be those of another.
            in_flight = row["in_flight"] if len(hosts) == 1 else 0
            silence.new_calls = max(silence.new_calls, in_flight + silence.timeouts - silence.in_flight_before)
            if not silence.is_probed and now_s - silence.from_s >= silence.limit_s - PROBE_S:
                silence.is_probed = True
                due.append(silence)
        return due

    def frozen_hosts(self) -> Collection[str]:
        return [host for host, silence in self.open.items() if silence.is_freeze]

    def where_it_waits(self) -> str:
        """A sentence with a space before it, or "" if no stacks were read."""
        return next(filter(None, map(_where, self.open.values())), "")

    def findings(self) -> Iterator[Finding]:
        for each in (silence for silence in self.open.values() if silence.is_freeze):
            rest = "not even a plain HTTP request" if each.is_mute else "no turn, although it answers HTTP requests"
            yield finding(
                "server_frozen",
                f"The server at {each.host} froze {elapsed(each.from_s)} into the run, after "
                f"{counted(each.turns_before, 'turn')}. For the {elapsed(each.to_s - each.from_s)} until the end it "
                f"answered {'no call, and ' * each.is_mute}{rest}.{_where(each)}",
                about=each.host,
                turns=each.turns_before,
                waits_at=each.waits_at,
            )
        if longest := max(self._paused, key=lambda each: each.to_s - each.from_s, default=None):
            yield finding(
                "server_paused",
                f"From {elapsed(longest.from_s)} into the run, the server at {longest.host} answered nothing for "
                f"{elapsed(longest.to_s - longest.from_s)}, not even a plain HTTP request.{_where(longest)}",
                count=len(self._paused),
            )


def _where(silence: Silence) -> str:
    return f" Its stacks stood at {silence.waits_at}." if silence.waits_at else ""
