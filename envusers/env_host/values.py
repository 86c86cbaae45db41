"""Turns an env's values into JSON, and its type hints into JSON schemas."""

import contextlib
import dataclasses
import enum
import inspect
import types
import typing
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

_LARGEST_ARRAY = 1024
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null", dict: "object"}


def plain(value: Any, outer: tuple[int, ...] = (), *, whole: bool = False) -> Any:
    """A large array becomes its shape and checksum unless `whole` is given, since sending it would be all the work."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if hasattr(value, "tolist"):
        if whole or not hasattr(value, "tobytes") or getattr(value, "size", 0) <= _LARGEST_ARRAY:
            is_numeric = getattr(getattr(value, "dtype", None), "kind", "O") in "biuf"
            return value.tolist() if is_numeric else plain(value.tolist(), outer)
        return {"shape": list(value.shape), "crc32": zlib.crc32(value.tobytes())}
    if id(value) in outer:
        return "<itself>"
    outer = (*outer, id(value))
    if isinstance(value, enum.Enum):
        return plain(value.value, outer)
    if isinstance(value, Mapping):
        return {str(key): plain(item, outer, whole=whole) for key, item in value.items()}
    if isinstance(value, bytes | bytearray):
        return {"bytes": len(value), "crc32": zlib.crc32(value)}
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Sequence | set | frozenset):
        items = [plain(item, outer, whole=whole) for item in value]
        return items if isinstance(value, Sequence) else sorted(items, key=repr)
    if hasattr(value, "model_fields_set") or isinstance(value, types.SimpleNamespace):
        return plain(vars(value), outer)
    if dataclasses.is_dataclass(value):
        return plain({field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}, outer)
    # The repr of any other object may hold its address, which would differ between two plays of one episode.
    return float(value) if hasattr(value, "__float__") else f"<{type(value).__name__}>"


def hints_of(function: Any) -> dict[str, Any]:
    """A hint that cannot be resolved, such as one imported only for type checkers, counts as none."""
    with contextlib.suppress(Exception):
        return typing.get_type_hints(function)
    named = {kind.__name__: kind for kind in _TYPES}
    hints = getattr(function, "__annotations__", {})
    return {name: named.get(hint, Any) if isinstance(hint, str) else hint for name, hint in hints.items()}


def schema_of(hint: Any, outer: tuple[Any, ...] = ()) -> dict[str, Any]:
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint in outer:
        return {}
    if origin is typing.Literal:
        return {"enum": plain(arguments)}
    if origin in (typing.Union, types.UnionType):
        return {"anyOf": [schema_of(each, outer) for each in arguments]}
    if origin in (list, set, Sequence) or (origin is tuple and arguments[-1:] in ((), (...,))):
        return {"type": "array", "items": schema_of(arguments[0], outer) if arguments else {}}
    if origin is tuple:
        items = [schema_of(each, outer) for each in arguments]
        return {"type": "array", "prefixItems": items, "minItems": len(items), "maxItems": len(items)}
    if isinstance(hint, enum.EnumMeta):
        return {"enum": plain(list(hint))}
    if hasattr(hint, "model_json_schema"):
        return dict(hint.model_json_schema())
    if typing.is_typeddict(hint):
        fields = {name: schema_of(each, (*outer, hint)) for name, each in hints_of(hint).items()}
        return {"type": "object", "properties": fields, "required": sorted(hint.__required_keys__)}
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return schema_of_call(hint, (*outer, hint))
    return {"type": _TYPES[origin]} if origin in _TYPES else {}


def schema_of_call(function: Callable[..., Any], outer: tuple[Any, ...] = ()) -> dict[str, Any]:
    """The schema of a function's keyword arguments."""
    hints, parameters = hints_of(function), inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    return {
        "type": "object",
        "properties": {each.name: schema_of(hints.get(each.name, Any), outer) for each in named},
        "required": [each.name for each in named if each.default is each.empty],
        "additionalProperties": any(each.kind is each.VAR_KEYWORD for each in parameters),
    }


def typed(value: Any, hint: Any) -> Any:
    """Make the model, dataclass or member that a hint asks for from its JSON. Other values stay as they are."""
    if isinstance(hint, enum.EnumMeta):
        return hint(value)
    is_model = isinstance(hint, type) and (dataclasses.is_dataclass(hint) or hasattr(hint, "model_json_schema"))
    return hint(**value) if is_model and isinstance(value, dict) else value
