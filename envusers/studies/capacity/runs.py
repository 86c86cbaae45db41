"""Plays the runs of a capacity search, each on a server that has freed the last one's sessions."""

import time
from collections.abc import Callable

from envusers.core.errors import SetupError
from envusers.core.findings import Finding
from envusers.core.text import counted
from envusers.launch.handle import PlayedRun, RunHandle
from envusers.launch.spec import RunSpec
from envusers.studies.capacity.cost_meter import CostMeter
from envusers.studies.capacity.log import TrialLog
from envusers.studies.context import Context, CutShort, is_warning

TURNS = (3, 3)
THINK_S = (0.1, 0.6)
CLIENT_TIMEOUT_S = 60
CONNECT_TIMEOUT_S = 10

_DRAIN_S = 15
_DRAIN_POLL_S = 0.02
_NOT_ABOUT_SIZE = ("rewards_lost", "errors_grow", "replies_turn_empty")
"""These findings fail the study, but no trial, since fewer sessions would hide the fault and not cure it."""
_OF_ANY_RUN = ("replica_lost", "server_restarted", "env_")
"""The codes that begin with `env_` name what holds a Python env back, which only an overload may show."""


class Runs:
    """Each method but the constructor may raise CutShort."""

    def __init__(self, context: Context, max_memory: float | None, log: TrialLog) -> None:
        self.context, self.log, self.server = context, log, context.server
        spec = context.short_episodes(TURNS, THINK_S, always=context.is_part)
        spec = spec.unless_given(client_timeout=CLIENT_TIMEOUT_S, connect_timeout=CONNECT_TIMEOUT_S)
        self.spec = spec.changed(waive=[*spec.settings.waive, *_NOT_ABOUT_SIZE], threshold=None)
        self.one_group = context.whole_groups(1)
        """The fewest users that can play."""
        self.played: list[tuple[float, PlayedRun]] = []
        """Each run so far, with the time on the monotonic clock at which its load began."""
        self.out_of_memory = False
        """Whether the latest run was stopped because the machine had too little memory left."""
        self._slots_taken, log.declared_cap = self.server.sessions()
        log.cap_is_known = self._slots_taken is not None or not context.traits.has_sessions or bool(spec.settings.env)
        log.fleet = self.server.fleet
        if self._slots_taken and not context.protocol.batched:
            log.notes.append(f"The server already had {counted(self._slots_taken, 'session')}, which are not counted.")
        self.meter = CostMeter(self.server, log.cost)
        idle_bytes, spare = log.cost.at_rest.memory_bytes, self.server.spare_bytes()
        if max_memory and idle_bytes is None:
            raise SetupError(f"--max-memory needs the server's memory, but {self.server.unwatched}")
        budgets = [max_memory, None if spare is None else (idle_bytes or 0) + spare]
        log.budget_bytes = min((budget for budget in budgets if budget is not None), default=None)

    def play(
        self,
        name: str,
        spec: RunSpec,
        should_stop: Callable[[RunHandle], bool] = lambda run: False,
        label: str | None = None,
    ) -> PlayedRun:
        """A gated run is released unless `should_stop`. That is asked at each gate, and ten times a second."""

        def watch(run: RunHandle) -> None:
            at_gate = run.waiting_before is not None
            self.out_of_memory = self.server.memory_is_short()
            if self.out_of_memory or should_stop(run):
                run.stop()
            elif at_gate:
                run.release()

        self.drain()
        self.out_of_memory = False
        self.meter.start_cpu()
        run = self.context.play(name, spec, watch=watch, label=label, keep=lambda found: False)
        self.played.append((time.monotonic() - run.summary["wall_s"], run))
        self.carry_up(run, lambda found: found["code"].startswith(_OF_ANY_RUN))
        if run.stopped and self.context.cut_short:
            self.log.stalled = has_finding(run, "server_frozen", "call_stalled")
            self.carry_up(run, lambda found: found["code"] == "server_frozen")
            raise CutShort(self.context.cut_short)
        return run

    def play_for(self, name: str, spec: RunSpec, seconds: int, episodes: int | None = None) -> PlayedRun:
        """Keep the users busy for so long, or until they have played so many episodes."""
        if self.one_group == 1:
            return self.play(name, spec.changed(run_time_s=seconds, episodes=episodes))
        # A group that is cut off at the end could leave the server waiting for its other members.
        steps = -(-episodes // (spec.users or 1)) if episodes else 10**6
        end = time.monotonic() + self.context.run_start_s + seconds
        return self.play(
            name,
            spec.changed(rl_steps=steps, gated=True),
            lambda run: 1 < (run.waiting_before or 0) <= steps and time.monotonic() > end,
        )

    def carry_up(self, run: PlayedRun, wanted: Callable[[Finding], bool]) -> None:
        """Make these findings of a run the study's. The search overloads the server on purpose, so most are not."""
        for found in filter(wanted, run.summary["findings"]):
            kept = found.copy()
            kept.pop("waived", None)
            kept["run"] = run.directory.name
            self.context.findings.append(kept)

    def drain(self) -> None:
        """Wait until the server has freed the last run's sessions, if it reports how many it has."""
        deadline = time.monotonic() + _DRAIN_S
        while self._slots_taken is not None and (taken := self.server.sessions()[0] or 0) > self._slots_taken:
            if time.monotonic() > deadline:
                self.log.notes.append(
                    f"{_DRAIN_S} s after a run, {counted(taken - self._slots_taken, 'slot')} had not been freed, "
                    "which lowers what later trials can hold: see `envusers soak`."
                )
                self._slots_taken = taken
            self.context.sleep(_DRAIN_POLL_S)

    def alone_s(self, ops: tuple[str, ...] | None = None) -> float:
        """The mean latency of the slowest of these operations, with no load."""
        means = [calls["ms"]["mean"] for op, calls in self.log.baseline["ops"].items() if ops is None or op in ops]
        return float(max(filter(None, means), default=0)) / 1000


def describes_the_server(found: Finding) -> bool:
    """Whether a finding of a trial that passed holds for the study."""
    return is_warning(found) or found["code"] in _NOT_ABOUT_SIZE


def has_finding(run: PlayedRun, *codes: str) -> bool:
    return any(found["code"] in codes for found in run.summary["findings"])
