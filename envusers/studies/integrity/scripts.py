"""Plays episodes that can be repeated, alone or together. Such an episode is called a script.

A script is an episode of --replay, or else one of the locustfile whose random choices the seed fixes. Scripts are
played in whole groups, which are numbered from 0 as a run would play them.
"""

import math
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from envusers.analysis.thresholds import allows_failures
from envusers.core.findings import Finding
from envusers.core.records import EXPECTED_REWARD
from envusers.core.settings import Settings
from envusers.inputs.rollouts.store import RolloutStore
from envusers.launch.handle import PlayedRun, RunHandle
from envusers.launch.spec import Probe, RunSpec
from envusers.studies.context import Context
from envusers.workload.plans import new_seed

TURNS = (8, 12)
THINK_S = (0.0, 0.1)
TIMEOUT_S = 15

_NEED_A_STEADY_WORKLOAD = ("reward_shift", "errors_grow", "replies_turn_empty")
_JUDGED_BY_THE_STUDY = ("rewards_lost", "reward_differs_from_log", "stopped_early")
_ONLY_ABOUT_SPEED = ("machine_busy", "latency_upper_bound")


@dataclass(frozen=True, kw_only=True)
class ScriptPlan:
    """What the probe is told."""

    groups: Sequence[int]
    """The groups of scripts that each class plays, in turn and over and over."""
    classes: Sequence[str]
    users_per_class: int
    thinks: bool
    adds_seed: bool
    """Whether a reset that has no seed is given one, if the server takes it."""
    salt: str
    """This makes the markers of the run differ from those of any other."""
    settings: Settings
    logs: RolloutStore | None
    reset_rows: list[dict[str, Any]] | None


def describes_the_server(found: Finding) -> bool:
    """Whether a finding of a run of scripts holds as it is. The runs repeat some scripts, in an order of their own."""
    left_out = (*_NEED_A_STEADY_WORKLOAD, *_JUDGED_BY_THE_STUDY, *_ONLY_ABOUT_SPEED)
    return found["severity"] != "note" and found["code"] not in left_out


class Scripts:
    def __init__(
        self, context: Context, count: int, users: int, *, rounds: int = 1, always_short: bool = False
    ) -> None:
        """At most `count` groups make the `sample`. It is drawn from what `users` play together in `rounds` steps."""
        self.context, self._classes = context, [user.name for user in context.classes]
        spec = context.short_episodes(TURNS, THINK_S, always=always_short or context.is_part)
        settings, files = spec.settings, spec.files
        self.seed = new_seed() if settings.seed is None else settings.seed
        # The generator's lag changes no reply.
        self._spec = spec.unless_given(max_lag_ms=0).changed(seed=self.seed)
        self.group_size = settings.group_size
        self.splits_groups = False
        """Whether the members of a group play alone one after another, and not at once."""
        groups = max(1, self._per_class(users) * context.episodes_per_user // self.group_size)
        rows = files.inputs.reset_rows or [{}]
        self.logged = len(files.rollouts) if files.rollouts else len(rows) * (EXPECTED_REWARD in rows[0])
        """How many episodes have a log, or a row with an expected reward."""
        self._groups = range(groups * rounds if self.logged else min(count, groups))
        self.sample = self._choose(count)

    def _per_class(self, users: int) -> int:
        return self.context.whole_groups(users // len(self._classes))

    def _choose(self, count: int) -> list[int]:
        """Spread the sample over the log, and prefer episodes that have a reward to lose."""
        groups, logs = list(self._groups), self._spec.files.rollouts
        if logs:
            groups = groups[: len(logs) if self.group_size == 1 else sum(1 for _ in logs.groups())]
        if logs and self.group_size == 1:
            groups = [group for group in groups if logs.episode_at(group).get("reward")] or groups
        elif self.logged and not logs:
            groups = groups[: self.logged]
        count = min(count, len(groups))
        return [groups[number * len(groups) // count] for number in range(count)]

    def together(self, users: int) -> RunSpec:
        """The spec of one RL step in which about so many users play the scripts at once."""
        groups = self._groups if self._spec.files.rollouts else self._groups[: self.logged or None]
        spec = self._with_probe(self._spec, groups, self._per_class(users), thinks=True)
        return spec.changed(users=self._per_class(users) * len(self._classes), hold=True)

    def _with_probe(
        self, spec: RunSpec, groups: Sequence[int], users: int, *, thinks: bool, seeds: bool = False
    ) -> RunSpec:
        plan = ScriptPlan(
            groups=groups,
            classes=self._classes,
            users_per_class=users,
            thinks=thinks,
            # A logged episode is reset as it was, or it might get another task.
            adds_seed=seeds or not spec.files.rollouts,
            salt=secrets.token_hex(8),
            settings=self._spec.settings,
            logs=spec.files.rollouts,
            reset_rows=spec.files.inputs.reset_rows,
        )
        return spec.changed(probe=Probe("envusers.studies.integrity.probe", plan))

    def play_alone(
        self,
        name: str,
        groups: Sequence[int],
        limit_s: float = math.inf,
        *,
        seeds: bool = False,
        judged: bool = True,
        **options: Any,
    ) -> list[PlayedRun]:
        """Play these groups one after another, in one run for each class. Raises CutShort.

        After `limit_s`, no more are begun once two have ended. The findings of runs that are `judged` are the study's.
        """
        context, size = self.context, 1 if self.splits_groups else self.group_size
        steps = len(groups) * self.group_size // size
        thresholds = list(filter(allows_failures, self._spec.settings.threshold))
        spec = self._spec.unless_given(client_timeout=TIMEOUT_S).changed(
            users=size, group_size=size, envs_per_user=None, rl_steps=steps, gated=True, threshold=thresholds, **options
        )
        spec = spec.thinking(0, 0) if spec.files.rollouts else spec
        runs = []
        for number, user in enumerate(self._classes, 1):
            deadline = time.monotonic() + min(limit_s, context.seconds_left / 4) / len(self._classes)

            def watch(run: RunHandle, deadline: float = deadline) -> None:
                if (step := run.waiting_before) is None:
                    return
                # After a timeout, each further one would be waited out in turn.
                is_over = timed_out(run) or (step > 2 and time.monotonic() > deadline)
                run.stop() if is_over and step <= steps else run.release()

            played = context.play(
                name if len(self._classes) == 1 else f"{name}-{number}",
                self._with_probe(spec.changed(class_names=(user,)), groups, size, thinks=False, seeds=seeds),
                watch=watch,
                keep=lambda found: judged and describes_the_server(found),
            )
            runs.append(played)
        return runs


def timed_out(run: RunHandle | PlayedRun) -> bool:
    return any((failure := episode.get("failure")) and failure["kind"] == "timeout" for episode in run.episodes)


def there_and_back(groups: Sequence[int]) -> list[int]:
    """Play each group twice. All are played soon, and an env that deals out its tasks in turn gives them others."""
    return [*groups, *reversed(groups)]
