"""The adapters and the conversions of values, with no process."""

import asyncio
import enum
import json
import random
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Literal, TypedDict

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from envusers.env_host.adapters import adapter_for
from envusers.env_host.adapters.base import BadEnv
from envusers.env_host.adapters.plain import PlainEnv
from envusers.env_host.adapters.verifiers import refuse_hosted
from envusers.env_host.runner import BusyClock
from envusers.env_host.values import plain, schema_of


def opened(adapter, **row):
    async def call(function, *arguments, **keywords):
        result = function(*arguments, **keywords)
        return await result if asyncio.iscoroutine(result) else result

    adapter.call = call
    asyncio.run(adapter.open())
    asyncio.run(adapter.reset(row))
    return adapter


def over_the_wire(action):
    return json.loads(json.dumps(plain(action, whole=True)))


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=5),
        spaces.Box(-1, 1, (40, 40), np.float32),
        spaces.MultiDiscrete([2, 3]),
        spaces.MultiBinary(4),
        spaces.Tuple((spaces.Discrete(2), spaces.Box(0, 1, (2,)))),
        spaces.Dict({"turn": spaces.Box(0, 1, (1,)), "say": spaces.Text(5)}),
    ],
)
def test_an_action_drawn_from_a_space_reaches_step_as_its_member_and_a_seed_repeats_it(space):
    class Env:
        action_space = space

        def reset(self):
            pass

        def step(self, action):
            return 0, float(space.contains(action)), False, False, {}

    first, second = (opened(PlainEnv("Env", {}, Env)) for _ in range(2))
    action = over_the_wire(first.suggest(random.Random(1)))
    assert action == over_the_wire(second.suggest(random.Random(1)))
    assert asyncio.run(first.step(action)).reward == 1


def test_a_gymnasium_env_is_played_within_its_mask():
    adapter, rng = opened(adapter_for("gymnasium:Taxi-v4", {}), seed=1), random.Random(0)
    # Taxi gives -10 for a pickup or a drop-off that its mask forbids.
    rewards = {asyncio.run(adapter.step(over_the_wire(adapter.suggest(rng)))).reward for _ in range(60)}
    assert isinstance(adapter.env, gymnasium.Env) and -10 not in rewards


@pytest.mark.parametrize(
    ("result", "turn"),
    [
        (("seen", 1, False, True, {}), ("seen", 1, True)),
        (("seen", 1, False, {}), ("seen", 1, False)),
        ({"observation": "seen", "reward": 1, "done": True}, ("seen", 1, True)),
        (SimpleNamespace(observation="seen", reward=None, done=False), ("seen", None, False)),
        ("seen", None),
    ],
)
def test_each_form_of_a_steps_result_is_read(result, turn):
    adapter = opened(PlainEnv("Env", {}, lambda: SimpleNamespace(reset=dict, step=lambda action: result)))
    if turn is None:
        with pytest.raises(BadEnv, match="returned a str"):
            asyncio.run(adapter.step({}))
    else:
        assert asyncio.run(adapter.step({}))[:3] == turn


@pytest.mark.parametrize(
    ("action", "received"), [({"text": "hi"}, "hi"), ({"action": "up"}, {"action": "up"}), ({"x": 1}, {"x": 1})]
)
def test_an_action_reaches_a_step_with_no_hint_as_it_is_and_a_text_move_as_a_string(action, received):
    adapter = opened(PlainEnv("Env", {}, lambda: SimpleNamespace(reset=dict, step=lambda got: (got, 0, False, {}))))
    assert asyncio.run(adapter.step(action)).observation == received


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Point:
    x: int
    colour: Colour = Colour.RED


class Order(TypedDict):
    size: Literal["s", "m"]
    notes: list[str] | None


def test_values_become_json_that_is_the_same_each_time():
    loop = []
    loop.append(loop)
    values = {(1, 2): np.float32(0.5), "set": {2, 1}, "point": Point(1), "object": object(), "loop": loop}
    assert plain(values) == {
        "(1, 2)": 0.5,
        "set": [1, 2],
        "point": {"x": 1, "colour": "red"},
        "object": "<object>",
        "loop": ["<itself>"],
    }
    assert plain(np.zeros((99, 99))) == plain(np.zeros((99, 99))) != plain(np.eye(99))


def test_hints_become_schemas():
    assert schema_of(Point)["properties"] == {"x": {"type": "integer"}, "colour": {"enum": ["red"]}}
    assert schema_of(Order)["properties"] == {
        "size": {"enum": ["s", "m"]},
        "notes": {"anyOf": [{"type": "array", "items": {"type": "string"}}, {"type": "null"}]},
    }


def test_the_busy_clock_counts_overlapping_calls_once():
    clock = BusyClock()
    start = clock.enter()
    clock.enter()
    clock.leave(start + 1)
    clock.leave(start + 3)
    assert [clock.until(start + offset) for offset in (-1, 2, 9)] == pytest.approx([0, 2, 3])


def test_the_hook_of_verifiers_refuses_only_the_names_of_hosted_services():
    """The hook is called as a function, so nothing is looked up."""
    for name in ("api.pinference.ai", b"API.primeintellect.ai.", "api.openai.com"):
        with pytest.raises(BadEnv, match="never allows"):
            refuse_hosted("socket.getaddrinfo", (name, 443))
    for name in ("127.0.0.1", None, "myopenai.com"):
        assert refuse_hosted("socket.getaddrinfo", (name, 443)) is None
