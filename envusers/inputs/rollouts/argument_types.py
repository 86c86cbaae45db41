"""Gives types to the arguments of calls in the XML forms, in which every value is text."""

from dataclasses import replace
from typing import Any

from envusers.inputs.rollouts.episodes import LoggedCall
from envusers.inputs.values import as_list, as_object, can_be_sent, decoded, find

_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
# Chat templates print single values as Python does, so models write them that way too.
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_MAX_SCHEMA_DEPTH = 4


def type_arguments(call: LoggedCall, input_schema: Any) -> LoggedCall:
    """`call` with the types that its tool's JSON Schema asks for. A call that has types is returned as it is.

    A value stays text if the schema gives it no type, or if it does not spell a value of that type. The server then
    sees the same mistake that the policy made.
    """
    if not call.untyped:
        return call
    properties = as_object(as_object(input_schema).get("properties"))
    arguments = {
        key: _typed(text, _allowed_types(properties.get(key), input_schema)) if isinstance(text, str) else text
        for key, text in (call.arguments or {}).items()
    }
    return replace(call, arguments=arguments, untyped=False)


def _typed(text: str, allowed: set[str]) -> Any:
    value = _WORDS.get(text.strip().lower(), decoded(text))
    if "string" in allowed:
        return None if text == "null" and "null" in allowed else text
    if isinstance(value, str) or not allowed or not can_be_sent(value):
        return text
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 and "integer" in allowed:
        return int(value)
    name = _TYPE_NAMES[type(value)]
    return value if name in (*allowed, "null") or (name == "integer" and "number" in allowed) else text


def _allowed_types(schema: Any, root: Any, depth: int = 0) -> set[str]:
    if not isinstance(schema, dict) or depth > _MAX_SCHEMA_DEPTH:
        return set()
    declared = schema.get("type")
    allowed = {name for name in as_list(declared) or [declared] if isinstance(name, str)}
    values = [schema["const"]] if "const" in schema else as_list(schema.get("enum"))
    allowed.update(_TYPE_NAMES.get(type(value), "string") for value in values)
    branches = [branch for keyword in ("anyOf", "oneOf", "allOf") for branch in as_list(schema.get(keyword))]
    if isinstance(reference := schema.get("$ref"), str):
        branches.append(find(root, reference.removeprefix("#/").replace("/", ".")))
    return allowed.union(*(_allowed_types(branch, root, depth + 1) for branch in branches))
