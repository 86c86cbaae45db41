"""One episode: what a task sees of it, and what is recorded about it."""

from abc import ABC, abstractmethod
from math import isfinite
from random import Random
from typing import Any

import orjson

from envusers.core.errors import EnvFailure
from envusers.core.records import EpisodeOutcome, FailureRecord, PlayedEpisode, ReplayRecord, SlowestCall
from envusers.core.secrets import MASK
from envusers.core.text import as_label, one_line
from envusers.harness.worker.run import EpisodeGrant, WorkerRun
from envusers.protocols.replies import Reply
from envusers.transport.messages import ENCODING
from envusers.workload.plans import Plan, rng_for

_LONGEST_LOOK_AHEAD = 10_000


class Episode(ABC):
    """`self.episode` of a user."""

    index: int
    """The episode's number, which is unique in the run. With the seed, it determines the turns and think times."""

    turn: int
    """The turn under way, from 1. It is 0 before the first."""

    turns: int
    """The planned turns. The episode ends earlier if the env says `done`."""

    reset_data: dict[str, Any]

    reward: float | None
    """The return so far. None until the env has given a reward."""

    done: bool
    """Whether the env has said `done`."""

    outcome: EpisodeOutcome | None
    """This is None until the episode fails, is aborted or is stopped. It becomes `ok` only after the close."""

    labels: dict[str, object]
    """Set these to have episodes counted by their values, as in `labels["pid"] = 7`."""

    info: dict[str, Any]
    """Set these to have them written to the episode's line in `episodes.jsonl`."""

    @abstractmethod
    def measure(self, name: str, value: float) -> None:
        """Add a figure of your own to the summary's `measures`. Percentiles are meaningful for positive values."""


class RunningEpisode(Episode):
    """An episode with what the runner, the session and the hooks use. Locustfiles must not rely on these parts."""

    def __init__(self, run: WorkerRun, plan: Plan, grant: EpisodeGrant, host: str) -> None:
        self.run = run
        self.grant = grant
        self._host = host
        self.replica: str | None = None
        """The replica that answered its latest call, if a reply named it."""
        self.plan = plan
        self.index, self.turn, self.turns, self.reset_data = grant.index, 0, plan.turns, plan.reset_data
        self.reward = self.outcome = None
        self.done = False
        self.labels, self.info = {}, {}
        self._rng: Random | None = None
        self.failure: EnvFailure | None = None
        self._failure_record: FailureRecord | None = None
        self.agent_errors = 0
        self.verifies = run.settings.verify
        """Whether the verifier is called after the last turn."""
        self.final_answer: str | None = None
        """The policy's last words, for a verifier that reads them."""
        self.reasoning: str | None = None
        self.refusal_expected = False
        """Whether the call under way was refused in the log that is being replayed."""
        self.replay: ReplayRecord | None = None
        self._thinks = 0
        self._think_s = 0.0
        self._thinks_s: list[float] | None = [] if run.shape == "lockstep" else None
        self._op_ms: dict[str, float] = {}
        self._slowest: SlowestCall | None = None
        self._slowest_ms = -1.0
        run.recorder.turns_planned += plan.turns

    def measure(self, name: str, value: float) -> None:
        if not isfinite(value):
            raise ValueError(f"the measure {name!r} is {value}, not a finite number")
        self.run.recorder.measure(str(name), float(value))

    def random(self) -> Random:
        if self._rng is None:
            self._rng = rng_for(self.run.seed, self.plan.index, 1)
        return self._rng

    def add_think(self, think_s: float) -> None:
        self._thinks += 1
        self._think_s += think_s
        if self._thinks_s is not None:
            self._thinks_s.append(think_s)

    def add_call(self, op: str, tool: str | None, latency_ms: float, replica: str | None) -> None:
        self.replica = replica
        self._op_ms[op] = self._op_ms.get(op, 0.0) + latency_ms
        if latency_ms > self._slowest_ms:
            self._slowest_ms = latency_ms
            self._slowest = {"op": op, "tool": tool, "turn": self.turn, "ms": latency_ms}

    def add_reply(self, reply: Reply) -> None:
        if reply.reward is not None:
            self.reward = (self.reward or 0.0) + reply.reward
        if reply.done:
            self.done = True
        if reply.agent_error is not None:
            self.agent_errors += 1

    def fail(self, failure: EnvFailure, phase: str) -> None:
        """Record a failure, unless the episode already has an outcome."""
        if self.outcome is None:
            self.outcome, self.failure = "failed", failure
            self._failure_record = {
                "kind": failure.kind,
                "code": failure.code,
                "reason": one_line(failure.reason, 120, self.run.secrets),
                "detail": self.run.quote(failure.detail, [self]),
                "phase": phase,
                "turn": self.turn,
            }

    def settle_outcome(self) -> None:
        """Give the episode its final outcome. A task may have set the reward to any object, such as a numpy number."""
        reward, self.reward = self.reward, None
        try:
            if reward is not None:
                self.reward = float(reward) if isfinite(reward) else None
        except (TypeError, ValueError, OverflowError):
            pass
        if reward is not None and self.reward is None:
            self.fail(EnvFailure("user_error", "episode.reward is not a finite number", repr(reward)), "task")
        self.outcome = self.outcome or "ok"

    def _look_ahead_s(self, wait_time: Any) -> float:
        """The think time that the whole episode would have had if it had not been aborted."""
        left = 0 if self.done else min(self.turns - self._thinks, _LONGEST_LOOK_AHEAD)
        return self._think_s + sum(self.plan.next_turn(1, wait_time)[0] for _ in range(left))

    def record(self, wait_time: Any) -> PlayedEpisode:
        secrets, scenario = self.run.secrets, self.reset_data.get("scenario")
        self.run.recorder.turns_planned -= self.plan.turns - int(self.turn)
        record: PlayedEpisode = {
            "host": self._host,
            "scenario": None if scenario is None else as_label(scenario, secrets),
            "turns": int(self.turn),
            "turns_planned": int(self.turns),
            "reward": self.reward,
            "agent_errors": self.agent_errors,
            "think_s": self._think_s,
            "op_s": {op: ms / 1000 for op, ms in self._op_ms.items()},
            "slowest": self._slowest,
            "failure": self._failure_record,
        }
        if self.replica is not None:
            record["replica"] = self.replica
        if self.outcome == "aborted":
            record["think_planned_s"] = self._look_ahead_s(wait_time)
        if self._thinks_s is not None:
            record["thinks_s"] = self._thinks_s
        if self.labels:
            record["labels"] = {as_label(name): as_label(value, secrets) for name, value in self.labels.items()}
        if self.replay is not None:
            record["replay"] = self.replay
        if self.info:
            record["info"] = self._plain_info()
        # The failure's traceback holds this episode, and a cycle would keep both until the next full collection.
        self.failure = None
        return record

    def _plain_info(self) -> dict[str, Any]:
        try:
            text = orjson.dumps(self.info, default=str, option=ENCODING)
        except TypeError as error:
            return {"error": f"episode.info is not JSON: {error}"}
        for secret in self.run.secrets:
            text = text.replace(orjson.dumps(secret)[1:-1], MASK.encode())
        try:
            info: dict[str, Any] = orjson.loads(text)
        except ValueError:
            return {"error": "episode.info held a secret"}
        return info
