"""Plays one RL step twice in peace, once with a disruption in its middle, and then until the server has recovered."""

import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from envusers.core.findings import Finding
from envusers.core.records import EpisodeRecord
from envusers.core.results import Summary
from envusers.core.text import counted
from envusers.launch.handle import RunHandle
from envusers.launch.spec import Probe, RunSpec
from envusers.studies.base import StudyData
from envusers.studies.context import Context, Keep, RunNotPlayed, is_warning
from envusers.studies.drill.disruption import Disruption
from envusers.studies.drill.options import DrillOptions
from envusers.workload.plans import new_seed

TURNS = (8, 8)
THINK_S = (0.2, 0.4)

_BETWEEN_FAILED_STEPS_S = 1.0


@dataclass(frozen=True)
class DrillStep:
    """One run of one RL step. Every step plays the same episodes."""

    name: str
    began_at: float
    """The Unix time from which the times of the episodes count."""
    summary: Summary
    episodes: list[EpisodeRecord]
    stopped: bool

    def time_of(self, run_s: float) -> float:
        return self.began_at + run_s

    @property
    def is_clean(self) -> bool:
        return 0 < self.summary["episodes"]["ok"] == self.summary["episodes"]["started"]


@dataclass
class DrillData(StudyData):
    calm: list[DrillStep] = field(default_factory=list)
    disturbed: list[DrillStep] = field(default_factory=list)
    """The step with the disruption, and those that followed before the server had recovered."""
    recovered: DrillStep | None = None
    """The first step without a loss that began after the disruption had ended."""
    disruption: Disruption | None = None
    gave_up: bool = False


def drive(context: Context, options: DrillOptions, data: DrillData) -> None:
    data.disruption = disruption = Disruption(options, context.server, context.directory)
    spec = context.short_episodes(TURNS, THINK_S).changed(
        users=context.whole_groups(options.sessions),
        gated=True,
        probe=Probe("envusers.studies.drill.probe", context.traits),
    )
    spec = spec.unless_given(seed=new_seed())
    context.say(f"Playing an RL step of {counted(spec.users or 0, 'user')} twice, undisturbed")
    for name in ("before-1", "before-2"):
        # Thresholds are for the disturbed step. Without them, any failure here is the server's own.
        data.calm.append(_play(context, name, spec.changed(threshold=None), _is_bad))
        if not data.calm[-1].is_clean:
            return
    calm = data.calm[-1].episodes
    middle_s = (statistics.median(each["end_s"] for each in calm) - min(each["start_s"] for each in calm)) / 2
    context.say(f"Playing it again, with the disruption after {middle_s:.1f} s")
    context.expects_restarts = True
    try:
        data.disturbed.append(_play(context, "disturbed", spec, _is_judged, lambda: disruption.begin_in(middle_s)))
        _play_until_recovered(context, spec.changed(threshold=None), data, options)
    finally:
        disruption.close()


def _play_until_recovered(context: Context, spec: RunSpec, data: DrillData, options: DrillOptions) -> None:
    """The load goes on while the server answers, because a rolling restart reaches the other replicas later."""
    disruption, numbers, timeout_s = data.disruption, itertools.count(1), options.recovery_timeout
    assert disruption is not None
    while not disruption.error:
        ended_at, server = disruption.ended_at, context.server
        if ended_at and time.time() > ended_at + timeout_s and len(data.disturbed) + (not disruption.answers) > 1:
            data.gave_up = True
            return
        if not (disruption.began_at and disruption.answers and (ended_at or options.disrupt_command)):
            context.sleep(0.1)
            continue
        try:
            pids = {"server_pid": server.pids} if server.is_owned else {"server_pid": None}
            step = _play(context, f"after-{next(numbers)}", spec.changed(**pids), lambda found: False)
        except RunNotPlayed:
            disruption.unanswered_until = time.time()
            data.gave_up = bool(ended_at and time.time() > ended_at + timeout_s)
            if data.gave_up:
                return
        else:
            if step.is_clean and ended_at:
                data.recovered = step
                return
            data.disturbed.append(step)
            context.say(f"A further step lost {counted(step.summary['episodes']['failed'], 'episode')}")
            if step.is_clean:
                continue
        context.sleep(_BETWEEN_FAILED_STEPS_S)


def _is_bad(found: Finding) -> bool:
    """The drill judges no figure of the server, so it does not matter what is watched."""
    return (is_warning(found) and found["code"] != "proxy_watched") or found["severity"] in ("fail", "invalid")


def _is_judged(found: Finding) -> bool:
    """Lost episodes are what the drill measures. Only the user's thresholds make them a failure."""
    return found["code"] in ("threshold_missed", "generator_lagged", "generator_exhausted", "run_broken")


def _play(
    context: Context, name: str, spec: RunSpec, keep: Keep, on_start: Callable[[], None] = lambda: None
) -> DrillStep:
    def release(run: RunHandle) -> None:
        if run.waiting_before == 1:
            on_start()
        if run.waiting_before:
            run.release()

    # A source of figures that is down for the moment must not keep a run from starting.
    unwatched = dict.fromkeys(("monitor_url", "server_metrics", "prometheus", "prometheus_selector"))
    run = context.play(name, spec.changed(**unwatched) if name.startswith("after") else spec, watch=release, keep=keep)
    began_at = context.whole.handles[-1].began_at + time.time() - time.monotonic()
    return DrillStep(name, began_at, run.summary, run.episodes, run.stopped)
