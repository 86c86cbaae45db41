"""Finds the routes of an env in an OpenAPI document: those that create, reset, step and close a session."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, takewhile
from typing import Any

from envusers.inputs.values import as_list, as_object, find

_STEP = ("step", "steps", "act", "action", "actions", "move", "moves", "turn", "turns", "interact", "play", "execute")
_CREATE = ("create", "new", "start", "make", "open", "init", "initialize", "allocate", "sessions", "envs", "episodes")
_RESET = ("reset", "restart", "begin")
_CLOSE = ("close", "release", "destroy", "delete", "end", "stop", "terminate")
"""The words that name each kind of route, the likeliest first."""
_PLAIN_PATH = re.compile(r"(?:/(?:[\w.:-]*|\{[\w-]+\}))+", re.ASCII)
_ID_ENDING = ("id", "idx", "uuid", "sid", "handle")
_ID_SUBJECT = ("session", "env", "environment", "instance", "episode", "game", "rollout", "trajectory", "sandbox")
_ONLY_FOR_PEOPLE = ("title", "description", "discriminator")
_MOST_SCHEMA_PARTS = 200


@dataclass(frozen=True)
class Field:
    name: str
    place: str
    """This is `path`, `query`, `header` or `body`."""
    schema: dict[str, Any]
    required: bool


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    """It holds only characters that are safe in a comment and in a string literal."""
    fields: list[Field]
    body: dict[str, Any] | None
    reply: dict[str, Any]
    """The schema of a successful reply. It is empty if the document does not give one."""

    def __str__(self) -> str:
        return f"{self.method} {self.path}"

    @property
    def id_field(self) -> Field | None:
        """The field that most likely names a session."""
        ranked = [(rank, at) for at, field in enumerate(self.fields) if (rank := id_rank(field)) is not None]
        return self.fields[min(ranked)[1]] if ranked else None

    def field_like(self, other: Field | None) -> Field | None:
        """This route's field for the session that `other` names in another route."""
        if other is None:
            return None
        same = (field for field in self.fields if _words(field.name)[-2:] == _words(other.name)[-2:])
        in_path = (field for field in self.fields if id_rank(field) == 0)
        return next(chain(same, in_path), None)


@dataclass(frozen=True)
class EnvRoutes:
    create: Route | None
    reset: Route | None
    step: Route
    close: Route | None
    other_steps: list[Route]
    """The routes that are as likely to be the step, as when one server hosts several envs."""


def find_env_routes(document: dict[str, Any]) -> EnvRoutes | None:
    """Return None if no route looks like a step."""
    routes = list(_operations(document))
    steps = [route for route in routes if route[0] != "DELETE" and _name_rank(route[1], _STEP) is not None]
    if not steps:
        return None
    steps.sort(key=lambda route: (_name_rank(route[1], _STEP), "{" not in route[1]))
    step = _read(document, *steps[0])
    ties = [route for route in steps[1:4] if _name_rank(route[1], _STEP) == _name_rank(step.path, _STEP)]
    collection, _, rest = step.path.rpartition("/{")
    resource = f"{collection}/{{{rest.partition('/')[0]}"

    def best(words: tuple[str, ...], usual: tuple[str, str] | None, fits: Callable[[Route], bool]) -> Route | None:
        """Of the routes that are the usual one or have one of the words, return the nearest to the step."""
        ranked = [
            (-_shared_parts(path, step.path), rank, number)
            for number, (method, path, _) in enumerate(routes)
            if (rank := -1 if (method, path.rstrip("/")) == usual else _name_rank(path, words)) is not None
            and (method != "DELETE" or words is _CLOSE)
        ]
        return next(filter(fits, (_read(document, *routes[number]) for *_, number in sorted(ranked)[:20])), None)

    session = step.id_field
    create = best(_CREATE, ("POST", collection), lambda route: not _in_path(route.field_like(session)))
    reset = best(_RESET, None, lambda route: session is None or create is None or bool(route.field_like(session)))
    if create is None and reset is None:
        create = best(_CREATE, ("PUT", resource), lambda _: True)
    # A route that names no session could close those of others, or stop the server.
    close = best(
        _CLOSE,
        ("DELETE", resource),
        lambda route: bool(route.field_like(session)) or (has_free_body(route) and has_free_body(step)),
    )
    if close is None:
        deletions = (_read(document, *route) for route in routes[:200] if route[0] == "DELETE")
        close = next((route for route in deletions if session and _only_takes(route, session)), None)
    return EnvRoutes(create, reset, step, close, [_read(document, *route) for route in ties])


def _only_takes(route: Route, session: Field) -> bool:
    """Whether a route such as `DELETE /session/{session_id}` is about the session itself."""
    last_word = _words(re.sub(r"\{.*?\}", "", route.path))[-1:]
    is_named = bool(last_word) and last_word[0].removesuffix("s") in _ID_SUBJECT
    return is_named and route.field_like(session) is not None


def has_free_body(route: Route) -> bool:
    """Whether the route takes an object whose fields the document does not list."""
    return route.body is not None and route.body.get("type", "object") == "object" and "properties" not in route.body


def id_rank(field: Field) -> int | None:
    """Say how likely a field is to name a session, with 0 as the likeliest, or return None if it does not."""
    words = _words(field.name)
    has_subject, has_ending = any(word in _ID_SUBJECT for word in words), bool(words) and words[-1] in _ID_ENDING
    is_named = has_subject and (has_ending or words[-1] in ("session", "token", "key", "index"))
    is_bare = has_ending and len(words) == 1
    if field.place == "path":
        return 0 if is_named or is_bare else 3 if has_ending else None if "enum" in field.schema else 5
    return (1 if field.required else 4) if is_named else 2 if is_bare else None


def _in_path(field: Field | None) -> bool:
    return field is not None and field.place == "path"


def _shared_parts(path: str, other: str) -> int:
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(path.split("/"), other.split("/"), strict=False))))


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())


def _name_rank(path: str, words: tuple[str, ...]) -> int | None:
    """Rank the last fixed part of a path. A part that is one of the words comes before one that only holds it."""
    name = _words(next((part for part in reversed(path.split("/")) if part and "{" not in part), ""))
    ranks = [words.index(word) + len(words) * (len(name) > 1) for word in name if word in words]
    # `end_session` closes a session, and neither `end_turn` nor `close_all` does.
    is_plain = words is _STEP or all(word in (*words, *_ID_SUBJECT) for word in name)
    return min(ranks) if ranks and is_plain else None


def _operations(document: dict[str, Any]) -> Iterator[tuple[str, str, dict[str, Any]]]:
    for path, methods in as_object(document.get("paths")).items():
        if len(path) <= 200 and _PLAIN_PATH.fullmatch(path):
            for method in ("post", "put", "patch", "delete"):
                if isinstance(operation := as_object(methods).get(method), dict):
                    parameters = as_list(methods.get("parameters")) + as_list(operation.get("parameters"))
                    yield method.upper(), path, operation | {"parameters": parameters}


def _read(document: dict[str, Any], method: str, path: str, operation: dict[str, Any]) -> Route:
    def resolved(value: Any) -> dict[str, Any]:
        return as_object(_inlined(value, document, iter(range(_MOST_SCHEMA_PARTS))))

    declared = {(each.get("in"), each["name"]): each for each in map(resolved, operation["parameters"]) if _named(each)}
    # In a path, the later parameter is the more likely to name the session.
    places = [("path", name) for name in reversed(re.findall(r"\{(.*?)\}", path))]
    places += [(place, name) for place, name in declared if place in ("query", "header")]
    fields = [
        Field(name, place, as_object(each.get("schema")), place == "path" or each.get("required") is True)
        for place, name in places
        for each in [declared.get((place, name), {})]
    ]
    content = as_object(resolved(operation.get("requestBody")).get("content")).get("application/json")
    body = None if content is None else _without_null(as_object(as_object(content).get("schema")))
    required = as_list(find(body, "required"))
    for name, schema in as_object(find(body, "properties")).items():
        fields.append(Field(name, "body", as_object(schema), name in required))
    replies = as_object(operation.get("responses"))
    reply = find(resolved(replies.get("200") or replies.get("201")), "content.application/json.schema")
    return Route(method, path, fields, body, _without_null(as_object(reply)))


def _named(parameter: dict[str, Any]) -> bool:
    return isinstance(parameter.get("name"), str) and isinstance(parameter.get("in"), str)


def _without_null(schema: dict[str, Any]) -> dict[str, Any]:
    """Unwrap a schema that is only optional, or only wrapped in `allOf`."""
    branches = [each for each in as_list(schema.get("anyOf", schema.get("allOf"))) if each != {"type": "null"}]
    return as_object(branches[0]) if len(branches) == 1 else schema


def _inlined(value: Any, document: dict[str, Any], budget: Iterator[int], is_names: bool = False) -> Any:
    """Replace references by what they stand for, and drop descriptions. What exceeds the budget becomes empty."""
    if not isinstance(value, dict | list):
        return value
    if next(budget, None) is None:
        return type(value)()
    if isinstance(value, list):
        return [_inlined(item, document, budget) for item in value]
    if isinstance(reference := value.get("$ref"), str):
        target: Any = document
        for key in reference.split("/")[1:]:
            target = as_object(target).get(key)
        return _inlined(as_object(target), document, budget)
    return {
        key: _inlined(inner, document, budget, key == "properties" and not is_names)
        for key, inner in value.items()
        if is_names or key not in _ONLY_FOR_PEOPLE
    }
