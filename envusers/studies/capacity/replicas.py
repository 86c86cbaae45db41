"""Works out how many sessions one replica carries, from the limit that it reaches first."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypedDict

from envusers.core.text import counted, duration, size
from envusers.studies.capacity.cost import CostReadings, SessionCost, cpu_per_episode
from envusers.studies.capacity.limit import Limit, ResetRate

HEADROOM = 0.2
"""The share of each limit that is kept free. A session cap is exact, and needs none."""

_USED = 1 - HEADROOM
_UNTRIED = "no trial was larger, and the server does not say whether it has a session cap"
_BOUND_BY_CPU = 0.7
"""Resets that kept this share of the server's cores busy would be quicker with more cores."""

BoundName = Literal["measured_limit", "session_cap", "memory", "cpu", "descriptors", "reset_burst", "largest_trial"]


@dataclass(frozen=True, kw_only=True)
class SizingFacts:
    """What a capacity search found, and the size of the replicas that the user plans."""

    held: int
    """The sessions of the largest trial that passed."""
    limit: Limit | None
    """What kept the server from holding more, or None if the search did not get that far."""
    declared_cap: int | None
    """The most sessions that the server says it admits."""
    cost: SessionCost
    readings: CostReadings
    turns: float
    think_s: float
    """The mean think time of a turn in the user's own workload."""
    trial_think_s: float
    """The mean think time of a turn in the largest trial that passed."""
    alone_s: float
    """The length of an episode on the idle server, with no think time."""
    resets: ResetRate | None
    deadline_s: float
    """How long a client waits for a reset."""
    memory_bytes: float | None = None
    cores: float | None = None
    most_admitted: float = math.inf
    """The server may have a cap above this many sessions. It is infinite if the server reports its cap."""
    replicas: int = 1
    """How many replicas shared the load. `held` and the figures of the server are their totals."""

    def episode_s(self, think_s: float) -> float:
        return self.alone_s + self.turns * think_s


class Bound(TypedDict):
    sessions: int
    basis: str
    """A clause that says what the figure follows from."""


class Sizing(TypedDict):
    sessions_per_replica: int
    bound_by: BoundName
    headroom: float
    extrapolated: bool
    """Whether no trial held this many sessions."""
    bounds: dict[BoundName, Bound]
    sentences: list[str]


class _Found(NamedTuple):
    name: BoundName
    sessions: float
    basis: str
    headroom: float = HEADROOM


def size_replica(facts: SizingFacts, target: int | None) -> Sizing | None:
    """Return None if no limit was reached and a cost is unknown. A size that passed says nothing about the maximum."""
    facts = _of_one_replica(facts)
    sources = (_measured_limit, _declared_cap, _memory, _cpu, _descriptors, _reset_burst)
    found = {bound.name: bound for source in sources for bound in source(facts)}
    if "measured_limit" not in found and not {"memory", "cpu"} <= found.keys():
        return None
    first = min(found.values(), key=lambda bound: bound.sessions)
    sentences = list(_describe(first, facts, target))
    if math.floor(first.sessions) > facts.most_admitted:
        sentences = list(_describe_untried(first, facts, target))
        first = found["largest_trial"] = _Found("largest_trial", facts.most_admitted, _UNTRIED, headroom=0)
    if facts.replicas > 1:
        sentences.append(f"The figures of one replica are those of the whole fleet, divided by {facts.replicas}.")
    sessions = math.floor(first.sessions)
    return {
        "sessions_per_replica": sessions,
        "bound_by": first.name,
        "headroom": first.headroom,
        "extrapolated": sessions > facts.held,
        "bounds": {name: {"sessions": math.floor(each.sessions), "basis": each.basis} for name, each in found.items()},
        "sentences": sentences,
    }


def replicas_for(target: int | None, sizing: Sizing | None, tried: int = 1) -> int | None:
    """`tried` is the number of replicas that the search loaded."""
    if not (target and sizing and (sessions := sizing["sessions_per_replica"])):
        return None
    replicas = math.ceil(target / sessions)
    # A size that merely passed shows that the replicas tried are enough, and not that more are needed.
    return None if sizing["bound_by"] == "largest_trial" and replicas > tried else replicas


def _of_one_replica(facts: SizingFacts) -> SizingFacts:
    count, cost, readings = facts.replicas, facts.cost, facts.readings
    points = [point._replace(sessions=math.ceil(point.sessions / count)) for point in readings.open_sessions]
    return replace(
        facts,
        held=max(1, facts.held // count),
        most_admitted=max(1, facts.most_admitted / count),
        declared_cap=facts.declared_cap and facts.declared_cap // count,
        cost={
            **cost,
            "fixed_memory_bytes": (cost["fixed_memory_bytes"] or 0) // count,
            "idle_cores": (cost["idle_cores"] or 0) / count,
        },
        readings=replace(
            readings, open_sessions=points, most_cores=readings.most_cores and max(1, readings.most_cores / count)
        ),
        resets=facts.resets and {**facts.resets, "per_second": facts.resets["per_second"] / count},
    )


def _describe_untried(first: _Found, facts: SizingFacts, target: int | None) -> Iterator[str]:
    held, possible = math.floor(facts.most_admitted), math.floor(first.sessions)
    yield f"One replica carries at least {counted(held, 'session')}."
    if target and math.ceil(target / held) <= facts.replicas:
        return
    planned = _planned_sessions(possible, target)
    yield (
        f"It may have a session cap that no trial reached, and it reports none. If it has none, it should carry about "
        f"{possible:,}, because {first.basis}. Find out with {_options_to_try(planned * facts.replicas, facts)}."
    )
    if target:
        yield f"Until then, the replicas for {counted(target, 'session')} are not known."


def _describe(first: _Found, facts: SizingFacts, target: int | None) -> Iterator[str]:
    held = facts.held
    if not (sessions := math.floor(first.sessions)):
        yield f"Not even one session fits in a replica, because {first.basis}."
        return
    headroom = f"{first.headroom:.0%} headroom" if first.headroom else "no headroom"
    yield f"One replica carries {counted(sessions, 'session')} with {headroom}, because {first.basis}."
    if target:
        yield f"A target of {counted(target, 'session')} needs {counted(math.ceil(target / sessions), 'replica')}."
    if (planned := _planned_sessions(sessions, target)) > held:
        yield (
            f"That is extrapolated from a trial of {counted(held, 'session')}. A lock, a pool or a cap may be reached "
            f"sooner, so confirm it on a real replica with {_options_to_try(planned, facts)}."
        )


def _planned_sessions(most: int, target: int | None) -> int:
    """The sessions of each replica when `target` is spread evenly over the fewest that carry `most` each."""
    return math.ceil(target / math.ceil(target / most)) if target else most


def _options_to_try(users: int, facts: SizingFacts) -> str:
    """Sessions that think for less time than the user's own would load the server more than the figure assumes."""
    thinking = " and your own --think-min and --think-max" if facts.think_s > facts.trial_think_s else ""
    return f"--max-users {users}{thinking}"


def _cores(facts: SizingFacts, given: float | None) -> tuple[float, str] | None:
    """Return how many cores the server can use, of those `given` or else of its own, and words that say so."""
    sample, most = facts.readings.at_rest, facts.readings.most_cores
    own = min(filter(None, (sample.cpu_limit_cores, sample.cores)), default=None)
    if (cores := given or own) is None:
        return None
    origin = (
        "--replica-cores"
        if given
        else "its CPU quota or affinity"
        if own == sample.cpu_limit_cores
        else "its machine's"
    )
    words = f"{cores:.3g} core{'s' * (cores != 1)} ({origin})"
    if most is not None and round(most, 1) < cores:
        return most, f"{words}, of which its processes can use only {most:.2g}"
    return cores, words


def _measured_limit(facts: SizingFacts) -> Iterator[_Found]:
    held, limit = facts.held, facts.limit
    # The memory that ended the search was this machine's, and says nothing about a replica of another size.
    if limit is None or (limit == "memory" and facts.memory_bytes and facts.cost["memory_interval_bytes"]):
        return
    here, there = _cores(facts, None), _cores(facts, facts.cores)
    if limit == "session_cap":
        yield _Found("measured_limit", held, "that is its session cap", headroom=0)
        return
    sessions, basis = _USED * held, f"its measured limit is {held:,}"
    if limit == "uneven_spread":
        basis = f"its workers admitted {held:,} in every RL step, and sessions land on them by chance"
    if limit == "cpu" and here and there and here[0] != there[0]:
        sessions, basis = sessions * there[0] / here[0], f"it held {held:,} on {here[1]}, and a replica has {there[1]}"
    # These two limit the calls in a second, and a session that thinks longer makes fewer of them.
    if limit in ("cpu", "worker_pool") and facts.think_s > facts.trial_think_s:
        own_s, tried_s = facts.think_s, facts.trial_think_s
        sessions *= facts.episode_s(own_s) / facts.episode_s(tried_s)
        basis += f", scaled from a think time of {duration(tried_s * 1000)} to your {duration(own_s * 1000)}"
    yield _Found("measured_limit", max(1, sessions), basis)


def _declared_cap(facts: SizingFacts) -> Iterator[_Found]:
    if facts.declared_cap and facts.declared_cap >= facts.held:
        yield _Found("session_cap", facts.declared_cap, "the server gives that as its session cap", headroom=0)


def _memory(facts: SizingFacts) -> Iterator[_Found]:
    interval, fixed = facts.cost["memory_interval_bytes"], facts.cost["fixed_memory_bytes"] or 0
    sample = facts.readings.at_rest
    if not interval or sample.system_available_bytes is None:
        return
    free = sample.system_available_bytes + (sample.memory_bytes or 0)
    memory, origin = (
        (facts.memory_bytes, "--replica-memory")
        if facts.memory_bytes
        else min((sample.memory_limit_bytes or math.inf, "its cgroup's limit"), (free, "what its machine has free"))
    )
    basis = (
        f"it has {size(memory)} of memory ({origin}), and takes {size(fixed)} plus up to {size(interval[1])} a session"
    )
    yield _Found("memory", max(0, _USED * memory - fixed) / interval[1], basis)


def _cpu(facts: SizingFacts) -> Iterator[_Found]:
    interval, cores = facts.cost["cpu_interval_s"], _cores(facts, facts.cores)
    if not interval or not interval[1] or cores is None:
        return
    # Sessions with no think time use all the CPU, however few they are. A measured limit is then the better figure.
    if not facts.think_s and any(_measured_limit(facts)):
        return
    episode_s = facts.episode_s(facts.think_s)
    spare = max(0, _USED * cores[0] - (facts.cost["idle_cores"] or 0))
    basis = (
        f"it has {cores[1]}. An episode takes up to {duration(interval[1] * 1000)} of CPU time, and lasts "
        f"{duration(episode_s * 1000)} with {duration(facts.think_s * 1000)} of thinking a turn"
    )
    # One session always runs, however slowly.
    yield _Found("cpu", max(1, spare * episode_s / interval[1]), basis)


def _descriptors(facts: SizingFacts) -> Iterator[_Found]:
    points = facts.readings.open_sessions
    if len(points) > 1 and (low := points[0].descriptors_ratio) and (high := points[-1].descriptors_ratio or 0) > low:
        basis = f"{counted(points[-1].sessions, 'session')} took {high:.2%} of its file descriptors (`ulimit -n`)"
        yield _Found("descriptors", max(1, (_USED - low) / (high - low) * points[-1].sessions), basis)


def _reset_burst(facts: SizingFacts) -> Iterator[_Found]:
    """An RL step resets all of its sessions at once, and the last of them must be answered within the deadline."""
    resets, readings = facts.resets, facts.readings
    measured = resets["per_second"] if resets and not resets["at_least"] else None
    rates = [measured] if measured else []
    here, there = _cores(facts, None), _cores(facts, facts.cores)
    # Without a run of resets alone, all of an episode's CPU time is taken to be its reset's.
    cpu = cpu_per_episode([readings.resets] if readings.resets else readings.trials, readings.idle)
    if cpu and cpu[0] and here and there:
        if rates and rates[0] * cpu[0] >= _BOUND_BY_CPU * here[0]:
            rates = [rates[0] * there[0] / here[0]]
        rates.append(there[0] / cpu[0])
    if rates:
        basis = (
            f"it {'did' if min(rates) == measured else 'has the CPU for'} about {min(rates):,.1f} resets a second, "
            "and a step's resets must all end within the "
            f"{facts.deadline_s:g} s of --client-timeout"
        )
        yield _Found("reset_burst", max(1, _USED * min(rates) * facts.deadline_s), basis)
