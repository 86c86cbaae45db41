"""The frameworks whose envs are reset and stepped: Gymnasium, GEM, TextArena and SkyRL-Gym."""

import contextlib
import functools
import random
import re
import types
from importlib import import_module
from typing import Any

from .base import TEXT_SCHEMA, Adapter, BadEnv, Turn, check_name, text_of
from .plain import PlainEnv

_FROM_THE_PROMPT = "The moves were taken from the examples in the env's prompt."
_MOST_PLAYERS = 15


class Gymnasium(PlainEnv):
    runner = "serial"

    def __init__(self, name: str, kwargs: dict[str, Any]) -> None:
        gymnasium = import_module("gymnasium")
        # An ID may name a module to import first, and may leave out its version.
        if ":" not in name and not any(each.rpartition("-v")[0] == name for each in gymnasium.registry):
            check_name(name, gymnasium.registry, "Gymnasium")
        super().__init__(name, kwargs, functools.partial(gymnasium.make, name))


class Gem(PlainEnv):
    threads = None
    _EXAMPLE = re.compile(r"\\boxed\{[^{}\n]+\}")

    def __init__(self, name: str, kwargs: dict[str, Any]) -> None:
        gem = import_module("gem")
        check_name(name, import_module("gem.envs.registration").ENV_REGISTRY, "GEM")
        super().__init__(name, kwargs, functools.partial(gem.make, name))

    def _facts_of(self, env: Any) -> dict[str, Any]:
        has_sampler = type(env).sample_random_action is not import_module("gem.core").Env.sample_random_action
        return {"takes_seed": True, "action_schema": TEXT_SCHEMA, "guessed": "" if has_sampler else _FROM_THE_PROMPT}

    async def reset(self, row: dict[str, Any]) -> Turn:
        turn = await super().reset(row)
        self._examples = self._EXAMPLE.findall(f"{turn.observation} {turn.info.get('suffix', '')}")
        return turn

    def suggest(self, rng: random.Random) -> dict[str, Any] | None:
        # The env's sampler draws from the process-wide `random`, which would change the game. A copy draws from `rng`.
        own = type(self.env).sample_random_action
        sampler = types.FunctionType(own.__code__, {**own.__globals__, "random": rng}, None, own.__defaults__)
        try:
            return {"text": sampler(self.env)}
        except Exception:
            return {"text": rng.choice(self._examples or [f"\\boxed{{{rng.randint(1, 9)}}}"])}

    async def step(self, action: dict[str, Any]) -> Turn:
        return await super().step({"text": text_of(action)})


class TextArena(Adapter):
    """One session plays all the players in turn. The episode's reward is that of player 0."""

    _EXAMPLE = re.compile(r"\[(?!GAME\]|Player(?: \d+)?\])[^\[\]\n]{1,40}\]")

    def __init__(self, name: str, kwargs: dict[str, Any]) -> None:
        super().__init__(name, kwargs)
        self._make = functools.partial(import_module("textarena").make, name, **kwargs)
        check_name(name, import_module("textarena.envs.registration").ENV_REGISTRY, "TextArena")
        self._players: list[int] = []

    async def describe(self) -> dict[str, Any]:
        await self.open()
        self._fewest_players()
        return {"takes_seed": True, "action_schema": TEXT_SCHEMA, "guessed": _FROM_THE_PROMPT}

    def _fewest_players(self) -> int:
        """A game does not declare how many players it takes, but refuses other numbers."""
        for count in () if self._players else range(1, _MOST_PLAYERS + 1):
            with contextlib.suppress(AssertionError, ValueError):
                self._make().reset(num_players=count)
                self._players.append(count)
                break
        return self._players[0] if self._players else 1

    async def open(self) -> None:
        self.env = await self.call(self._make)

    async def reset(self, row: dict[str, Any]) -> Turn:
        await self.call(self.env.reset, **{"num_players": self._fewest_players(), **row})
        self._examples: list[str] = []
        self._read: dict[int, str] = {}
        return Turn(await self._observe())

    async def _observe(self) -> dict[str, Any]:
        player, seen = await self.call(self.env.get_observation)
        text = seen if isinstance(seen, str) else "\n".join(str(message[1]) for message in seen)
        news, self._read[player] = text.removeprefix(self._read.get(player, "")), text
        # A game that lists its legal moves does so on one line, and the latest such line holds.
        listed = [line for line in news.splitlines() if re.search(r"(available|legal|valid) (move|action)", line, re.I)]
        self._examples = self._EXAMPLE.findall("".join(listed[-1:])) or self._examples or self._EXAMPLE.findall(text)
        return {"player": player, "observation": text}

    def suggest(self, rng: random.Random) -> dict[str, Any] | None:
        return {"text": rng.choice(self._examples or [f"[{rng.randint(1, 9)}]"])}

    async def step(self, action: dict[str, Any]) -> Turn:
        done, info = await self.call(self.env.step, text_of(action))
        if not done:
            return Turn(await self._observe(), None, False, info)
        rewards, game_info = await self.call(self.env.close)
        return Turn({"rewards": rewards}, (rewards or {}).get(0), True, game_info)


class SkyRL(Adapter):
    """A row is a row of the trainer's data set, and `--env-kwargs` is the env's `env_config`."""

    def __init__(self, name: str, kwargs: dict[str, Any]) -> None:
        super().__init__(name, kwargs)
        module, _, self.name = name.rpartition(":")
        for each in filter(None, ("skyrl_gym.envs", module)):
            import_module(each)
        check_name(self.name, import_module("skyrl_gym.envs.registration").registry, "SkyRL-Gym")
        self._make = import_module("skyrl_gym").make
        self._config = import_module("omegaconf").DictConfig(kwargs)

    async def describe(self) -> dict[str, Any]:
        needs = "a SkyRL env is made from a row of its data set"
        return {"action_schema": TEXT_SCHEMA, "needs_rows": needs, "reads_text": True}

    async def reset(self, row: dict[str, Any]) -> Turn:
        await self.close()
        extras = {"max_turns": 5, **{name: value for name, value in row.items() if name not in ("prompt", "env_class")}}
        if row.get("env_class", self.name) != self.name:
            raise BadEnv(f"a row of --reset-data is for the env {row['env_class']!r}")
        self.env = await self.call(self._make, self.name, env_config=self._config, extras=extras)
        messages, info = await self.call(self.env.init, row.get("prompt", []))
        return Turn(messages, info=info)

    async def step(self, action: dict[str, Any]) -> Turn:
        result = await self.call(self.env.step, text_of(action))
        return Turn(result["observations"], result["reward"], result["done"], result.get("metadata"))

    async def close(self) -> None:
        env, self.env = self.env, None
        if env is not None:
            await self.call(env.close)
