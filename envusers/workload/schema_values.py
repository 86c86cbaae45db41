"""Plausible values for a JSON Schema, as pydantic, FastMCP and OpenAPI write them.

Schemas come from the server under test, so the work per value is bounded and nothing is fetched. Keywords that only
rule values out (``not``, ``if``, ``contains``, the exclusiveness of ``oneOf``) are not enforced.
"""

import math
import random
import re
from copy import deepcopy
from fractions import Fraction
from typing import Any
from urllib.parse import unquote

from envusers.workload.patterns import UnsupportedPattern, text_matching
from envusers.workload.texts import FORMATS, WORDS, text_by_meaning

MAX_STEPS = 20_000
"""The work allowed for one value. A step is a schema node visited, or a few characters made."""

_MAX_DEPTH = 40
_OPTIONAL_DEPTH = 4  # Deeper than this, only what is required is made, which ends recursive schemas.
_ATTEMPTS = 20
_ID_NAME = re.compile(r"(?:^|_)(?:id|ID)s?$|[a-z]I[dD]s?$")
_TYPES: dict[str, tuple[type, ...]] = {
    "object": (dict,),
    "array": (list,),
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
}
_KEYWORDS_OF_TYPE = {
    "object": ("properties", "required", "additionalProperties", "minProperties"),
    "array": ("items", "prefixItems", "minItems"),
    "integer": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    "number": ("multipleOf",),
}
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_Schema = dict[str, Any]


class Unsatisfiable(Exception):
    """No value could be made: the schema is contradictory, malformed, remote, endless or enormous."""


class _OutOfSteps(Exception):
    """This ends the whole search, whereas Unsatisfiable ends only one branch of it."""


def generate(schema: Any, rng: random.Random, text: str | None = None) -> Any:
    """Return a value that ``schema`` accepts, or raise Unsatisfiable. The same state of ``rng`` gives the same value.

    Required properties are always filled, optional ones sometimes, and an optional ``metadata`` never. ``text`` goes
    into every free-text string that it fits, optional ones included, as a marker to look for in other sessions.
    """
    try:
        return _Generator(schema, rng, text).value(schema, "", ())
    except _OutOfSteps:
        raise Unsatisfiable("the schema asks for too large a value") from None
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError, re.error) as error:
        # Any keyword may hold any JSON value; checking each before use would double the module.
        raise Unsatisfiable(f"the schema is malformed: {error}") from error


class _Generator:
    """Makes one value. ``name`` is the property being filled; ``path`` has each ``$ref`` and level on the way to it."""

    def __init__(self, root: Any, rng: random.Random, text: str | None) -> None:
        self._root = root
        self._rng = rng
        self._text = text
        self._steps = 0
        self._texts_placed = 0
        self._spread = 2  # How far numbers range; a long array of unique items needs more than the usual few.

    def value(self, schema: Any, name: str, path: tuple[str, ...]) -> Any:
        self._spend(1)
        if schema is False or len(path) > _MAX_DEPTH:
            raise Unsatisfiable("the schema allows no value, or nests without end")
        schema = {} if schema is True else schema
        self._spend(len(schema) // 8)
        if "$ref" in schema:
            ref = schema["$ref"]
            if path.count(ref) > 2:
                raise Unsatisfiable(f"{ref} contains itself without end")
            return self.value(self._merge(self._resolve(ref), _without(schema, "$ref")), name, (*path, ref))
        if "allOf" in schema:
            merged = _without(schema, "allOf")
            for part in schema["allOf"]:
                merged = self._merge(merged, part)
            return self.value(merged, name, (*path, "allOf"))
        for keyword in ("oneOf", "anyOf"):
            if keyword in schema:
                return self._any_branch(_without(schema, keyword), schema[keyword], name, path)
        return self._typed(schema, name, path)

    def _spend(self, steps: int) -> None:
        self._steps += max(steps, 0)
        if self._steps > MAX_STEPS:
            raise _OutOfSteps

    def _has_room(self, path: tuple[str, ...]) -> bool:
        return path.count("") < _OPTIONAL_DEPTH and self._steps < MAX_STEPS // 4

    def _resolve(self, ref: str) -> Any:
        if ref != "#" and not ref.startswith("#/"):
            raise Unsatisfiable(f"$ref {ref!r} points outside the schema")
        node = self._root
        for part in unquote(ref).split("/")[1:]:
            node = node[int(part) if isinstance(node, list) else part.replace("~1", "/").replace("~0", "~")]
        return node

    def _merge(self, first: Any, second: Any) -> _Schema:
        """Return a schema for the values that both accept."""
        if first is False or second is False:
            raise Unsatisfiable("the schema allows no value")
        merged: _Schema = {} if first is True else dict(first)
        self._spend(1 + len(merged) // 8)
        for key, new in ({} if second is True else second).items():
            old: Any = merged.get(key)
            self._spend(1 + (len(new) + len(old)) // 8 if {type(old), type(new)} <= {list, dict} else 1)
            if key not in merged:
                merged[key] = new
            elif key in _LOWER_BOUNDS or key in _UPPER_BOUNDS:
                merged[key] = max(old, new) if key in _LOWER_BOUNDS else min(old, new)
            else:
                self._merge_keyword(merged, key, new)
        return merged

    def _merge_keyword(self, merged: _Schema, key: str, new: Any) -> None:
        old = merged[key]
        if key in ("required", "allOf"):
            merged[key] = [*old, *new]
        elif key in ("$ref", "oneOf", "anyOf"):
            merged["allOf"] = [*merged.get("allOf", ()), {key: new}]
        elif key == "properties":
            merged[key] = old | {name: {"allOf": [old[name], sub]} if name in old else sub for name, sub in new.items()}
        elif key == "items" and not isinstance(old, list):
            merged[key] = {"allOf": [old, new]}
        elif key == "type":
            merged[key] = [kind for kind in _TYPES if kind in _with_integer(old) and kind in _with_integer(new)]
        elif key == "enum":
            self._spend(len(old) * len(new) // 100)
            merged[key] = [value for value in old if value in new]
        elif key == "multipleOf":
            merged[key] = _exact(old) * (_exact(new) / _exact(old)).numerator
        elif key == "const" and old != new:
            raise Unsatisfiable("the schema asks for two different constants")
        else:
            merged[key] = new

    def _any_branch(self, common: _Schema, branches: list[Any], name: str, path: tuple[str, ...]) -> Any:
        self._spend(len(branches) // 4)
        has_room = self._has_room(path)

        def rank(branch: Any) -> tuple[bool, bool]:
            ref, kind = (branch.get("$ref"), branch.get("type")) if isinstance(branch, dict) else (None, None)
            if has_room:  # Null causes no work on the server, and only a string is sure to hold the marker.
                return kind == "null", self._text is not None and kind != "string"
            return ref in path, ref is not None or kind in ("object", "array")

        failure = Unsatisfiable("the schema offers no alternative")
        for branch in sorted(self._rng.sample(branches, len(branches)), key=rank):
            try:
                return self.value(self._merge(common, branch), name, (*path, "anyOf"))
            except Unsatisfiable as error:
                failure = error
        raise failure

    def _typed(self, schema: _Schema, name: str, path: tuple[str, ...]) -> Any:
        if "const" in schema or "enum" in schema:
            listed = [schema["const"]] if "const" in schema else schema["enum"]
            self._spend(len(listed) // 20)
            if allowed := [value for value in listed if _fits(value, schema)]:
                return deepcopy(self._rng.choice(allowed))
            raise Unsatisfiable("none of the listed values is allowed")
        implied = (kind for kind, keywords in _KEYWORDS_OF_TYPE.items() if any(key in schema for key in keywords))
        kind = schema.get("type", next(implied, "string"))
        if isinstance(kind, list):
            return self._any_branch(_without(schema, "type"), [{"type": one} for one in kind], name, path)
        if kind == "object":
            return self._object(schema, (*path, ""))
        if kind == "array":
            return self._array(schema, name, (*path, ""))
        if kind == "string" and self._text is not None and _is_free_text(schema) and _fits(self._text, schema):
            self._texts_placed += 1
            return self._text

        examples = schema["examples"][:_ATTEMPTS] if isinstance(schema.get("examples"), list) else []
        offered = [*examples, schema.get("example"), schema.get("default")]
        hints = [hint for hint in offered if isinstance(hint, str | int | float) and hint != "" and _fits(hint, schema)]
        # The author's own example says more about a pattern or format than can be worked out from it.
        if hints and self._rng.random() < (0.5 if _is_free_text(schema) else 1):
            return self._rng.choice(hints)
        if kind == "string":
            return self._string(schema, name)
        if kind in ("integer", "number"):
            return self._number(schema, kind == "integer", name)
        if kind in ("boolean", "null"):
            return self._rng.random() < 0.5 if kind == "boolean" else None
        raise Unsatisfiable(f"unknown type {kind!r}")

    def _object(self, schema: _Schema, path: tuple[str, ...]) -> dict[str, Any]:
        properties, other = schema.get("properties", {}), schema.get("additionalProperties", True)
        fewest, most = schema.get("minProperties", 0), schema.get("maxProperties", math.inf)
        self._spend(len(properties) // 8)
        result = {name: self.value(properties.get(name, other), name, path) for name in schema.get("required", ())}
        for name, sub in properties.items():
            if name in result or name == "metadata" or len(result) >= most:
                continue
            needed = len(result) < fewest or self._is_tag(sub)
            if not needed and not self._has_room(path[:-1]):
                continue
            wanted, texts_before = needed or self._rng.random() < 0.5, self._texts_placed
            if wanted or self._text is not None:
                try:
                    value = self.value(sub, name, path)
                except Unsatisfiable:
                    continue
                if wanted or self._texts_placed > texts_before:
                    result[name] = value
        while len(result) < fewest:
            result[f"{self._rng.choice(WORDS)}_{len(result)}"] = self.value(other, "", path)
        if len(result) > most:
            raise Unsatisfiable("more properties are required than allowed")
        return result

    def _is_tag(self, schema: Any) -> bool:
        """Whether a property has a single value: pydantic needs such a discriminator even though it has a default."""
        if isinstance(schema, dict) and schema.get("$ref", "").startswith("#/"):
            schema = self._resolve(schema["$ref"])
        return isinstance(schema, dict) and ("const" in schema or len(schema.get("enum", ())) == 1)

    def _array(self, schema: _Schema, name: str, path: tuple[str, ...]) -> list[Any]:
        prefix, rest = schema.get("prefixItems", []), schema.get("items", True)
        if isinstance(rest, list):
            prefix, rest = rest, schema.get("additionalItems", True)
        fewest, most = schema.get("minItems", 0), schema.get("maxItems", math.inf)
        if fewest > most:
            raise Unsatisfiable("minItems is above maxItems")
        length = min(most, max(fewest, len(prefix) or (self._rng.randint(1, 3) if self._has_room(path[:-1]) else 0)))
        result: list[Any] = []
        repeats = 0
        while len(result) < length:
            try:
                item = self.value(prefix[len(result)] if len(result) < len(prefix) else rest, name, path)
                if schema.get("uniqueItems") and item in result:
                    repeats += 1
                    self._spend(len(result) // 8)
                    if repeats > _ATTEMPTS * length:
                        raise Unsatisfiable("there are too few different items")
                    self._spread = max(self._spread, fewest)
                else:
                    result.append(item)
            except Unsatisfiable:
                if len(result) < fewest:
                    raise
                break
        return result

    def _number(self, schema: _Schema, whole: bool, name: str) -> int | float:
        self._spend(4)  # Exact arithmetic costs as much as several nodes.
        low, high = (1, 5) if _ID_NAME.search(name) else (1, 3) if whole else (1, 10)
        # A `number` is often a count or an id, as it always is in TypeScript, so whole ones come first.
        steps = [Fraction(1)] if whole else [Fraction(1), Fraction(1, 4), Fraction(1, 10**3), Fraction(1, 10**18)]
        if "multipleOf" in schema:
            step = abs(_exact(schema["multipleOf"]))
            # Whole multiples come first, so that a server that checks in floating point agrees.
            steps = [Fraction(step.numerator)] if whole else [Fraction(step.numerator), step]
        for step in steps:
            first, last = _multiples_within(schema, step)
            if first is not None and last is not None and first > last:
                continue
            # Wide bounds, such as those of an int32, say nothing about which values are likely.
            if first is None or last is None or (last - first) * step > 100:
                start, span = math.ceil(low / step), max(self._spread, math.floor((high - low) / step))
                start = start if last is None else min(start, last - span)
                first = start if first is None else max(start, first)
                last = first + span if last is None else min(first + span, last)
            value = self._rng.randint(first, last) * step
            if abs(value) >= 2**63:
                raise Unsatisfiable("the number would not fit in 64 bits")
            return int(value) if value.denominator == 1 else float(value)
        raise Unsatisfiable("no number lies within the bounds")

    def _string(self, schema: _Schema, name: str) -> str:
        if _is_free_text(schema):
            value = text_by_meaning(name, str(schema.get("description") or schema.get("title") or ""), self._rng)
            if value is not None and _fits(value, schema):
                return value
        shortest, longest = int(schema.get("minLength", 0)), schema.get("maxLength")
        self._spend(shortest // 8)
        for attempt in range(_ATTEMPTS):
            if schema.get("format") in FORMATS and "pattern" not in schema:
                value = FORMATS[schema["format"]](self._rng)
            elif "pattern" in schema:
                # Open-ended repeats are tried at other lengths until the whole is within its bounds.
                extra = self._rng.randint(0, max(shortest, 6)) if attempt % 2 == 0 else max(shortest - attempt // 2, 0)
                try:
                    value = text_matching(schema["pattern"], extra, self._rng, self._spend)
                except UnsupportedPattern as error:
                    raise Unsatisfiable(str(error)) from None
            else:
                words = self._rng.choices(WORDS, k=self._rng.randint(1, 2) + shortest // 4)
                value = " ".join(words)[: None if longest is None else int(longest)]
            if _fits(value, schema):
                return value
        raise Unsatisfiable("no string of an allowed length was found")


def _fits(value: Any, schema: _Schema) -> bool:
    """Whether ``value`` has the type, bounds and length that ``schema`` asks for."""
    if "type" in schema and not any(type(value) in _TYPES.get(kind, ()) for kind in _with_integer(schema["type"])):
        return value is None and schema.get("nullable") is True
    if "const" in schema and value not in schema.get("enum", [value]):
        return False
    if isinstance(value, str):
        return bool(schema.get("minLength", 0) <= len(value) <= schema.get("maxLength", math.inf))
    if type(value) in (int, float):
        if not abs(value) < 2**63:
            return False
        step = _exact(schema.get("multipleOf", value)) or Fraction(1)
        first, last = _multiples_within(schema, abs(step))
        count = _exact(value) / abs(step)
        return count.denominator == 1 and (first is None or first <= count) and (last is None or count <= last)
    return True


def _multiples_within(schema: _Schema, step: Fraction) -> tuple[int | None, int | None]:
    """Return the least and greatest n for which n * step is within bounds; None where there is no bound."""

    def least(inclusive: Any, exclusive: Any, sign: int) -> int | None:
        if isinstance(exclusive, bool):  # OpenAPI 3.0 flags the inclusive bound instead of giving another.
            inclusive, exclusive = (None, inclusive) if exclusive else (inclusive, None)
        bounds = [] if inclusive is None else [math.ceil(sign * _exact(inclusive) / step)]
        bounds += [] if exclusive is None else [math.floor(sign * _exact(exclusive) / step) + 1]
        return sign * max(bounds) if bounds else None

    return (
        least(schema.get("minimum"), schema.get("exclusiveMinimum"), 1),
        least(schema.get("maximum"), schema.get("exclusiveMaximum"), -1),
    )


def _exact(number: float | Fraction) -> Fraction:
    return Fraction(repr(number)) if isinstance(number, float) else Fraction(number, 1)


def _with_integer(kinds: str | list[str]) -> list[str]:
    kinds = [kinds] if isinstance(kinds, str) else kinds
    return [*kinds, "integer"] if "number" in kinds else kinds


def _is_free_text(schema: _Schema) -> bool:
    return "pattern" not in schema and ("format" not in schema or schema.get("type", "string") != "string")


def _without(schema: _Schema, keyword: str) -> _Schema:
    return {key: value for key, value in schema.items() if key != keyword}
