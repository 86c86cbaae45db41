"""Plays each part of a preflight within its time, one after another or in the background, and watches over it."""

import contextlib
import shutil
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from envusers.core.errors import SetupError
from envusers.core.findings import finding
from envusers.core.records import FailureRecord
from envusers.launch.handle import RunHandle
from envusers.studies.base import Study, StudyData, play
from envusers.studies.context import Context, CutShort
from envusers.studies.options import StudyOptions
from envusers.studies.preflight.guards import Guards
from envusers.studies.preflight.plan import (
    PartName,
    TimeShare,
    time_share,
)
from envusers.studies.preflight.results import PartOutcome, PreflightData

_FINISH_S = 1.5
_LEAST_PART_S = 2.0
_OPEN_S = 15.0
REFUSED_BESIDE_LONG = "the server refused sessions while the long episodes held some"

OptionsT = TypeVar("OptionsT", bound=StudyOptions)
DataT = TypeVar("DataT", bound=StudyData)


class Timetable:
    def __init__(self, context: Context, limit_s: float, data: PreflightData, pool: ThreadPoolExecutor) -> None:
        self._context, self._limit_s, self._data, self._pool = context, limit_s, data, pool
        self.guards = Guards(context)
        self.why_skipped: dict[PartName, str] = {}
        self.script_turns: int | None = None
        """If calls are slow, the episodes that are played alone several times have only this many turns."""
        self.rewards_s = 0.0
        """The time that the calls of the part `rewards` will take, which the earlier parts leave."""
        self._contexts: dict[PartName, Context] = {}
        self._beside: dict[PartName, Future[None]] = {}
        self._stopping: set[PartName] = set()

    def time_share(self, name: PartName) -> TimeShare:
        context = self._context
        left_s = context.seconds_left - _FINISH_S - context.run_start_s
        left_s -= 0 if name in ("rewards", "groups") else self.rewards_s
        has_groups = context.spec.settings.group_size > 1 or name == "groups"
        return time_share(name, left_s, self._limit_s, context.run_start_s, has_groups=has_groups)

    def skip(self, names: Iterable[PartName], why: str) -> None:
        self.why_skipped = dict.fromkeys(names, why) | self.why_skipped

    def leave_out(self, name: PartName, why: str) -> None:
        skipped = self.why_skipped.get(name)
        self._data.parts[name] = PartOutcome(skipped=skipped, not_applicable=None if skipped else why)

    def start(self, name: PartName, users: int, play_part: Callable[[], Any]) -> None:
        """Play a part in the background."""
        beside = self._context.whole.beside
        beside[name] = users * self._context.episodes_per_user
        self._beside[name] = self._pool.submit(play_part)
        self._beside[name].add_done_callback(lambda _: beside.pop(name))

    def stop(self, *names: PartName) -> None:
        """Ask these parts in the background to end."""
        self._stopping.update(names)

    def forget(self, name: PartName) -> None:
        """Remove a part's folder, so that it can be played anew."""
        shutil.rmtree(self._contexts.pop(name).directory)

    def wait_until_open(self, reset_s: float) -> None:
        """Wait for the sessions in the background, so that the soak does not take them for growth."""
        context, deadline = self._context, time.monotonic() + _OPEN_S + reset_s
        while context.traits.has_sessions and time.monotonic() < deadline:
            rows = {run.directory.parent.name: run.rows[-1] for run in context.whole.handles if run.rows}
            if all(name in rows and not rows[name]["in_flight"] for name in list(context.whole.beside)):
                return
            context.sleep(0.1)

    def wait_for(self, name: PartName) -> None:
        while name in self._context.whole.beside:
            self._context.whole.checkpoint()
            with contextlib.suppress(TimeoutError):
                self._beside[name].result(timeout=0.1)
        if name in self._beside:
            self._beside[name].result()

    def play(
        self, name: PartName, study: Study[OptionsT, DataT], options: OptionsT, data: DataT, limit_s: float = 0.0
    ) -> Any:
        """Play one part, and return its summary if it has one. Raises CutShort if the whole preflight must end."""
        context, began, outcome = self._context, time.monotonic(), PartOutcome()
        if reason := context.whole.stop_reason:
            raise CutShort(reason)
        limit_s = limit_s or self.time_share(name).most_s
        outcome.skipped = self.why_skipped.get(name) or ("no time was left" if limit_s < _LEAST_PART_S else None)
        if outcome.skipped:
            self._data.parts[name] = outcome
            return None
        context.say(f"[{name}] with {context.seconds_left:.0f} s left")
        try:
            part = self.part(name, limit_s)
            outcome.summary, outcome.cut_short = play(study, options, part, data), data.cut_short
        except (CutShort, SetupError) as cause:
            if name == "check" and isinstance(cause, SetupError):
                raise
            outcome.cut_short = str(cause)
        else:
            context.spec = context.spec.changed(locustfile=part.spec.locustfile)
        outcome.seconds = time.monotonic() - began + self._data.parts.get(name, outcome).seconds
        self._data.parts[name] = outcome
        if name not in ("check", "groups", "long", "idle") and not context.whole.stop_reason:
            self.look_after(name)
        return outcome.summary

    def part(self, name: PartName, limit_s: float) -> Context:
        if part := self._contexts.get(name):
            self._context.give_time(part, limit_s)
            return part
        spec = self._context.spec.changed(strict=None)
        # A threshold describes the full load, which only these two parts play.
        spec = spec if name in ("capacity", "step") else spec.changed(threshold=None)
        if name in ("integrity", "rewards") and self.script_turns:
            spec = spec.changed(min_turns=self.script_turns, max_turns=self.script_turns)
        if name == "check":
            # One episode cannot tell a lost reward from an episode that never repeats. Later parts can.
            spec = spec.changed(waive=[*spec.settings.waive, "rewards_lost"])
        part = self._contexts[name] = self._context.part(name, spec=spec, limit_s=limit_s)
        part.guard = partial(self._guard, name)
        return part

    def _guard(self, name: PartName, run: RunHandle) -> str | None:
        if name in self._stopping:
            return "its sessions were needed"
        if name in ("long", "idle", "groups"):
            return None
        refusals = (failure for failure in _failures([run]) if failure["kind"] == "capacity")
        if name == "capacity" and self._context.sessions_beside and any(refusals):
            return REFUSED_BESIDE_LONG
        # The capacity search watches the memory itself, and `integrity` needs a stalled call to reach its deadline.
        return self.guards.look(run, memory=name != "capacity", stalls=name in ("capacity", "step", "soak"))

    def look_after(self, name: PartName) -> None:
        """If calls of this part went unanswered, find out whether the server has frozen."""
        context, stalled = self._context, self.guards.stalled
        self.guards.stalled = None
        if self.why_skipped.get("step") == "the check did not pass":
            return
        runs = [run for run in context.whole.handles if run.directory.parent.name == name]
        if not stalled and not any(failure["kind"] in ("timeout", "connect") for failure in _failures(runs)):
            return
        frozen = None
        with contextlib.suppress(CutShort):
            frozen = self.guards.look_for_freeze(context.part(f"after-{name}-{len(context.whole.handles)}"))
        if frozen:
            context.whole.server_findings["server_frozen"] = {**frozen, "run": name}
            context.stop_everything("the server froze")
        elif stalled:
            self._data.findings.append(finding("call_stalled", stalled, run=name))
            self.skip(["step"], "a call stalled")


def _failures(runs: Iterable[RunHandle]) -> Iterable[FailureRecord]:
    return (failure for run in runs for each in run.episodes if (failure := each.get("failure")))
