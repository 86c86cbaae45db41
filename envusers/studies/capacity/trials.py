"""Plays the trials of a capacity search, and the runs that measure the server beside them."""

import math
import random
import threading
import time
from dataclasses import replace
from typing import Any

from envusers.core.errors import SetupError
from envusers.core.options import split_list
from envusers.core.records import EpisodeRecord, turn_operations
from envusers.core.text import counted, duration
from envusers.launch.handle import PlayedRun, RunHandle
from envusers.launch.limits import check_machine
from envusers.studies.capacity.failures import FailureTests, burst_limit
from envusers.studies.capacity.landing import may_land_unevenly
from envusers.studies.capacity.limit import ResetRate, Saturation, read_saturation, reset_advice
from envusers.studies.capacity.log import OVER_BUDGET, EpisodeMeans
from envusers.studies.capacity.runs import CLIENT_TIMEOUT_S, Runs, describes_the_server
from envusers.studies.capacity.search import (
    ADMISSION,
    Trial,
    affordable_size,
    bracket,
    default_thresholds,
    generator_failed,
    has_rough_answer,
    landed_unevenly,
    needs_explaining,
    next_size,
    read_trial,
)
from envusers.studies.context import CutShort

SATURATION = "saturation"
"""The folder of the run with no think time."""

_MOST_TRIALS = 40
_BASELINE_EPISODES = 8
_BASELINE_S = 5
_SATURATION_S = 4
_PROBE_PAUSE_S = 0.1
_PROBE_TIMEOUT_S = 10
_SAMPLE_GAP_S = 0.45
"""Sessions that close sooner than this after the last one has opened may be missed by the samples of memory."""
_NOT_PLAYED: Any = {
    "ops": {},
    "server": {},
    "findings": [],
    "reasons": ["This machine has too few ports or file descriptors for so many users."],
}


class Search:
    """Writes what the runs show to their log. Each method but the constructor may raise CutShort."""

    def __init__(self, runs: Runs) -> None:
        self._runs, self._context, self._log, self._server = runs, runs.context, runs.log, runs.server
        self._meter, self.failures = runs.meter, FailureTests(runs)
        self._log.thresholds = list(runs.context.spec.settings.threshold)
        self._log.thresholds_are_default = not self._log.thresholds

    def measure_baseline(self) -> Trial:
        """Play one session or one group at a time, to measure each operation without load."""
        runs, enough = self._runs, time.monotonic() + _BASELINE_S
        spec = runs.spec.changed(users=runs.one_group, rl_steps=_BASELINE_EPISODES, gated=True).thinking(0, 0)
        run = runs.play(
            "baseline",
            spec,
            lambda run: 1 < (run.waiting_before or 0) <= _BASELINE_EPISODES and time.monotonic() > enough,
        )
        runs.carry_up(run, lambda found: found["code"] in ("mostly_errors", "server_frozen"))
        self._log.baseline = run.summary
        self._log.thresholds = self._log.thresholds or default_thresholds(run.summary)
        return self._judge(runs.one_group, run)

    def search(self, start: int, most: int, refine_until: float = math.inf) -> None:
        """After the time `refine_until` on the monotonic clock, a rough answer ends the search."""
        log, idle_bytes = self._log, self._log.cost.at_rest.memory_bytes
        self._runs.drain()
        self._meter.measure_idle()
        while size := next_size(
            log.trials, start, most, affordable_size(log.trials, idle_bytes, log.budget_bytes), self._runs.one_group
        ):
            if time.monotonic() > refine_until and has_rough_answer(log.trials, most):
                log.notes.append("There was no time for more trials to narrow or confirm that number.")
                return
            if len(log.rows) >= _MOST_TRIALS:
                raise CutShort(f"{_MOST_TRIALS} trials did not agree")
            if self._exceeds_this_machine(size):
                self._count(self._list(Trial(size, "generator"), None), None)
                continue
            trial, run = self._try(size)
            if needs_explaining(trial, run.summary) and not self._context.server_lost:
                if halt := self.failures.explain(run):
                    log.halt = halt
                    return
                trial, run = self._try_slower_starts(trial, run)
            self._count(trial, run)
            if self._context.server_lost:
                raise CutShort("the server went away")
            self._measure_cost(trial, run)
            if landed_unevenly(log.trials) and may_land_unevenly(self._runs):
                return

    def _try(self, size: int, **changes: Any) -> tuple[Trial, PlayedRun]:
        spec = self._runs.spec.changed(users=size, hold=True, threshold=self._log.thresholds, **changes)
        name, label = f"trial-{len(self._log.rows) + 1:02}-{size}", f"the trial of {counted(size, 'user')}"
        run = self._runs.play(name, spec, self._is_past_budget, label)
        return self._list(self._judge(size, run), run), run

    def _try_slower_starts(self, trial: Trial, run: PlayedRun) -> tuple[Trial, PlayedRun]:
        """If the size passes when fewer sessions start at once, the search goes on in that way."""
        for starts in self.failures.starts_to_try(run):
            self._context.say(f"Looking for the cause: the same, with --reset-concurrency {starts}")
            again, again_run = self._try(trial.users, reset_concurrency=starts)
            if not again_run.summary["episodes"]["failed"]:
                self._log.burst = burst_limit(run, starts)
                self._runs.spec = self._runs.spec.changed(reset_concurrency=starts)
                return again, again_run
            if again.held <= trial.held:
                break
        return trial, run

    def _measure_cost(self, trial: Trial, run: PlayedRun) -> None:
        if run is not self._runs.played[-1][1]:
            return  # Other runs have followed it, so the readings are no longer its own.
        self._runs.drain()
        if trial.outcome == "pass" and (use := self._meter.cpu_since_start(run.summary)):
            self._log.cost.trials.append(use)
            if trial.users == bracket(self._log.trials).users:
                self._meter.add_cores(run)
        thinks_s = [episode.get("think_s", 0) for episode in run.episodes if episode["outcome"] == "ok"]
        too_short = sum(think_s < self._sample_gap_s for think_s in thinks_s) > 0.1 * len(thinks_s)
        if self._meter.is_slow:
            return
        if too_short and self._meter.is_new_size(trial.held) and trial.outcome != "memory":
            self._meter.add_memory(run, self.hold_open(trial.held))
        else:
            self._meter.add_memory(run)

    @property
    def _sample_gap_s(self) -> float:
        return max(_SAMPLE_GAP_S, min(self._server.sources.interval_s + 1, 2 * self._server.sources.interval_s))

    def hold_open(self, sessions: int) -> PlayedRun:
        """Keep these sessions open together for long enough to read the server's memory."""
        users, stay_s = self._context.whole_groups(sessions // self._context.episodes_per_user), 2 * self._sample_gap_s
        spec = self._runs.spec.changed(users=users, hold=True, min_turns=1, max_turns=1).thinking(stay_s, stay_s)
        return self._runs.play(f"memory-{sessions}", spec, self._is_past_budget)

    def saturate(self, users: int) -> Saturation | None:
        """Keep the server as busy as it can be for a few seconds, with a cheap request timed beside the load."""
        seconds = max(_SATURATION_S, math.ceil(6 * self._runs.alone_s()))
        self._context.say(f"Looking for the cause: {counted(users, 'user')} with no think time, for {seconds} s")
        alone_ms = [self._probe() for _ in range(5)]
        loaded_ms: list[float] = []
        over = threading.Event()
        threading.Thread(target=self._probe_under_load, args=(seconds, loaded_ms, over), daemon=True).start()
        try:
            spec = self._runs.spec.changed(users=self._context.whole_groups(users)).thinking(0, 0)
            stacks = self._server.is_local and not self._log.cost.unseen_because
            run = self._runs.play_for(SATURATION, spec.changed(stacks=True) if stacks else spec, seconds)
        finally:
            over.set()
        if self._runs.out_of_memory:
            return None
        self._log.hot_lines = run.summary["server"]["hot_lines"]
        self._log.notes += filter(None, [run.summary["server"]["stacks_note"]])
        lagged = generator_failed(run.summary, self._context.spec.settings.max_lag_ms)
        return read_saturation(self._log.baseline, run.summary, run.rows, (alone_ms, list(loaded_ms)), lagged)

    def measure_resets(self, most: int) -> ResetRate | None:
        users = self._context.whole_groups(min(most, self._runs.spec.settings.reset_concurrency or most))
        self._context.say(f"Measuring the reset rate: episodes with no turn, {users:,} at once")
        seconds = max(_SATURATION_S, math.ceil(users * self._runs.alone_s(ADMISSION)))
        spec = self._runs.spec.changed(users=users, min_turns=0, max_turns=0)
        run = self._runs.play_for("resets", spec, min(seconds, 2 * CLIENT_TIMEOUT_S), max(200, 4 * users))
        if self._runs.out_of_memory:
            return None
        self._log.cost.resets = self._meter.cpu_since_start(run.summary)
        return reset_advice(self._log.baseline, run.summary, users)

    def _is_past_budget(self, run: RunHandle) -> bool:
        servers = [row["server"] for row in run.rows[-1:]]
        return any(self._is_over_budget(server.get("pss_bytes") or server.get("rss_bytes")) for server in servers)

    def _is_over_budget(self, memory_bytes: int | None) -> bool:
        return self._log.budget_bytes is not None and (memory_bytes or 0) > self._log.budget_bytes

    def _judge(self, users: int, run: PlayedRun) -> Trial:
        if self._runs.out_of_memory:
            return Trial(users, "memory")
        trial = read_trial(users, run.summary, self._context.spec.settings.max_lag_ms)
        return replace(trial, outcome="memory") if self._is_over_budget(trial.memory_bytes) else trial

    def _exceeds_this_machine(self, users: int) -> bool:
        context = self._context
        sources = len(split_list(context.spec.settings.source_addresses))
        targets = context.server.inspect(context.protocol.client)
        connections = context.protocol.connections_for(users, context.spec.settings, targets)
        try:
            check_machine(connections, context.spec.processes, servers=len(context.targets), source_addresses=sources)
        except SetupError:
            return True
        return False

    def _count(self, trial: Trial, run: PlayedRun | None) -> None:
        """Let the trial decide the search."""
        self._log.trials.append(trial)
        self._log.summaries[trial] = run.summary if run else _NOT_PLAYED
        self._log.means[trial] = _means(run.episodes if run else [])
        if run and trial.outcome == "pass":
            self._runs.carry_up(run, describes_the_server)

    def _list(self, trial: Trial, run: PlayedRun | None) -> Trial:
        """Show the trial, and add it to the table of trials."""
        summary = run.summary if run else _NOT_PLAYED
        p95 = {op: calls["ms"]["p95"] for op, calls in summary["ops"].items()}
        turn_ms = max(filter(None, map(p95.get, turn_operations(p95))), default=None)
        if not self._log.rows and run and not run.stopped:
            self._log.notes += (note for note in summary.get("notes", ()) if note != summary["server"]["stacks_note"])
        reasons = [OVER_BUDGET] if trial.outcome == "memory" else summary["reasons"]
        reasons = [self._context.server_lost] if self._context.server_lost else reasons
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
        return trial

    def _probe(self) -> float:
        """Time a request for /health in ms. Even a 404 shows how soon the server's event loop handles a request."""
        began = time.monotonic()
        self._context.targets[0].get_json("/health", _PROBE_TIMEOUT_S)
        return (time.monotonic() - began) * 1000

    def _probe_under_load(self, seconds: float, times_ms: list[float], over: threading.Event) -> None:
        # A run sends its first row as the load begins.
        while not any(run.rows for run in self._context.whole.handles if run.directory.name == SATURATION):
            if over.wait(_PROBE_PAUSE_S):
                return
        end = time.monotonic() + 0.8 * seconds
        over.wait(0.2 * seconds)
        # A fixed pause could synchronise with something periodic in the server.
        while not over.wait(random.uniform(0, 2 * _PROBE_PAUSE_S)) and time.monotonic() < end:
            times_ms.append(self._probe())


def _means(episodes: list[EpisodeRecord]) -> EpisodeMeans:
    turns = sum(episode.get("turns", 0) for episode in episodes)
    think_s = sum(episode.get("think_s", 0) for episode in episodes)
    return {"turns_mean": turns / max(1, len(episodes)), "think_mean_s": think_s / max(1, turns)}
