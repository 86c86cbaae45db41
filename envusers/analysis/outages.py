"""Finds the times in which a server answered nothing.

A failure ratio cannot show an outage, because users pause after a failure and so fail few episodes in it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from envusers.core.failures import GENERATOR_FAILURES
from envusers.core.findings import Finding, finding
from envusers.core.records import ALWAYS_ANSWERED, TURN_OPERATIONS, EpisodeRecord
from envusers.core.results import Outage
from envusers.core.text import counted

_SHORTEST_S = 2.0
_FEWEST_FAILURES = 3
_FEWEST_FAILED_TURNS = 10
"""This is higher because a series of failed turns is more likely to be chance than a series of failed calls."""
_MOST_LISTED = 20
_MOST_NAMED = 3


@dataclass
class _Silence:
    """The failures since a host's last good answer."""

    since_s: float = 0.0
    failed: int = 0
    first_call_s: float = 0.0
    last_failure_s: float = 0.0
    lost_connection: bool = False


class Outages:
    def __init__(self) -> None:
        self._open: dict[tuple[str, bool], _Silence] = {}
        """The key is the host, and whether only turns are counted."""
        self._ended: list[Outage] = []
        self._unreachable: set[str] = set()

    def add(self, answered_s: Mapping[tuple[str, str], float], ended: Sequence[EpisodeRecord], sessions: int) -> None:
        """Add one interval of the run. `answered_s` has the time of the last good answer, by host and operation."""
        for (host, op), at_s in answered_s.items():
            if op not in ALWAYS_ANSWERED:
                self._answered(host, False, at_s)
            if op in TURN_OPERATIONS:
                self._answered(host, True, at_s)
        for episode in ended:
            if not (failure := episode.get("failure")) or not (host := episode.get("host", "")):
                continue
            is_full = failure["kind"] == "capacity" and sessions > 0 and failure["phase"] not in TURN_OPERATIONS
            if not (is_full or failure["kind"] == "user_error" or failure["code"] in GENERATOR_FAILURES):
                self._failed(host, False, episode)
                if failure["phase"] in TURN_OPERATIONS:
                    self._failed(host, True, episode)

    def _answered(self, host: str, turns_only: bool, at_s: float) -> None:
        silence = self._open.get((host, turns_only))
        if silence is None or at_s > silence.since_s:
            if silence and len(self._ended) < _MOST_LISTED and (outage := self._outage(host, turns_only, True)):
                self._ended.append(outage)
            self._open[host, turns_only] = _Silence(at_s)

    def _failed(self, host: str, turns_only: bool, episode: EpisodeRecord) -> None:
        silence, failure = self._open.setdefault((host, turns_only), _Silence()), episode["failure"]
        assert failure is not None
        slowest = episode.get("slowest") if failure["kind"] == "timeout" else None
        sent_s = episode["end_s"] - (slowest["ms"] / 1000 if slowest else 0)
        # A call that hung while others were answered is no sign of an outage.
        if sent_s >= silence.since_s:
            silence.first_call_s = min(silence.first_call_s, sent_s) if silence.failed else sent_s
            silence.failed += 1
            silence.last_failure_s = episode["end_s"]
            silence.lost_connection |= failure["kind"] in ("connect", "disconnected")

    def hosts_to_check(self) -> list[str]:
        """Return the hosts that have lost a connection since their last good answer."""
        return [host for (host, turns), silence in self._open.items() if silence.lost_connection and not turns]

    def mark_unreachable(self, host: str) -> None:
        """Record that the host accepts no connection at the end of the run. However short, that is an outage."""
        self._unreachable.add(host)

    def _outage(self, host: str, turns_only: bool, recovered: bool) -> Outage | None:
        silence = self._open[host, turns_only]
        is_long = silence.last_failure_s - silence.first_call_s >= _SHORTEST_S
        is_gone = host in self._unreachable and not turns_only
        if not (is_gone or (is_long and silence.failed >= (_FEWEST_FAILED_TURNS if turns_only else _FEWEST_FAILURES))):
            return None
        return {
            "host": host,
            "from_s": silence.since_s,
            "to_s": silence.last_failure_s,
            "failed": silence.failed,
            "turns_only": turns_only,
            "recovered": recovered,
        }

    def summarise(self) -> list[Outage]:
        """An outage of turns is left out if it overlaps one of all calls."""
        found = [*self._ended, *filter(None, (self._outage(host, turns, False) for host, turns in self._open))]
        whole = [outage for outage in found if not outage["turns_only"]]
        of_turns = [each for each in found if each["turns_only"] and not any(_overlap(each, other) for other in whole)]
        return sorted(whole + of_turns, key=lambda outage: outage["from_s"])


def _overlap(one: Outage, other: Outage) -> bool:
    return one["host"] == other["host"] and one["from_s"] <= other["to_s"] and other["from_s"] <= one["to_s"]


def outage_findings(outages: Sequence[Outage]) -> Iterator[Finding]:
    for outage in outages[:_MOST_NAMED]:
        calls = "turns" if outage["turns_only"] else "calls"
        start = f"{outage['from_s']:,.1f} s into the run" if outage["from_s"] else "the start of the run"
        end = f"until {outage['to_s']:,.1f} s" if outage["recovered"] else "to its end"
        yield finding(
            "outage",
            f"There was an outage: {outage['host']} answered no {calls} properly from {start} {end}, and "
            f"{counted(outage['failed'], 'episode')} failed in that time.",
            count=outage["failed"],
        )
