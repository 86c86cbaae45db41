"""Envs named by their file or module: classes with `step`, classes with tools as in TRL, and reward functions."""

import functools
import importlib
import importlib.util
import inspect
import os
import random
import re
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from ..values import hints_of, schema_of, schema_of_call, typed
from . import spaces
from .base import TEXT_SCHEMA, Adapter, BadEnv, Turn, check_name

_NOT_TOOLS = ("reset", "get_reward", "close", "aclose")
_cached: Callable[[Callable[[Any], Any]], Callable[[Any], Any]] = functools.cache


def adapter_for_name(spec: str, kwargs: dict[str, Any]) -> Adapter:
    where, _, name = spec.rpartition(":")
    found: Any = _import_file(where) if where.endswith(".py") else importlib.import_module(where)
    for part in name.split("."):
        if not hasattr(found, part):
            check_name(part, dir(found), where)
        found = getattr(found, part)
    if not callable(found):
        raise BadEnv(f"{name} is a {type(found).__name__}: name a class, a factory or a reward function")
    if isinstance(found, type) and issubclass(found, Adapter):
        return found(name, kwargs)
    if not isinstance(found, type) and _takes_a_row(found, kwargs):
        return RewardFunction(name, kwargs, found)
    return PlainEnv(name, kwargs, found)


def _import_file(path: str) -> ModuleType:
    if not os.path.isfile(path):
        raise BadEnv(f"there is no file {os.path.abspath(path)}")
    folder, name = os.path.split(os.path.abspath(path).removesuffix(".py"))
    while os.path.exists(os.path.join(folder, "__init__.py")):
        folder, package = os.path.split(folder)
        name = f"{package}.{name}"
    sys.path.insert(0, folder)
    # The file may be named like a module that is already loaded, such as `code` or `random`.
    spec = importlib.util.spec_from_file_location(name + "_" * (name in sys.modules), os.path.abspath(path))
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _takes_a_row(function: Callable[..., Any], kwargs: dict[str, Any]) -> bool:
    """Tell a reward function from a factory. One whose arguments are all optional is known by what it returns."""
    left = [each for name, each in inspect.signature(function).parameters.items() if name not in kwargs]
    if any(each.default is each.empty and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL) for each in left):
        return True
    if not left or inspect.iscoroutinefunction(function):
        return any(each.kind is each.VAR_KEYWORD for each in left)
    try:
        return not hasattr(function(**kwargs), "reset")
    except (KeyError, TypeError, AttributeError):
        return True


def _methods_of(env_class: type) -> dict[str, Any]:
    members = inspect.getmembers(env_class, inspect.isfunction)
    return {name: function for name, function in members if not name.startswith("_")}


def _parameters_of(function: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


class PlainEnv(Adapter):
    """A class or factory whose envs have `reset`, and `step` or tools."""

    def __init__(self, name: str, kwargs: dict[str, Any], make: Callable[..., Any]) -> None:
        super().__init__(name, kwargs)
        self._make = make
        self._space: Any = None
        self._last = Turn()
        self.is_async = inspect.iscoroutinefunction(make) or (isinstance(make, type) and _is_async(make))

    async def describe(self) -> dict[str, Any]:
        try:
            inspect.signature(self._make).bind(**self.kwargs)
        except TypeError as error:
            raise BadEnv(f"{self.name} cannot be made: {error}; give its arguments with --env-kwargs") from None
        await self.open()
        env, self.env = self.env, None
        try:
            return self._facts_of(env)
        finally:
            await self._close(env, never_reset=True)

    def _facts_of(self, env: Any) -> dict[str, Any]:
        self.runner = "asyncio" if self.is_async else self.runner
        if not hasattr(env, "reset") or not (hasattr(env, "step") or _tools_of(type(env))):
            raise BadEnv(f"{self.name} gave a {type(env).__name__}, which needs `reset`, and `step` or tools")
        takes = schema_of_call(env.reset)
        missing = ", ".join(name for name in takes["required"] if name != "seed")
        return {
            "takes_seed": "seed" in takes["properties"],
            "scores": hasattr(env, "get_reward"),
            "needs_rows": missing and f"its `reset` needs {missing}",
            **(_facts_of_step(env) if hasattr(env, "step") else {}),
        }

    async def open(self) -> None:
        async def make_on_the_loop() -> Any:
            made = self._make(**self.kwargs)
            return await made if inspect.iscoroutine(made) else made

        self.env = await (self.call(make_on_the_loop) if self.is_async else self.call(self._make, **self.kwargs))
        self.is_async = self.is_async or _is_async(type(self.env))

    async def reset(self, row: dict[str, Any]) -> Turn:
        result = await self.call(self.env.reset, **row)
        self.tools = None if hasattr(self.env, "step") else _tools_of(type(self.env))
        self._space, self._space_is_seeded = getattr(self.env, "action_space", None), False
        if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping):
            self._last = Turn(result[0], info=result[1])
        else:
            self._last = Turn(getattr(result, "observation", result))
        return self._last

    def suggest(self, rng: random.Random) -> dict[str, Any] | None:
        if not hasattr(self._space, "sample"):
            return None
        if not self._space_is_seeded and hasattr(self._space, "seed"):
            self._space = spaces.seeded_copy(self._space, rng)
            self._space_is_seeded = True
        return {"action": spaces.sample(self._space, self._last.info, self._last.observation)}

    async def step(self, action: dict[str, Any]) -> Turn:
        if not hasattr(self.env, "step"):
            return await super().step(action)
        hint, only = _action_hint(type(self.env)), next(iter(action)) if len(action) == 1 else None
        if hasattr(self._space, "sample"):
            is_wrapped = only is not None and (only == "action" or not isinstance(self._space, Mapping))
            value = spaces.member(self._space, action[only] if only and is_wrapped else action)
        elif only is not None and ((only == "text" and hint is Any) or not _is_object(hint)):
            value = typed(action[only], hint)
        else:
            value = typed(action, hint)
        self._last = _turn_of(await self.call(self.env.step, value))
        return self._last

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> Turn:
        if self.tools is None:
            return await super().call_tool(name, arguments)
        if not any(tool["name"] == name for tool in self.tools):
            raise ValueError(f"there is no tool {name!r}")
        return Turn({"result": await self.call(getattr(self.env, name), **arguments)})

    async def score(self, arguments: dict[str, Any]) -> Turn:
        return Turn({}, await self.call(self.env.get_reward) if hasattr(self.env, "get_reward") else None, True)

    async def close(self) -> None:
        await self._close(self.env)

    async def _close(self, env: Any, *, never_reset: bool = False) -> None:
        if (close := getattr(env, "aclose", None) or getattr(env, "close", None)) is not None:
            try:
                await self.call(close)
            except Exception:
                # No trainer closes an env that it has not reset, so the env need not allow that.
                if not never_reset:
                    raise


@_cached
def _is_async(env_class: type) -> bool:
    return any(map(inspect.iscoroutinefunction, _methods_of(env_class).values()))


@_cached
def _tools_of(env_class: type) -> list[dict[str, Any]]:
    tools = []
    for name, function in _methods_of(env_class).items():
        if name not in _NOT_TOOLS:
            schema = schema_of_call(function)
            if not isinstance(inspect.getattr_static(env_class, name), staticmethod):
                del schema["properties"][schema["required"].pop(0)]
            tools.append({"name": name, "input_schema": schema})
    return tools


@_cached
def _action_hint(env_class: Any) -> Any:
    names = list(_parameters_of(env_class.step))[1:2] if hasattr(env_class, "step") else []
    hint = hints_of(env_class.step).get(names[0], Any) if names else Any
    return hint if schema_of(hint) else Any


@functools.cache
def _is_object(hint: Any) -> bool:
    """Whether `step` takes the action's JSON object itself. With no hint it does."""
    return hint is Any or schema_of(hint).get("type") == "object"


def _facts_of_step(env: Any) -> dict[str, Any]:
    hint = _action_hint(type(env))
    if hasattr(getattr(env, "action_space", None), "sample"):
        return {}
    if hint is Any:
        try:
            source = inspect.getsource(env.step)
        except (OSError, TypeError):
            source = ""
        reads_fields = re.search(rf"(?<!\w){next(iter(_parameters_of(env.step)), '')}(\[[\"']|\.get\()", source)
        return {"action_schema": {"type": "object"} if reads_fields else TEXT_SCHEMA, "has_no_hint": True}
    if hint is str or _is_object(hint):
        return {"action_schema": TEXT_SCHEMA if hint is str else schema_of(hint)}
    return {"action_schema": {"type": "object", "properties": {"action": schema_of(hint)}, "required": ["action"]}}


def _turn_of(result: Any) -> Turn:
    if isinstance(result, tuple | list) and len(result) in (4, 5) and not hasattr(result, "done"):
        return Turn(result[0], result[1], any(result[2:-1]), result[-1])
    field = result.get if isinstance(result, Mapping) else functools.partial(getattr, result)
    if field("reward", ...) is ... and field("done", ...) is ...:
        raise BadEnv(
            f"`step` returned a {type(result).__name__}: return Gymnasium's five values, four with `done`, or a "
            "mapping or object with `reward` and `done`"
        )
    return Turn(field("observation", result), field("reward", None), field("done", False), field("info", None))


class RewardFunction(Adapter):
    """Each episode calls the function once, with those columns of its row that the function takes."""

    def __init__(self, name: str, kwargs: dict[str, Any], function: Callable[..., Any]) -> None:
        super().__init__(name, kwargs)
        self.env, self._takes = function, schema_of_call(function)
        self.is_async = inspect.iscoroutinefunction(function)
        self.runner = "asyncio" if self.is_async else "threads"

    async def describe(self) -> dict[str, Any]:
        missing = ", ".join(name for name in self._takes["required"] if name not in self.kwargs)
        needs = missing and f"it is a reward function that needs {missing} (a factory gets them from --env-kwargs)"
        return {"scores": True, "only_scores": True, "needs_rows": needs}

    async def reset(self, row: dict[str, Any]) -> Turn:
        takes_all, named = self._takes["additionalProperties"], self._takes["properties"]
        self._row = {name: value for name, value in row.items() if takes_all or name in named}
        return Turn({})

    async def score(self, arguments: dict[str, Any]) -> Turn:
        result = await self.call(self.env, **{**self.kwargs, **self._row})
        if isinstance(result, Mapping):
            return Turn(result, result.get("reward", result.get("score", result)), True)
        # TRL's reward functions take and return lists, which here hold one episode.
        return Turn({}, result[0] if isinstance(result, list) and len(result) == 1 else result, True)
