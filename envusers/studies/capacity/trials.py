"""The runs of a capacity search."""

import math
import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

from envusers.analysis.stacks import HotLine
from envusers.core.errors import SetupError
from envusers.core.options import split_list
from envusers.core.records import EpisodeRecord, turn_operations
from envusers.core.text import counted, duration
from envusers.launch.handle import PlayedRun, RunHandle
from envusers.launch.limits import check_machine
from envusers.launch.spec import RunSpec
from envusers.runs.directory import RUN
from envusers.studies.capacity.cost import CostReadings
from envusers.studies.capacity.cost_meter import CostMeter
from envusers.studies.capacity.limit import ResetRate, Saturation, read_saturation, reset_advice
from envusers.studies.capacity.search import (
    COLLAPSE_FACTOR,
    COLLAPSE_MARGIN_MS,
    Trial,
    TrialOutcome,
    affordable_size,
    bracket,
    default_thresholds,
    generator_failed,
    has_rough_answer,
    next_size,
    read_trial,
)
from envusers.studies.context import Context, CutShort, is_warning

TURNS = (3, 3)
THINK_S = (0.1, 0.6)
CLIENT_TIMEOUT_S = 60
CONNECT_TIMEOUT_S = 10
SATURATION = "saturation"
"""The folder of the run with no think time."""
OVER_BUDGET = "It took more memory than allowed."

_MOST_TRIALS = 40
_BASELINE_EPISODES = 8
_BASELINE_S = 5
_SATURATION_S = 4
_DRAIN_S = 15
_PROBE_PAUSE_S = 0.1
_PROBE_TIMEOUT_S = 10
_SAMPLE_GAP_S = 0.45
_AGENT_SAMPLE_GAP_S = 2.0
"""Sessions that close sooner than this after the last one has opened may be missed by the samples of memory."""


class TrialRow(TypedDict):
    """A trial as `capacity.json` lists it."""

    users: int
    outcome: TrialOutcome
    held: int
    full: str | None
    memory_bytes: int | None
    turn_p95_ms: float | None
    reset_p95_ms: float | None
    cpu_peak_percent: float | None
    reasons: list[str]
    directory: str


class Workload(TypedDict):
    turns_mean: float
    think_mean_s: float


@dataclass
class TrialLog:
    """What a search has measured so far."""

    baseline: Any = field(default_factory=dict)
    """The summary of the run of one session alone."""
    thresholds: list[str] = field(default_factory=list)
    thresholds_are_default: bool = False
    budget_bytes: float | None = None
    """The most memory that the server may take."""
    trials: list[Trial] = field(default_factory=list)
    rows: list[TrialRow] = field(default_factory=list)
    summaries: dict[Trial, dict[str, Any]] = field(default_factory=dict)
    workloads: dict[Trial, Workload] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    cost: CostReadings = field(default_factory=CostReadings)
    declared_cap: int | None = None
    """The most sessions that the server says it admits."""
    hot_lines: list[HotLine] | None = None
    """The hot lines of the run with no think time, if its stacks were sampled."""

    @property
    def pass_rule(self) -> str:
        """What a trial needs in order to pass, in words."""
        rules = self.thresholds
        if not any("episodes.fail_ratio" in text for text in rules):
            rules = ["no failed episode", *rules]
        origin = f" ({COLLAPSE_FACTOR} times one session's, plus {COLLAPSE_MARGIN_MS} ms; --threshold replaces this)"
        return " and ".join(rules) + origin * bool(self.thresholds and self.thresholds_are_default)


class Search:
    """Plays the runs, and writes what they show to a log. Each method but the constructor may raise CutShort."""

    def __init__(self, context: Context, max_memory: float | None, log: TrialLog) -> None:
        self._context, self._log = context, log
        self._server = context.server
        self.spec = context.short_episodes(TURNS, THINK_S, always=context.is_part).unless_given(
            client_timeout=CLIENT_TIMEOUT_S, connect_timeout=CONNECT_TIMEOUT_S
        )
        self._out_of_memory = False
        self._slots_taken, log.declared_cap = self._server.sessions()
        if self._slots_taken and not context.protocol.batched:
            log.notes.append(f"The server already had {counted(self._slots_taken, 'session')}, which are not counted.")
        self._meter = CostMeter(self._server, log.cost)
        self._idle_bytes, spare = log.cost.at_rest.memory_bytes, self._server.spare_bytes()
        if max_memory and self._idle_bytes is None:
            raise SetupError(f"--max-memory needs the server's memory, but {self._server.unwatched}")
        budgets = [max_memory, None if spare is None else (self._idle_bytes or 0) + spare]
        log.budget_bytes = min((budget for budget in budgets if budget is not None), default=None)
        log.thresholds = list(context.spec.settings.threshold)
        log.thresholds_are_default = not log.thresholds

    def measure_baseline(self) -> Trial:
        """Play one session at a time, to measure each operation without load.

        Raises SetupError if that cannot start.
        """
        self._meter.measure_idle()
        enough = time.monotonic() + _BASELINE_S
        spec = self.spec.changed(users=self._context.whole_groups(1), rl_steps=_BASELINE_EPISODES).thinking(0, 0)
        run = self._run("baseline", spec, lambda run: time.monotonic() > enough and bool(run.episodes))
        self._log.baseline = run.summary
        self._log.thresholds = self._log.thresholds or default_thresholds(run.summary)
        return self._judge(1, run)

    def search(self, start: int, most: int, refine_until: float = math.inf) -> None:
        """After the time `refine_until` on the monotonic clock, a rough answer ends the search."""
        self._drain()
        self._meter.measure_idle()
        while size := next_size(
            self._log.trials, start, most, affordable_size(self._log.trials, self._idle_bytes, self._log.budget_bytes)
        ):
            if time.monotonic() > refine_until and has_rough_answer(self._log.trials, most):
                self._log.notes.append("There was no time for more trials to narrow or confirm that number.")
                return
            if len(self._log.trials) == _MOST_TRIALS:
                raise CutShort(f"{_MOST_TRIALS} trials did not agree")
            if self._exceeds_this_machine(size):
                self._record(Trial(size, "generator"), None)
                continue
            spec = self.spec.changed(users=size, hold=True, threshold=self._log.thresholds)
            name, label = f"trial-{len(self._log.trials) + 1:02}-{size}", f"the trial of {counted(size, 'user')}"
            run = self._run(name, spec, self._is_past_budget, label)
            if run.stopped and self._context.cut_short:
                raise CutShort(self._context.cut_short)
            self._record(trial := self._judge(size, run), run)
            if trial.outcome == "pass":
                self._context.findings += [{**e, "run": name} for e in run.summary["findings"] if is_warning(e)]
            if not self._context.server_lost:
                self._measure_cost(trial, run)

    def _measure_cost(self, trial: Trial, run: PlayedRun) -> None:
        self._drain()
        if trial.outcome == "pass" and (use := self._meter.cpu_since_start(run.summary)):
            self._log.cost.trials.append(use)
            if trial.users == bracket(self._log.trials).users:
                self._meter.add_cores(run)
        runs, gap_s = [run], _AGENT_SAMPLE_GAP_S if self._context.spec.settings.monitor_url else _SAMPLE_GAP_S
        thinks_s = [episode.get("think_s", 0) for episode in run.episodes if episode["outcome"] == "ok"]
        too_short = sum(think_s < gap_s for think_s in thinks_s) > 0.1 * len(thinks_s)
        if too_short and self._meter.is_new_size(trial.held) and trial.outcome != "memory":
            name, stay_s = f"memory-{trial.held}", 2 * gap_s
            users = math.ceil(trial.held / self._context.episodes_per_user)
            stay = self.spec.changed(users=users, hold=True, min_turns=1, max_turns=1).thinking(stay_s, stay_s)
            runs.append(self._run(name, stay, self._is_past_budget))
        self._meter.add_memory(*runs)

    def saturate(self, users: int) -> Saturation | None:
        """Keep the server as busy as it can be for a few seconds, with a cheap request timed beside the load."""
        seconds = max(_SATURATION_S, math.ceil(6 * self._slowest_alone_s()))
        self._context.say(f"Looking for the cause: {counted(users, 'user')} with no think time, for {seconds} s")
        alone_ms = [self._probe() for _ in range(5)]
        loaded_ms: list[float] = []
        over = threading.Event()
        threading.Thread(target=self._probe_under_load, args=(seconds, loaded_ms, over), daemon=True).start()
        try:
            spec = self.spec.changed(users=users, run_time_s=seconds).thinking(0, 0)
            stacks = self._server.is_local and not self._log.cost.unseen_because
            run = self._run(SATURATION, spec.changed(stacks=True) if stacks else spec)
        finally:
            over.set()
        if run.stopped:
            return None
        self._log.hot_lines = run.summary["server"]["hot_lines"]
        self._log.notes += filter(None, [run.summary["server"]["stacks_note"]])
        lagged = generator_failed(run.summary, self._context.spec.settings.max_lag_ms)
        return read_saturation(self._log.baseline, run.summary, run.rows, (alone_ms, list(loaded_ms)), lagged)

    def measure_resets(self, most: int) -> ResetRate | None:
        users = min(most, self._context.spec.settings.reset_concurrency or most)
        self._context.say(f"Measuring the reset rate: episodes with no turn, {users:,} at once")
        seconds = max(_SATURATION_S, math.ceil(users * self._slowest_alone_s(("connect", "reset"))))
        spec = self.spec.changed(users=users, episodes=max(200, 4 * users), min_turns=0, max_turns=0)
        run = self._run("resets", spec.changed(run_time_s=min(seconds, 2 * CLIENT_TIMEOUT_S)))
        if run.stopped:
            return None
        self._log.cost.resets = self._meter.cpu_since_start(run.summary)
        return reset_advice(self._log.baseline, run.summary, users)

    def _slowest_alone_s(self, ops: tuple[str, ...] | None = None) -> float:
        means = [calls["ms"]["mean"] for op, calls in self._log.baseline["ops"].items() if ops is None or op in ops]
        return float(max(filter(None, means), default=0)) / 1000

    def _run(
        self,
        name: str,
        spec: RunSpec,
        should_stop: Callable[[RunHandle], bool] = lambda run: False,
        label: str | None = None,
    ) -> PlayedRun:
        def watch(run: RunHandle) -> None:
            self._out_of_memory = self._server.memory_is_short()
            if self._out_of_memory or should_stop(run):
                run.stop()

        self._drain()
        self._out_of_memory = False
        self._meter.start_cpu()
        # The search overloads the server on purpose, so only the warnings of a trial that passed describe it.
        return self._context.play(name, spec, watch=watch, label=label, keep=lambda found: False)

    def _is_past_budget(self, run: RunHandle) -> bool:
        servers = [row["server"] for row in run.rows[-1:]]
        return any(self._is_over_budget(server.get("pss_bytes") or server.get("rss_bytes")) for server in servers)

    def _is_over_budget(self, memory_bytes: int | None) -> bool:
        return self._log.budget_bytes is not None and (memory_bytes or 0) > self._log.budget_bytes

    def _drain(self) -> None:
        """Wait until the server has freed the last run's sessions, if it reports how many it has."""
        deadline = time.monotonic() + _DRAIN_S
        while self._slots_taken is not None and (taken := self._server.sessions()[0] or 0) > self._slots_taken:
            if time.monotonic() > deadline:
                self._log.notes.append(
                    f"{_DRAIN_S} s after a run, {counted(taken - self._slots_taken, 'slot')} had not been freed, "
                    "which lowers what later trials can hold: see `envusers soak`."
                )
                self._slots_taken = taken
            time.sleep(_PROBE_PAUSE_S)

    def _judge(self, users: int, run: PlayedRun) -> Trial:
        if self._out_of_memory:
            return Trial(users, "memory")
        trial = read_trial(users, run.summary, self._context.spec.settings.max_lag_ms)
        return replace(trial, outcome="memory") if self._is_over_budget(trial.memory_bytes) else trial

    def _exceeds_this_machine(self, users: int) -> bool:
        context = self._context
        sources = len(split_list(context.spec.settings.source_addresses))
        try:
            check_machine(users, context.spec.processes, servers=len(context.targets), source_addresses=sources)
        except SetupError:
            return True
        return False

    def _record(self, trial: Trial, run: PlayedRun | None) -> None:
        too_many = "This machine has too few ports or file descriptors for so many users."
        summary: Any = run.summary if run else {"ops": {}, "reasons": [too_many], "server": {}}
        p95 = {op: calls["ms"]["p95"] for op, calls in summary["ops"].items()}
        turn_ms = max(filter(None, map(p95.get, turn_operations(p95))), default=None)
        if not self._log.trials and run and not run.stopped:
            self._log.notes += (note for note in summary.get("notes", ()) if note != summary["server"]["stacks_note"])
        reasons = [OVER_BUDGET] if trial.outcome == "memory" else summary["reasons"]
        reasons = [self._context.server_lost] if self._context.server_lost else reasons
        self._log.trials.append(trial)
        self._log.summaries[trial] = summary
        self._log.workloads[trial] = _workload(run.episodes if run else [])
        self._log.rows.append(
            {
                "users": trial.users,
                "outcome": trial.outcome,
                "held": trial.held,
                "full": trial.full,
                "memory_bytes": trial.memory_bytes,
                "turn_p95_ms": turn_ms,
                "reset_p95_ms": p95.get("reset"),
                "cpu_peak_percent": summary["server"].get("cpu_peak_percent"),
                "reasons": reasons,
                "directory": run.directory.name if run else "",
            }
        )
        why = f"  {reasons[0]}" if reasons else ""
        figures = f"held {trial.held:,}, turn p95 {duration(turn_ms)}"
        self._context.say(f"{trial.users:>8,} users: {trial.outcome:<9} {figures}{why}")

    def _probe(self) -> float:
        """Time a request for /health in ms. Even a 404 shows how soon the server's event loop handles a request."""
        began = time.monotonic()
        self._context.targets[0].get_json("/health", _PROBE_TIMEOUT_S)
        return (time.monotonic() - began) * 1000

    def _probe_under_load(self, seconds: float, times_ms: list[float], over: threading.Event) -> None:
        # A run writes its description just before the load begins.
        while not (self._context.directory / SATURATION / RUN).exists():
            if over.wait(_PROBE_PAUSE_S):
                return
        end = time.monotonic() + 0.8 * seconds
        over.wait(0.2 * seconds)
        # A fixed pause could synchronise with something periodic in the server.
        while not over.wait(random.uniform(0, 2 * _PROBE_PAUSE_S)) and time.monotonic() < end:
            times_ms.append(self._probe())


def _workload(episodes: list[EpisodeRecord]) -> Workload:
    turns = sum(episode.get("turns", 0) for episode in episodes)
    think_s = sum(episode.get("think_s", 0) for episode in episodes)
    return {"turns_mean": turns / max(1, len(episodes)), "think_mean_s": think_s / max(1, turns)}
