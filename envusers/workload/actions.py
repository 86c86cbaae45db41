"""Chooses calls that make the server do real work. Values are generated once and then reused."""

import random
import re
from bisect import bisect
from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import accumulate
from typing import Any

from envusers.core.errors import EnvFailure, did_you_mean
from envusers.core.failures import known_failure
from envusers.core.options import split_list
from envusers.core.settings import Settings, parse_tool_weights
from envusers.workload.schema_values import Unsatisfiable, generate
from envusers.workload.tools import Tool as Tool
from envusers.workload.tools import describe_left_out, may_do_harm
from envusers.workload.validity import LEGAL_MOVE_KEYS

GUESSED_ACTIONS = (
    "Actions were generated from a schema, so they may make no sense to the env and cost it less work than real ones. "
    "Give real ones with --action."
)
_VARIANTS = 32
_MOST_PICKERS = 128
_EPISODE_TOOLS = ("done", "verify")
_READS = re.compile(r"(get|list|search|find|read|view|show|query|fetch|count|describe|lookup)(?![a-z])")
_JSON_TYPES: dict[type, tuple[str, ...]] = {
    int: ("integer", "number"),
    float: ("number",),
    str: ("string",),
    list: ("array",),
}


def unmatched_patterns(settings: Settings, listed_names: Collection[str]) -> Iterator[str]:
    """Describe each name or pattern in --tool-weights and --exclude-tools that matches none of the listed tools."""
    given = {
        "--tool-weights": parse_tool_weights(settings.tool_weights),
        "--exclude-tools": split_list(settings.exclude_tools),
    }
    for option, patterns in given.items():
        for pattern in patterns:
            if pattern not in listed_names and not any(fnmatchcase(name, pattern) for name in listed_names):
                near = did_you_mean(pattern, listed_names)
                yield f"{pattern!r} in {option} matches no tool that the server listed{near or '.'}"


def _takes_text(schema: object) -> bool:
    if not isinstance(schema, dict) or "const" in schema:
        return False
    branches, kind = schema.get("anyOf"), schema.get("type")
    if isinstance(branches, list):
        return any(map(_takes_text, branches))
    return kind == "string" or (isinstance(kind, list) and "string" in kind)


class _Values:
    """A fixed set of values for one schema, each made at its first use. They depend on the seed alone."""

    def __init__(self, schema: Any, seed: str) -> None:
        self._schema = schema
        self._seed = seed
        self._made: dict[int, dict[str, Any]] = {}

    def pick(self, rng: random.Random) -> dict[str, Any]:
        variant = int(rng.random() * _VARIANTS)
        if variant not in self._made:
            try:
                value = generate(self._schema, random.Random(f"{self._seed} {variant}".encode(errors="replace")))
            except Unsatisfiable:
                # The server then refuses the call, which counts as an agent error.
                value = None
            self._made[variant] = value if isinstance(value, dict) else {}
        return self._made[variant]


class ToolPicker:
    """One list of tools, shared by all sessions that were given the same list."""

    def __init__(self, tools: Sequence[Tool], settings: Settings, seed: int) -> None:
        self.tools = tuple(tools)
        self.schemas = {tool.name: tool.input_schema for tool in tools}
        self.names = frozenset(self.schemas)
        self._empty_args = settings.empty_args
        self._arguments = {tool.name: _Values(tool.input_schema, f"{seed} {tool.name}") for tool in tools}
        self._wanted = parse_tool_weights(settings.tool_weights)
        excluded = split_list(settings.exclude_tools)
        weights = {
            name: self._weight(name)
            for name in self._arguments
            if name not in _EPISODE_TOOLS and not any(fnmatchcase(name, pattern) for pattern in excluded)
        }
        harmful = () if settings.allow_destructive else [tool.name for tool in tools if may_do_harm(tool)]
        # Naming a tool in full is consent. A pattern that happens to match it is not.
        self.withheld = {name for name in harmful if weights.get(name) and name not in self._wanted}
        """The destructive tools that would have been picked with the user's consent."""
        self._names = [name for name, weight in weights.items() if weight and name not in self.withheld]
        self._cumulative = list(accumulate(weights[name] for name in self._names))
        declared_harmful = {tool.name for tool in tools if tool.destructive and tool.name in harmful}
        self.has_done_tool = "done" in self.names and ("done" in self._wanted or "done" not in declared_harmful)
        """Whether a listed tool `done` is to end each episode."""
        self._reads = [] if self._wanted else [name for name in self._names if _READS.match(name)]

    @property
    def has_choice(self) -> bool:
        return bool(self._names)

    def _weight(self, name: str) -> float:
        if not self._wanted or name in self._wanted:
            return self._wanted.get(name, 1.0)
        return next((weight for pattern, weight in self._wanted.items() if fnmatchcase(name, pattern)), 0.0)

    def pick(self, rng: random.Random, prefer_reads: bool) -> tuple[str, dict[str, Any]]:
        if not self._names:
            if self.withheld:
                raise EnvFailure("user_error", "only harmful tools are left to call", describe_left_out(self.withheld))
            hint = "".join(did_you_mean(name, self.names) for name in list(self._wanted)[:1])
            some = ", ".join(sorted(self.names)[:12])
            raise EnvFailure("user_error", "--tool-weights and --exclude-tools leave no tool to call", some + hint)
        if prefer_reads and self._reads:
            name = rng.choice(self._reads)
        else:
            # This draws what `rng.choices` would, in less time.
            name = self._names[bisect(self._cumulative, rng.random() * self._cumulative[-1], 0, len(self._names) - 1)]
        return name, {} if self._empty_args else self._arguments[name].pick(rng)


class Actions:
    """The source of generated calls for one server."""

    def __init__(self, action_schema: Any, settings: Settings, seed: int) -> None:
        self._schema = action_schema if isinstance(action_schema, dict) else None
        self._settings = settings
        self._seed = seed
        self._values = _Values(action_schema, str(seed))
        self._pickers: dict[bytes, ToolPicker] = {}
        self.guessed = False
        """Whether an action was generated from the schema alone, because no legal actions were listed."""

    def picker(self, fingerprint: bytes, tools: Sequence[Tool]) -> ToolPicker:
        if fingerprint not in self._pickers:
            if len(self._pickers) == _MOST_PICKERS:
                del self._pickers[next(iter(self._pickers))]
            self._pickers[fingerprint] = ToolPicker(tools, self._settings, self._seed)
        return self._pickers[fingerprint]

    @property
    def any_tool_to_call(self) -> bool:
        """Whether any of the server's tool lists has left a tool to pick. The lists may differ by task."""
        return any(picker.has_choice for picker in self._pickers.values())

    def action(self, observation: Mapping[str, Any], rng: random.Random) -> dict[str, Any]:
        """Return an action for an env without tools. It is a legal one if the observation lists some."""
        if self._settings.empty_args:
            return {}
        generated = self._values.pick(rng) if self._schema else None
        for key, usual_field in LEGAL_MOVE_KEYS.items():
            if isinstance(legal := observation.get(key), list) and legal:
                move = rng.choice(legal)
                if isinstance(move, dict):
                    return move
                required = self._schema.get("required") if self._schema else None
                # Optional fields such as a game's name would only contradict the game under way.
                rest = {k: v for k, v in (generated or {}).items() if isinstance(required, list) and k in required}
                return {**rest, self._field_for(move) or usual_field: move}
        if generated is None:
            raise EnvFailure(
                "user_error", "no action can be generated", "the server has no tools and no /schema: give --action"
            )
        self.guessed = True
        return generated

    def for_text(self, text: str) -> dict[str, Any]:
        """Return the action that makes a text move."""
        return {self._text_field: text}

    @cached_property
    def _text_field(self) -> str:
        if self._settings.text_field:
            return self._settings.text_field
        schema = self._schema or {}
        properties, required = schema.get("properties"), schema.get("required")
        names = [name for name in properties if name != "metadata"] if isinstance(properties, dict) else []
        if not names or "text" in names:
            return "text"
        strings = [name for name in names if _takes_text(schema["properties"][name])]
        if len(strings) > 1 and isinstance(required, list):
            strings = [name for name in strings if name in required]
        if len(strings) != 1:
            raise known_failure("no_text_field", f"its fields are {', '.join(names)}")
        return str(strings[0])

    def _field_for(self, move: object) -> str | None:
        """Find the action's field for a legal move. One of the move's type is preferred, and then a required one."""
        schema = self._schema or {}
        properties, required = schema.get("properties"), schema.get("required")
        if not isinstance(properties, dict):
            return None

        def fit(name: str) -> tuple[bool, bool]:
            declared = properties[name].get("type") if isinstance(properties[name], dict) else None
            typed = declared is None or declared in _JSON_TYPES.get(type(move), ())
            return typed, isinstance(required, list) and name in required

        return max((name for name in properties if name != "metadata"), key=fit, default=None)
