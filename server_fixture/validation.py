"""Checks incoming JSON: the fields of requests, and tool arguments against their schemas."""

import json
from collections.abc import Iterator, Set
from typing import Any

import orjson

Json = dict[str, Any]

_TYPES: dict[str, tuple[type, ...]] = {
    "object": (dict,),
    "array": (list,),
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
}


class Invalid(Exception):
    """The request has the wrong shape. ``errors`` describes the problem in pydantic's format."""

    def __init__(self, kind: str, location: str | list[str], message: str, value: object) -> None:
        path = [location] if isinstance(location, str) else location
        super().__init__(f"{'.'.join(path)}: {message}")
        self.errors = [{"type": kind, "loc": path, "msg": message, "input": value}]


def parse(text: str | bytes) -> Any:
    """Parse JSON, allowing a bare NaN as Python servers do. Raises ValueError."""
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        try:
            return json.loads(text)
        except RecursionError:
            raise ValueError("nested too deeply") from None


def forbid_extras(value: Json, allowed: Set[str]) -> None:
    for name in value:
        if name not in allowed:
            raise Invalid("extra_forbidden", name, "Extra inputs are not permitted", value[name])


def field(value: Json, name: str, kind: str, default: object = ...) -> Any:
    """Return a field of the JSON type ``kind``. Without a default it is required. Raises Invalid."""
    found = value.get(name, default)
    if found is ...:
        raise Invalid("missing", name, "Field required", value)
    if found is not default and type(found) not in _TYPES[kind]:
        raise Invalid(f"{kind}_type", name, f"Input should be a valid {kind}", found)
    return found


def object_schema(required: Json, optional: Json | None = None, *, strict: bool = False) -> Json:
    """Return the schema of an object with these properties. A strict object may have no others."""
    schema: Json = {"type": "object", "properties": required | (optional or {})}
    if required:
        schema["required"] = list(required)
    if strict:
        schema["additionalProperties"] = False
    return schema


def nullable(kind: str) -> Json:
    return {"anyOf": [{"type": kind}, {"type": "null"}]}


def check_body(body: Json, schema: Json) -> Json:
    """Return a request's body if it fits the schema. Raises Invalid, which names the field as FastAPI would."""
    for name in schema.get("required", ()):
        if name not in body:
            raise Invalid("missing", ["body", name], "Field required", body)
    for name, value in body.items():
        if name in schema["properties"]:
            if problem := next(_violations(value, schema["properties"][name], schema.get("$defs", {})), None):
                raise Invalid("value_error", ["body", name], problem, value)
        elif schema.get("additionalProperties") is False:
            raise Invalid("extra_forbidden", ["body", name], "Extra inputs are not permitted", value)
    return body


def first_violation(value: object, schema: Json) -> str | None:
    """Describe the first way in which the value breaks the schema, or return None if it fits.

    Only the keywords that appear in this server's own schemas are checked.
    """
    return next(_violations(value, schema, schema.get("$defs", {})), None)


def _violations(value: Any, schema: Json, definitions: Json) -> Iterator[str]:
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    if "anyOf" in schema and all(any(_violations(value, option, definitions)) for option in schema["anyOf"]):
        yield f"{value!r} is not valid under any of the given schemas"
    if "type" in schema and type(value) not in _TYPES[schema["type"]]:
        yield f"{value!r} is not of type {schema['type']!r}"
        return
    if "enum" in schema and value not in schema["enum"]:
        yield f"{value!r} is not one of {schema['enum']!r}"
    if "minimum" in schema and not value >= schema["minimum"]:
        yield f"{value!r} is less than the minimum of {schema['minimum']!r}"
    if "maximum" in schema and value > schema["maximum"]:
        yield f"{value!r} is greater than the maximum of {schema['maximum']!r}"
    if isinstance(value, str | list):
        if len(value) < schema.get("minLength", schema.get("minItems", 0)):
            yield f"{value!r} is too short"
        if len(value) > schema.get("maxLength", schema.get("maxItems", len(value))):
            yield f"{value!r} is too long"
    if "items" in schema:
        for item in value:
            yield from _violations(item, schema["items"], definitions)
    if "properties" in schema:
        yield from (f"{name!r} is a required property" for name in schema.get("required", ()) if name not in value)
        for name, item in value.items():
            if name in schema["properties"]:
                yield from _violations(item, schema["properties"][name], definitions)
            elif schema.get("additionalProperties") is False:
                yield f"Additional properties are not allowed ({name!r} was unexpected)"
