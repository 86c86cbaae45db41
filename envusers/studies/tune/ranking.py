"""What a trial of `envusers tune` has measured, and which trials are the best."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from envusers.core.findings import Finding
from envusers.studies.tune.options import Choice

Outcome = Literal["carried", "failed", "hopeless", "invalid", "not started", "unfinished"]

BYTES_PER_CORE = 4e9
"""Rented machines have about this much memory for each core, so it is taken to cost as much as a core."""
SLOWER_SHARE = 0.1

_CPU_NOISE_SHARE, _CPU_TICKS_S = 0.15, 0.03
_MEMORY_NOISE_SHARE = 0.05


@dataclass
class TuneTrial:
    choice: Choice
    folder: str
    command: str
    """What the user would type to get this server."""
    outcome: Outcome = "unfinished"
    why: str | None = None
    steps_s: list[float] = field(default_factory=list)
    cpus_s: list[float] = field(default_factory=list)
    """The server's CPU time in each measured step."""
    memory_bytes: int | None = None
    stopped_at_s: float = 0.0
    """For a hopeless trial, the limit that its step broke."""
    confirmed_steps: int = 0
    """The RL steps that it carried on a second start of the server."""
    findings: list[Finding] = field(default_factory=list)
    not_tested: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.choice.items())

    @property
    def step_s(self) -> float | None:
        return statistics.median(self.steps_s) if self.steps_s else None

    @property
    def cpu_s(self) -> float | None:
        return statistics.median(self.cpus_s) if self.cpus_s else None

    @property
    def cost(self) -> float | None:
        """Core-seconds for one RL step: its CPU time, and its memory for the length of the step."""
        if self.cpu_s is None or self.memory_bytes is None or self.step_s is None:
            return None
        return self.cpu_s + self.memory_bytes / BYTES_PER_CORE * self.step_s


def quick_enough(trials: Sequence[TuneTrial], *, has_thresholds: bool) -> list[TuneTrial]:
    """With no threshold to say what is enough, a step may take a tenth longer than the quickest."""
    carried = [trial for trial in trials if trial.outcome == "carried"]
    if has_thresholds:
        return carried
    return _near_least(carried, lambda it: it.step_s, lambda it: it.steps_s, SLOWER_SHARE, 0.0)


def leaders(trials: Sequence[TuneTrial], *, has_thresholds: bool) -> list[TuneTrial]:
    """The cheapest trial and those within the noise of it, in the order in which their values were listed.

    CPU time is noisy and memory is not, so memory decides between costs that are within the noise.
    """
    quick = quick_enough(trials, has_thresholds=has_thresholds)
    cheap = _near_least(quick, lambda it: it.cost, lambda it: it.cpus_s, _CPU_NOISE_SHARE, _CPU_TICKS_S)
    return _near_least(cheap, lambda it: it.memory_bytes, lambda it: (), _MEMORY_NOISE_SHARE, 0.0)


def _near_least(
    trials: Sequence[TuneTrial],
    figure: Callable[[TuneTrial], float | None],
    readings: Callable[[TuneTrial], Sequence[float]],
    share: float,
    margin: float,
) -> list[TuneTrial]:
    """Keep the trials whose figure is near the least one, or within two standard errors of it. Unknown is not near."""
    known = [(value, trial) for trial in trials if (value := figure(trial)) is not None]
    if not known:
        return list(trials)
    least, best = min(known, key=lambda pair: pair[0])

    def noise(trial: TuneTrial) -> float:
        errors = [_standard_error(readings(each)) for each in (best, trial)]
        # A trial must not get in by being erratic.
        return min(2 * math.hypot(*errors), 3 * share * least)

    return [trial for value, trial in known if value - least <= max(share * least, margin, noise(trial))]


def _standard_error(values: Sequence[float]) -> float:
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0.0
