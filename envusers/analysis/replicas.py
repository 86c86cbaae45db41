"""Totals a run by replica, and names the replica that was slow, the one that was lost, and an uneven spread."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from envusers.core.findings import Finding, finding
from envusers.core.histogram import Histogram
from envusers.core.records import ALWAYS_ANSWERED, WORK_OPERATIONS, EpisodeRecord, turn_operations
from envusers.core.results import ReplicaRow
from envusers.core.server_figures import ReplicaSample
from envusers.core.tally import CallTally, bounded
from envusers.core.text import counted, duration, listed

NOT_NAMED = "(not named)"

_SURE_Z = 4.0
"""A difference of this many standard deviations is not chance, even among many replicas."""
_SLOWER_MS, _SLOWER_SHARE = 100.0, 0.25
_TURNS_PER_EPISODE = 3
"""The turns of one episode resemble each other, so only this many count as separate observations."""
_UNEVEN_FACTOR = 1.5
_LOSSES = ("connect", "disconnected", "timeout")
_LOSSES_IN_A_ROW = 4
_AT_ONCE_S = 1.0
_REPLACED = "its processes were replaced"


@dataclass
class _Replica:
    outcomes: Counter[str] = field(default_factory=Counter)
    ms: dict[str, Histogram] = field(default_factory=dict)
    sessions: int = 0
    sessions_peak: int = 0
    refused: int = 0
    scenarios: set[str] = field(default_factory=set)
    answered_s: float | None = None
    """When it last answered a call properly."""
    losses_s: deque[float] = field(default_factory=lambda: deque(maxlen=4096))
    """When it lost a session, or the balancer gave up on it."""
    dropped_at_once: tuple[int, float] = (0, 0.0)
    """The most sessions that it lost within a second, and when."""
    recent_drops_s: deque[float] = field(default_factory=deque)

    @property
    def episodes(self) -> int:
        return self.outcomes.total()

    @property
    def turn_ms(self) -> Histogram:
        merged = Histogram()
        for op in turn_operations(self.ms):
            merged.merge(self.ms[op])
        return merged


@dataclass
class _Watched:
    started_at: float | None = None
    memory_bytes: int | None = None
    fate: str | None = None
    """What happened to its processes, as a clause."""


class ReplicaTotals:
    """`given` is --replicas, and `demand` the sessions that the run asks for at once.

    A replica goes by the name of its host, if that is in `hosts`, and else by the name that came with its replies.
    If the run has `several_servers`, one for each user class, they are no replicas of each other and nothing is said.
    """

    def __init__(
        self, given: int | None = None, demand: int = 0, hosts: Mapping[str, str] = {}, *, several_servers: bool = False
    ) -> None:
        self.given, self._demand, self._hosts, self._silent = given, demand, hosts, several_servers
        self.addresses: dict[str, str] = {}
        """For a watched replica whose name holds a host name, the same with its IP address."""
        self._replicas = {name: _Replica() for name in hosts.values()}
        self._watched: dict[str, _Watched] = {}

    def _of(self, host: str | None, name: str | None) -> _Replica:
        name = bounded(self._hosts.get(host or "") or name or NOT_NAMED, self._replicas)
        return self._replicas.get(name) or self._replicas.setdefault(name, _Replica())

    def add_calls(self, host: str, name: str | None, op: str, calls: CallTally) -> None:
        if (name or self._hosts) and op in WORK_OPERATIONS:
            self._of(host, name).ms.setdefault(op, Histogram()).merge(calls.ms)

    def add_answer(self, host: str, name: str | None, op: str, at_s: float) -> None:
        if op not in ALWAYS_ANSWERED:
            replica = self._of(host, name)
            replica.answered_s = max(at_s, replica.answered_s or 0.0)

    def add_passed_over(self, name: str, at_s: float) -> None:
        self._of(None, name).losses_s.append(at_s)

    def count_sessions(self, host: str, name: str | None, change: int) -> None:
        replica = self._of(host, name)
        replica.sessions += change
        replica.sessions_peak = max(replica.sessions_peak, replica.sessions)

    def add_episodes(self, records: Sequence[EpisodeRecord]) -> None:
        for record in records:
            replica = self._of(record.get("host"), record.get("replica"))
            replica.outcomes[record["outcome"]] += 1
            if scenario := record.get("scenario"):
                replica.scenarios.add(bounded(scenario, replica.scenarios))
            if failure := record.get("failure"):
                replica.refused += failure["kind"] == "capacity"
                if failure["kind"] in _LOSSES or failure["code"] in ("http_502", "http_504"):
                    replica.losses_s.append(record["end_s"])
                if failure["kind"] == "disconnected":
                    (drops_s := replica.recent_drops_s).append(record["end_s"])
                    while drops_s[0] < record["end_s"] - _AT_ONCE_S:
                        drops_s.popleft()
                    replica.dropped_at_once = max(replica.dropped_at_once, (len(drops_s), drops_s[0]))

    def add_samples(self, samples: Iterable[ReplicaSample], gone: str = "its processes had exited") -> None:
        for name, memory_bytes, started_at in samples:
            watched = self._watched.setdefault(name, _Watched())
            watched.started_at = watched.started_at or started_at
            watched.memory_bytes = max(watched.memory_bytes or 0, memory_bytes or 0) or None
            if started_at is None:
                watched.fate = gone if watched.started_at else "no process of it was found"
            else:
                watched.fate = None if started_at == watched.started_at else _REPLACED

    def _named(self) -> dict[str, _Replica]:
        return {name: each for name, each in self._replicas.items() if name != NOT_NAMED}

    def _watched_by_name(self) -> dict[str, _Watched]:
        """Give each watched replica the name under which its episodes were counted, where one fits."""
        names, matched = list(self._named()), {}
        for name, watched in self._watched.items():
            known_as = {name, self.addresses.get(name, name)}
            fitting = [each for each in names if each in known_as]
            # A metrics page may have a port of its own, and a header may give only the name of the machine.
            if not fitting and sum(_machine(other) == _machine(name) for other in self._watched) == 1:
                fitting = [each for each in names if _machine(each) in set(map(_machine, known_as))]
            matched[fitting[0] if len(fitting) == 1 else name] = watched
        return matched

    def rows(self) -> list[ReplicaRow]:
        """The summary's `by_replica`. It is empty if no replica could be told from another."""
        if self._silent:
            return []
        watched, named = self._watched_by_name(), self._named()
        names = sorted({*named, *(watched if len(watched) > 1 else ())})
        if named and NOT_NAMED in self._replicas and self._replicas[NOT_NAMED].episodes:
            names.append(NOT_NAMED)
        # A watched replica had no episode only if every name that came with a reply is that of a watched one.
        unused = _Replica() if named and named.keys() <= watched.keys() else None
        return [_row(name, self._replicas.get(name, unused), watched.get(name)) for name in names]

    def notes(self) -> Iterator[str]:
        if self._count() > 1 and not self._named() and not self._silent:
            yield (
                "Episodes are not counted by replica, because no reply named one. Have the load balancer add a header "
                "such as X-Upstream, or name its header with --replica-header."
            )

    def _count(self) -> int:
        return max(self.given or 0, len(self._named()), len(self._watched))

    def findings(self) -> list[Finding]:
        if self._silent:
            return []
        named = self._named()
        lost, slow = dict(self._lost(named)), dict(self._slow(named))
        failed = any(each.outcomes["failed"] for each in self._replicas.values())
        alone = self._count() < 2
        found = [
            finding(
                "server_restarted" if alone else "replica_lost",
                f"The {'server at' if alone else 'replica'} {name} was lost: {how}.",
                severity="fail" if failed or alone else "warning",
                about=name,
            )
            for name, how in lost.items()
            if not alone or _REPLACED in how
        ]
        found += [finding("replica_slow", words, about=name) for name, words in slow.items() if name not in lost]
        # A balancer rightly sends less to a replica that is slow or gone.
        if not lost and (words := self._unused_room(named)):
            found.append(finding("uneven_spread", words, refused=sum(each.refused for each in named.values())))
        elif not lost and not slow and (words := self._uneven(named)):
            found.append(finding("uneven_spread", words))
        return found

    def _lost(self, named: Mapping[str, _Replica]) -> Iterator[tuple[str, str]]:
        # If no source has found a process, the sources lack the right to look.
        any_found = any(each.started_at for each in self._watched.values())
        fates = {name: each.fate for name, each in self._watched_by_name().items() if each.fate and any_found}
        for name, replica in named.items():
            others = [each for each in named.values() if each is not replica]
            since = [at_s for at_s in replica.losses_s if at_s >= (replica.answered_s or 0.0)]
            # A replica that drops a session now and then may do so twice in a row by chance.
            enough = 2 if len(since) == len(replica.losses_s) else _LOSSES_IN_A_ROW
            dropped, dropped_s = replica.dropped_at_once
            if len(since) >= enough and any((each.answered_s or 0.0) > min(since) for each in others):
                start = "" if replica.answered_s is None else f" after {replica.answered_s:,.1f} s"
                seen = f"it answered nothing{start}, while others did"
            elif dropped >= max(_LOSSES_IN_A_ROW, replica.sessions_peak) and any(
                each.episodes and not each.losses_s for each in others
            ):
                seen = f"it dropped all its {dropped:,} sessions at {dropped_s:,.1f} s, while others kept theirs"
            elif name not in fates:
                continue
            else:
                seen = ""
            failed = replica.outcomes["failed"]
            clauses = [fates.pop(name, ""), seen, f"{counted(failed, 'episode')} on it failed" if failed else ""]
            yield name, "; ".join(filter(None, clauses))
        yield from fates.items()

    def _slow(self, named: Mapping[str, _Replica]) -> Iterator[tuple[str, str]]:
        turns = {name: ms for name, each in named.items() if (ms := each.turn_ms).count}
        medians = {name: ms.percentile(50) or 0.0 for name, ms in turns.items()}
        sizes = {name: min(ms.count, _TURNS_PER_EPISODE * max(1, named[name].episodes)) for name, ms in turns.items()}
        for name, median_ms in medians.items():
            # Replicas that played different scenarios cannot be compared.
            quicker = [
                other
                for other, other_ms in medians.items()
                if median_ms - other_ms >= max(_SLOWER_MS, _SLOWER_SHARE * other_ms)
                and not (named[name].scenarios and named[name].scenarios.isdisjoint(named[other].scenarios))
            ]
            rest = Histogram()
            for other in quicker:
                rest.merge(turns[other])
            if quicker and _z_of_ranks(turns[name], sizes[name], rest, sum(map(sizes.__getitem__, quicker))) >= _SURE_Z:
                where = quicker[0] if len(quicker) == 1 else f"{len(quicker)} others"
                usual = f"{duration(rest.percentile(50))} on {where}"
                yield name, f"The replica {name} is slow: its median turn took {duration(median_ms)}, against {usual}."

    def _unused_room(self, named: Mapping[str, _Replica]) -> str | None:
        """Say so if full replicas refused sessions for which the fleet had room, or may have had."""
        full = {name: each for name, each in named.items() if each.refused and each.sessions_peak}
        if not full:
            return None
        count, most = self._count(), max(each.sessions_peak for each in full.values())
        refused = f"{counted(sum(each.refused for each in full.values()), 'session')}"
        if count == 1 and not self.given and not self._watched and " pid " not in next(iter(full)):
            return (
                f"The load balancer sent every session to {next(iter(full))}, which took {most:,} and refused "
                f"{refused}. If it has other replicas, they were idle; if not, say so with --replicas 1."
            )
        idle = count - sum(bool(each.episodes) for each in named.values())
        if count > 1 and (idle or count * most >= self._demand > 0):
            return (
                f"{listed(sorted(full)[:5])} refused {refused} when full at {most:,}, although {count} such replicas "
                f"have room for {count * most:,} and the run asked for {self._demand:,}."
                + (f" {counted(idle, 'replica')} got no session at all." if idle else "")
            )
        return None

    def _uneven(self, named: Mapping[str, _Replica]) -> str | None:
        count, episodes = self._count(), {name: each.episodes for name, each in named.items()}
        if count < 2 or not (total := sum(episodes.values())):
            return None
        fair, deviation = total / count, math.sqrt(total * (count - 1)) / count
        busiest, most = max(episodes.items(), key=lambda item: item[1])
        least = min(episodes.values()) if len(episodes) == count else 0
        too_many = most >= _UNEVEN_FACTOR * fair and most - fair >= _SURE_Z * deviation
        too_few = least <= fair / _UNEVEN_FACTOR**2 and fair - least >= _SURE_Z * deviation
        if not (too_many or too_few):
            return None
        return (
            f"Episodes were spread unevenly over {count} replicas: {busiest} got {most:,} of {total:,}, and the least "
            f"used got {least:,}."
        )


def _machine(name: str) -> str:
    machine, _, port = name.rpartition(":")
    return machine if port.isdecimal() else name


def _row(name: str, replica: _Replica | None, watched: _Watched | None) -> ReplicaRow:
    turn_ms = replica.turn_ms if replica else Histogram()
    return {
        "name": name,
        "episodes": replica.episodes if replica else None,
        "failed": replica.outcomes["failed"] if replica else None,
        "sessions_peak": replica.sessions_peak if replica else None,
        "turn_p50_ms": turn_ms.percentile(50),
        "turn_p99_ms": turn_ms.percentile(99),
        "memory_bytes": watched.memory_bytes if watched else None,
    }


def _z_of_ranks(one: Histogram, one_size: int, other: Histogram, other_size: int) -> float:
    """Mann and Whitney's test of whether the values of `one` tend to be higher, for samples of these sizes."""
    higher = below = 0.0
    for bucket in sorted(one.buckets.keys() | other.buckets.keys()):
        higher += one.buckets[bucket] * (below + other.buckets[bucket] / 2)
        below += other.buckets[bucket]
    share = higher / (one.count * other.count)
    return (share - 0.5) / math.sqrt((one_size + other_size + 1) / (12 * one_size * other_size))
