"""Starts the server with each choice of values, plays RL steps on it, and then confirms the best."""

import math
import shlex
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise

from envusers.analysis.thresholds import allows_failures
from envusers.core.errors import SetupError
from envusers.core.findings import Finding
from envusers.core.options import flag
from envusers.core.secrets import as_stored
from envusers.core.server_figures import peak_memory
from envusers.core.text import amount, duration, one_line, size
from envusers.launch.handle import PlayedRun, RunHandle
from envusers.launch.spec import RunSpec
from envusers.studies.base import StudyData, play, study_named
from envusers.studies.context import Context, CutShort, RunNotPlayed, is_warning
from envusers.studies.tune.options import TuneOptions, changes_for
from envusers.studies.tune.ranking import Outcome, TuneTrial, leaders
from envusers.workload.plans import new_seed

TURNS = (4, 4)
THINK_S = (0.1, 0.3)

_STEPS = 3
_STEPS_ON_WORKERS = 12
"""Connections land unevenly on workers. If that spoils one step in three, twelve steps show it 99 times in 100."""

_HOPELESS_FACTOR, _HOPELESS_MARGIN_S = 2.0, 1.0
_CHANCE_FACTOR = 1.5
"""A hopeless trial has a chance again once the limit has grown by this factor."""
_WARM_UP_S = 30.0


@dataclass
class TuneData(StudyData):
    trials: list[TuneTrial] = field(default_factory=list)
    has_thresholds: bool = False
    shortened: bool = False
    """Whether the episodes were shorter than the user's."""
    hosts: list[str] = field(default_factory=list)
    is_bundled: bool = False


class _Rejected(Exception):
    """The trial has its outcome, and it is not `carried`."""


def drive(context: Context, options: TuneOptions, data: TuneData) -> None:
    asked = context.spec.unless_given(seed=new_seed())
    data.has_thresholds, choices = bool(asked.settings.threshold), options.choices()
    # Every mistake in the values is found before anything is started.
    changes = [changes_for(asked, choice) for choice in choices]
    specs = [asked.changed(**each) for each in changes]

    def attempt(trial: TuneTrial, folder: str, work: "Callable[[_Attempt], None]") -> None:
        _Attempt(context, options, data, trial).run(folder, specs[choices.index(trial.choice)], work)

    for number, (choice, changed) in enumerate(zip(choices, changes, strict=True), 1):
        data.trials.append(trial := TuneTrial(choice, f"trial-{number}", _command(changed)))
        attempt(trial, trial.folder, _Attempt.measure)
        context.say(f"[{number}/{len(choices)}] {trial.name}: {_progress(trial)}")
    if all(trial.outcome == "not started" for trial in data.trials):
        raise SetupError(str(data.trials[0].why))
    while best := next(iter(leaders(data.trials, has_thresholds=data.has_thresholds)), None):
        context.say(f"Confirming {best.name} on a new server, and checking its rewards")
        attempt(best, f"{best.folder}-confirm", _Attempt.confirm)
        if best.confirmed_steps:
            return
        context.say(f"  {_progress(best)}")
        # A trial that was hopeless beside the one that has now failed may be the best after all.
        for trial in data.trials:
            if trial.outcome == "hopeless" and _longest_step_s(data) > _CHANCE_FACTOR * trial.stopped_at_s:
                trial.folder, trial.outcome, trial.why = f"{trial.folder}-again", "unfinished", None
                attempt(trial, trial.folder, _Attempt.measure)
                context.say(f"Again {trial.name}: {_progress(trial)}")


def _longest_step_s(data: TuneData) -> float:
    """A step that takes longer shows that a trial cannot win."""
    steps_s = [trial.step_s for trial in data.trials if trial.outcome == "carried" and trial.step_s]
    if data.has_thresholds or not steps_s:
        return math.inf
    return _HOPELESS_FACTOR * min(steps_s) + _HOPELESS_MARGIN_S


def _command(changes: dict[str, str]) -> str:
    if changes.keys() == {"server_command"}:
        return str(as_stored(changes["server_command"]))
    return " ".join(f"{flag(name)} {shlex.quote(as_stored(value))}" for name, value in changes.items())


def _progress(trial: TuneTrial) -> str:
    if trial.outcome != "carried":
        return f"{trial.outcome}. {trial.why}"
    step, cpu = (amount(seconds, "s") for seconds in (trial.step_s, trial.cpu_s))
    return f"a step takes {step}, with {cpu} of CPU and {size(trial.memory_bytes)}"


@dataclass
class _Attempt:
    """One start of the server for a trial."""

    of_study: Context
    options: TuneOptions
    data: TuneData
    trial: TuneTrial

    def run(self, folder: str, spec: RunSpec, work: "Callable[[_Attempt], None]") -> None:
        self.context = context = self.of_study.part(folder, spec=spec.changed(locustfile=self.of_study.spec.locustfile))
        context.expects_restarts, started = True, False
        try:
            with context.serving(self.options.sessions):
                started = True
                context.keep_server_logs()
                self.data.hosts, self.data.is_bundled = [each.name for each in context.targets], context.is_bundled
                self.spec = context.short_episodes(TURNS, THINK_S)
                self.of_study.spec = self.of_study.spec.changed(locustfile=context.spec.locustfile)
                self.data.shortened = self.spec.settings != context.spec.settings
                users = math.ceil(self.options.sessions / context.episodes_per_user)
                self.spec = self.spec.changed(users=users, hold=not context.protocol.batched, gated=True)
                work(self)
        except _Rejected:
            pass
        except RunNotPlayed as cause:
            if not context.whole.played:
                raise
            self.trial.outcome, self.trial.why = "failed", f"A run could not be played: {cause.error}."
        except SetupError as error:
            if started:
                raise
            self.trial.outcome, self.trial.why = "not started", one_line(str(error), 600)
        except CutShort as cause:
            self.of_study.cut_short = str(cause)
            raise

    def measure(self) -> None:
        # A server is slow at first, so a threshold that is missed in the first step gets a second chance.
        if self._play("warm-up", 1, _WARM_UP_S, may_miss=True).summary["verdict"] != "pass":
            self._play("warm-up-2", 1)
        run = self._play("steps", _STEPS)
        self.trial.steps_s, self.trial.cpus_s = [step["wall_s"] for step in run.summary["rl_steps"]], self._cpus_s
        self.trial.memory_bytes = peak_memory(run.summary["server"])
        self.trial.outcome = "carried"

    def confirm(self) -> None:
        context, trial = self.context, self.trial
        self._play("warm-up", 1, math.inf, may_miss=True)
        sample = context.server.sample()
        has_workers = not self.spec.settings.env and not (sample and sample.processes == len(context.server.replicas))
        steps = _STEPS_ON_WORKERS if has_workers else _STEPS
        run = self._play("steps", steps, math.inf)
        trial.findings = [self._of_whole(each, "steps") for each in run.summary["findings"] if is_warning(each)]
        integrity = study_named("integrity")
        part = context.part("integrity", spec=self.spec.changed(threshold=None, hold=None, gated=False))
        options = integrity.options(users=max(2, self.spec.users or 0), scripts=4)
        try:
            summary = play(integrity, options, part, integrity.data())
        except SetupError as error:
            trial.not_tested = [f"Rewards were not checked, because {error}."]
        else:
            if part.cut_short:
                raise CutShort(part.cut_short)
            if summary["verdict"] == "fail":
                self._reject("failed", summary["reasons"][0])
            doubts = summary["reasons"] if summary["verdict"] == "invalid" else []
            trial.not_tested = [*(f"Rewards: {doubt}" for doubt in doubts), *summary["not_tested"]]
        trial.confirmed_steps = steps

    def _of_whole(self, found: Finding, run: str) -> Finding:
        return {**found, "run": f"{self.context.directory.name}/{run}"}

    def _reject(self, outcome: Outcome, why: str) -> None:
        self.trial.outcome, self.trial.why = outcome, why
        raise _Rejected

    def _play(self, name: str, steps: int, patience_s: float = 0.0, *, may_miss: bool = False) -> PlayedRun:
        """Play RL steps, and stop at the first that decides the trial. Raises _Rejected."""
        limit_s, server = _longest_step_s(self.data) + patience_s, self.context.server
        may_fail = any(map(allows_failures, self.spec.settings.threshold))
        used_s: list[float | None] = []
        began, too_slow = math.inf, False

        def watch(run: RunHandle) -> None:
            nonlocal began, too_slow
            too_slow = not run.waiting_before and time.monotonic() - began > limit_s
            if too_slow or (not may_fail and any(each["outcome"] == "failed" for each in run.episodes)):
                run.stop()
            elif run.waiting_before:
                used_s.append(sample.cpu_s if (sample := server.sample()) else None)
                began = time.monotonic() if run.waiting_before <= steps else math.inf
                run.release()

        run = self.context.play(name, self.spec.changed(rl_steps=steps), watch=watch, keep=lambda found: False)
        if self.context.cut_short:
            raise CutShort(self.context.cut_short)
        if too_slow:
            self.trial.stopped_at_s = limit_s - patience_s
            self._reject("hopeless", f"A step was stopped after {duration(limit_s * 1000)}, far behind the quickest.")
        bad = [e for e in run.summary["findings"] if e["severity"] in ("fail", "invalid") and "waived" not in e]
        bad = [each for each in bad if not (may_miss and each["code"].startswith("threshold"))]
        # Stopping at a failure leaves calls unanswered, which is no doubt about that failure.
        if worst := next((each for each in bad if each["severity"] == "fail" or not run.stopped), None):
            self.trial.findings = [self._of_whole(worst, name)]
            self._reject("failed" if worst["severity"] == "fail" else "invalid", worst["message"])
        pairs = pairwise(used_s)
        self._cpus_s = [max(0.0, after - before) for before, after in pairs if before is not None and after is not None]
        return run
