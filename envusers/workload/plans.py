"""An episode's plan: its turns, think times, tasks and reset data, all fixed by the seed and its index."""

import inspect
import random
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from envusers.core.errors import SetupError
from envusers.core.settings import Settings
from envusers.workload.think import ThinkTime, limited, parse_think, sampled, uniform

DEFAULT_TURNS = (3, 20)
DEFAULT_THINK_S = (1.0, 20.0)
_SHORT_PLAN = 100


@dataclass(frozen=True)
class Inputs:
    """What the master read from the options' files. Workers get it in a message."""

    reset_rows: list[dict[str, Any]] | None = None
    action_rows: list[dict[str, Any]] | None = None
    think_times_s: list[float] | None = None


@dataclass(frozen=True)
class PlanTemplate:
    """What one user class plays, once the options have overridden its attributes."""

    turns: tuple[int, int]
    think: ThinkTime | None
    """None when the class has a `wait_time` that is not one of ours."""
    reset_rows: Sequence[Mapping[str, Any]]
    seed: int
    group_size: int

    def describe(self) -> str:
        least, most = self.turns
        turns = f"{least}-{most} turns" if least < most else f"{least} turn{'s' * (least != 1)}"
        return f"{turns}, think {self.describe_think()}"

    def describe_think(self) -> str:
        return self.think.description if self.think else "as its wait_time says"


class Plan:
    """The turns, think times, tasks and reset data of one episode. No reply of the server changes them.

    A random generator takes 2.5 kB, so a short plan draws all its values at once and frees the generator. A long plan
    draws them turn by turn.
    """

    __slots__ = ("_drawn", "_rng", "_think", "index", "reset_data", "turns")

    def __init__(self, template: PlanTemplate, index: int, ordinal: int) -> None:
        rng = rng_for(template.seed, index, 0)
        self.index = index
        """With the seed, this also fixes the episode's generated actions."""
        self._think = template.think
        self.turns = rng.randint(*template.turns)
        self._rng: random.Random | None = rng
        self._drawn = None
        if template.think is not None and self.turns <= _SHORT_PLAN:
            draws = (draw for _ in range(self.turns) for draw in (template.think.draw(rng), rng.random()))
            self._rng, self._drawn = None, iter(array("d", draws))
        self.reset_data = dict(template.reset_rows[ordinal // template.group_size % len(template.reset_rows)])

    def think_again(self, rng: random.Random, wait_time: Callable[[], float]) -> float:
        """Draw one more think time, which is not part of the plan."""
        if self._think is not None:
            return self._think.draw(rng)
        # Locust's own wait functions draw from the global generator.
        random.seed(rng.getrandbits(64))
        return max(0.0, float(wait_time()))

    def next_turn(self, tasks: int, wait_time: Callable[[], float]) -> tuple[float, int]:
        """The think time before the next turn, and which of the `tasks` it runs."""
        if self._drawn is not None:
            return next(self._drawn), int(next(self._drawn) * tasks)
        assert self._rng is not None
        return self.think_again(self._rng, wait_time), int(self._rng.random() * tasks)


def new_seed() -> int:
    """A seed for a run that was given none. It is short enough to type."""
    return random.SystemRandom().randrange(10**9)


def rng_for(seed: int, index: int, stream: int) -> random.Random:
    return random.Random(seed << 72 | index << 8 | stream)


def make_template(
    user_class: Any, settings: Settings, inputs: Inputs, seed: int, server_rows: object = None
) -> PlanTemplate:
    """Raises SetupError for a class attribute that cannot be played.

    `server_rows` is the reset data that the server offers. It is used if the user gives none.
    """
    name = user_class.__name__
    turns = (user_class.turns,) * 2 if isinstance(user_class.turns, int) else user_class.turns
    if not (
        isinstance(turns, tuple | list)
        and len(turns) == 2
        and all(isinstance(count, int) for count in turns)
        and 0 <= turns[0] <= turns[1]
    ):
        raise SetupError(f"{name}.turns is {user_class.turns!r}: write a count, or the fewest and most as in (3, 20)")
    rows = inputs.reset_rows or user_class.reset_data or server_rows or [{}]
    rows = [rows] if isinstance(rows, Mapping) else rows
    if not isinstance(rows, list | tuple) or not all(isinstance(row, Mapping) for row in rows):
        raise SetupError(f"{name}.reset_data must be a dict or a list of dicts, as in [{{'task_idx': 0}}]")
    least, most = _override(turns[0], turns[1], settings.min_turns, settings.max_turns)
    return PlanTemplate((least, most), _think(user_class, settings, inputs), rows, seed, settings.group_size)


def _think(user_class: Any, settings: Settings, inputs: Inputs) -> ThinkTime | None:
    if inputs.think_times_s:
        return sampled(inputs.think_times_s)
    if settings.think:
        return parse_think(settings.think)
    wait_time, least, most = user_class.wait_time, settings.think_min, settings.think_max
    if not callable(wait_time):
        raise SetupError(f"{user_class.__name__}.wait_time must be a function, as in wait_time = uniform(1, 20)")
    own: ThinkTime | None = wait_time if hasattr(wait_time, "draw") else None
    if least is None and most is None:
        return own
    range_s = own.range_s if own else _range_of_locusts(wait_time)
    if own and range_s is None and None in (least, most):
        return limited(own, least, most)
    return uniform(*_override(*(range_s or DEFAULT_THINK_S), least, most))


def _range_of_locusts(wait_time: object) -> tuple[float, float] | None:
    """The range of Locust's `between` or `constant`, which keep it only in their closures."""
    if not inspect.isfunction(wait_time) or wait_time.__module__ != "locust.user.wait_time":
        return None
    values = inspect.getclosurevars(wait_time).nonlocals
    return {
        "between": (values.get("min_wait", 0), values.get("max_wait", 0)),
        "constant": (values.get("wait_time", 0), values.get("wait_time", 0)),
    }.get(wait_time.__qualname__.partition(".")[0])


def _override(least: Any, most: Any, given_least: Any, given_most: Any) -> tuple[Any, Any]:
    """Replace the ends of a range that were given. The other end moves only if the range would be empty."""
    if given_least is not None:
        least, most = given_least, max(most, given_least)
    if given_most is not None:
        least, most = min(least, given_most), given_most
    return least, most
