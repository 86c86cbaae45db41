"""Think times: how long the policy takes to choose its next action.

Each factory returns a function to assign to a user's ``wait_time``. It draws from the user's ``rng`` where there is
one, so that a seed fixes the waits.
"""

import difflib
import math
import numbers
import random
import re
from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import Protocol, cast

from envusers.core.errors import SetupError
from envusers.core.units import parse_quantity

MAX_THINK_S = 86_400.0
"""Longer arguments are refused as mistakes of unit, and the unbounded distributions are cut off here."""

_P90_SIGMAS = NormalDist().inv_cdf(0.9)
_UNSEEDED = cast(random.Random, random)


class ThinkTime(Protocol):
    """A Locust wait function that can also be drawn from without a user."""

    description: str
    """The model in words, as in ``uniform 1-20 s``."""

    range_s: tuple[float, float] | None
    """The shortest and longest time, if the model is uniform."""

    def draw(self, rng: random.Random) -> float:
        """Return one think time in seconds."""

    def __call__(self, user: object = None) -> float:
        """Return one think time in seconds, from ``user.rng`` if there is one."""


def uniform(min_s: float, max_s: float) -> ThinkTime:
    """Think for any time from ``min_s`` to ``max_s`` seconds, all equally likely.

    Example::

        class Shopper(OpenEnvUser):
            wait_time = uniform(1, 20)
    """
    low, high = _seconds(min_s, "uniform", "minimum"), _seconds(max_s, "uniform", "maximum")
    if low > high:
        raise SetupError(f"uniform think time: the minimum {low:g} is above the maximum {high:g}; swap them")
    description = f"{low:g} s" if low == high else f"uniform {low:g}-{high:g} s"
    return _wait_function(lambda rng: low + (high - low) * rng.random(), description, (low, high))


def lognormal(median_s: float, p90_s: float) -> ThinkTime:
    """Think with a long tail, as a language model does: half of the times are under ``median_s``, 90% under ``p90_s``.

    Example::

        class Shopper(OpenEnvUser):
            wait_time = lognormal(median_s=4, p90_s=15)
    """
    median, p90 = _seconds(median_s, "lognormal", "median"), _seconds(p90_s, "lognormal", "p90")
    if median == 0:
        raise SetupError("lognormal think time: the median is 0; give one above 0, or use uniform with 0,0 for no wait")
    if p90 < median:
        raise SetupError(f"lognormal think time: the p90 {p90:g} is below the median {median:g}; give the median first")
    mu = math.log(median)
    sigma = (math.log(p90) - mu) / _P90_SIGMAS
    return _wait_function(
        lambda rng: math.exp(min(rng.normalvariate(mu, sigma), math.log(MAX_THINK_S))),
        f"lognormal, median {median:g} s, p90 {p90:g} s",
    )


def exponential(mean_s: float) -> ThinkTime:
    """Think for ``mean_s`` seconds on average, so that turns arrive as a Poisson process.

    Example::

        class Shopper(OpenEnvUser):
            wait_time = exponential(mean_s=5)
    """
    mean = _seconds(mean_s, "exponential", "mean")
    return _wait_function(lambda rng: min(mean * rng.expovariate(1), MAX_THINK_S), f"exponential, mean {mean:g} s")


def sampled(times_s: Sequence[float]) -> ThinkTime:
    """Think for one of the measured ``times_s``, picked at random each turn.

    Example::

        class Shopper(OpenEnvUser):
            wait_time = sampled([0.8, 2.5, 3.1, 14.0])
    """
    if isinstance(times_s, str | bytes) or not hasattr(times_s, "__iter__"):
        raise SetupError(f"sampled think time: {times_s!r} is not a list of seconds; for a file, use --think FILE")
    times = [_seconds(time, "sampled", "time") for time in times_s]
    if not times:
        raise SetupError("sampled think time: there are no times; give at least one, as in sampled([0.8, 2.5])")
    return _wait_function(
        lambda rng: rng.choice(times), f"sampled from {len(times):,} measured, {min(times):g}-{max(times):g} s"
    )


def limited(think: ThinkTime, least_s: float | None, most_s: float | None) -> ThinkTime:
    """The same model, with each time raised to ``least_s`` or cut to ``most_s``."""
    low, high = least_s or 0.0, MAX_THINK_S if most_s is None else most_s
    limit = f"at least {low:g} s" if most_s is None else f"at most {high:g} s"
    return _wait_function(lambda rng: max(low, min(think.draw(rng), high)), f"{think.description}, {limit}")


def _seconds(value: object, model: str, role: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= cast(float, value) <= MAX_THINK_S:
        raise SetupError(f"{model} think time: the {role} is {value!r}; give seconds from 0 to {MAX_THINK_S:,.0f}")
    return float(value)


def _wait_function(
    draw: Callable[[random.Random], float], description: str, range_s: tuple[float, float] | None = None
) -> ThinkTime:
    # This is a function and not a callable object, because only a function is bound to the user that calls it.
    def wait_time(user: object = None) -> float:
        return draw(getattr(user, "rng", None) or _UNSEEDED)

    vars(wait_time).update(draw=draw, description=description, range_s=range_s)
    return cast(ThinkTime, wait_time)


_MODELS: dict[str, tuple[Callable[..., ThinkTime], str, str]] = {
    "lognormal": (lognormal, "MEDIAN,P90", "4,15"),
    "exponential": (exponential, "MEAN", "5"),
    "uniform": (uniform, "MIN,MAX", "1,20"),
}
# A name has two letters or more, which leaves Windows drive letters to be paths.
_SPEC = re.compile(r"([a-z][a-z_ -]+):(.*)", re.DOTALL)
_SPEC_WITHOUT_COLON = re.compile(rf"({'|'.join(_MODELS)})(?:[\s=(,][\d\s.,;()ms-]*)?")


def parse_think(spec: str) -> ThinkTime | None:
    """Parse ``lognormal:MEDIAN,P90``, ``exponential:MEAN`` or ``uniform:MIN,MAX``.

    Numbers are seconds unless they have a unit. Returns None for text that may be a file's path instead, and raises
    SetupError for text that is nearly one of these forms.
    """
    text = spec.strip().lower()
    if match := _SPEC.fullmatch(text):
        name, arguments = match[1].strip(), match[2].split(",")
    elif match := _SPEC_WITHOUT_COLON.fullmatch(text):
        name, arguments = match[1], []
    else:
        return None

    if name not in _MODELS:
        near = difflib.get_close_matches(name, _MODELS, n=1, cutoff=0.4)
        examples = " or ".join(f"{model}:{_MODELS[model][2]}" for model in near or _MODELS)
        raise SetupError(f"--think {spec!r}: unknown model {name!r}; write {examples}, or the path of a file of times")
    factory, parameters, example = _MODELS[name]
    try:
        durations_s = [parse_quantity(argument, "s") for argument in arguments]
    except ValueError:
        durations_s = []
    if len(durations_s) != len(parameters.split(",")):
        raise SetupError(
            f"--think {spec!r}: expected {name}:{parameters} in seconds, with a point for decimals, "
            f"as in {name}:{example}"
        )
    try:
        return factory(*durations_s)
    except SetupError as error:
        raise SetupError(f"--think {spec!r}: {error}, as in {name}:{example}") from None
