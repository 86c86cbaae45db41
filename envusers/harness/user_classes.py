"""Loads a locustfile, and says what its user classes would play."""

import random
import sys
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from locust.argument_parser import parse_locustfile_paths
from locust.main import merge_locustfiles_content

from envusers.launch.spec import RunSpec, UserClass
from envusers.protocols.registry import protocol_of
from envusers.workload.plans import make_template

_THINK_DRAWS = 10_000
_SAMPLED_EPISODES = 500


def load_user_classes(locustfile: str) -> dict[str, Any]:
    """Import a locustfile as Locust does, and return its user classes by name."""
    sys.argv = ["locust"]
    classes: dict[str, Any] = merge_locustfiles_content(parse_locustfile_paths(locustfile.split(",")))[0]
    return classes


def describe_user_class(user_class: Any, spec: RunSpec) -> UserClass:
    settings, rng = spec.settings, random.Random(0)
    plan = make_template(user_class, settings, spec.files.inputs, seed=0)
    thinks_s = [plan.think.draw(rng) if plan.think else _own_wait_s(user_class) for _ in range(_THINK_DRAWS)]
    most_turns = plan.turns[1]
    if logs := spec.files.rollouts:
        most_turns = min(
            int(logs.summary.turns.most), sys.maxsize if settings.max_turns is None else settings.max_turns
        )
        positions = range(0, len(logs), 1 + len(logs) // _SAMPLED_EPISODES)
        turns = [call for at in positions for call in logs.episode_at(at)["calls"] if not call.get("same_turn")]
        # The class's own think times count for each turn that has none in the log.
        if turns and not settings.sets_think_time:
            own_s = fmean(thinks_s), _long(thinks_s)
            means_s, longs_s = (
                [s if call.get("think_s") is None else call["think_s"] for call in turns] for s in own_s
            )
            return _described(user_class, most_turns, fmean(means_s), _long(longs_s))
    return _described(user_class, most_turns, fmean(thinks_s), _long(thinks_s))


def _described(user_class: Any, most_turns: int, mean_s: float, long_s: float) -> UserClass:
    key = protocol_of(user_class.client_class).key
    return UserClass(user_class.__name__, key, user_class.host, most_turns, user_class.fixture, mean_s, long_s)


def _long(times_s: Sequence[float]) -> float:
    return sorted(times_s)[len(times_s) * 99 // 100]


def _own_wait_s(user_class: Any) -> float:
    """Locust's `between` and `constant` work without a user. A function that needs one counts as no think time."""
    try:
        return float(user_class.wait_time(None))
    except Exception:
        return 0.0
