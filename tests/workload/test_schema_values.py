import datetime
import enum
import random
import re
import uuid
from contextlib import suppress
from typing import Annotated, Literal

import jsonschema
import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, TypeAdapter

from envusers.workload.schema_values import Unsatisfiable, generate


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class ListTools(BaseModel):
    type: Literal["list_tools"] = "list_tools"
    metadata: dict = {}


class Order(BaseModel):
    type: Literal["order"] = "order"
    customer_id: int
    colour: Colour
    day: datetime.date
    at: datetime.datetime
    key: uuid.UUID
    price: float = Field(gt=0, lt=0.1)
    code: str = Field("", pattern=r"^[A-Z]{2}-\d{3,}$")
    position: tuple[int, str]
    tags: set[str] = Field(min_length=2)
    note: str | None = None
    parts: list["Order"] = []
    metadata: dict = {}


ACTION = TypeAdapter(Annotated[ListTools | Order, Field(discriminator="type")])
PAIR = {"properties": {"left": {"$ref": "#"}, "right": {"$ref": "#"}}, "required": ["left", "right"]}


def values(schema, text=None, count=40):
    return [generate(schema, random.Random(seed), text) for seed in range(count)]


def test_pydantic_accepts_values_for_its_own_schema():
    for value in values(ACTION.json_schema()):
        ACTION.validate_python(value)
        assert "metadata" not in value


@pytest.mark.parametrize(
    "schema",
    [
        True,
        {},
        {"type": ["integer", "null"], "minimum": 1000},
        {"type": "integer", "exclusiveMaximum": -5, "multipleOf": 7},
        {"type": "integer", "minimum": 0.5, "maximum": 1.5, "default": 9},
        {"type": "number", "minimum": 0.1, "maximum": 0.1},
        {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1e-6},
        {"type": "number", "multipleOf": 0.01},
        {"type": "number", "multipleOf": 0.25, "minimum": 0.1, "maximum": 0.9},
        {"type": "number", "minimum": -1e308, "maximum": 1e308},
        {"type": "string", "minLength": 50, "maxLength": 50, "default": None},
        {"type": "string", "maxLength": 0},
        {"type": "string", "enum": [1, "a", None]},
        *({"type": "string", "format": name} for name in ("date", "email", "uuid", "ipv4", "ipv6")),
        *({"pattern": p} for p in (r"^(a|bc)+\.[^\s@]?$", r"^#(?:[0-9a-f]{3}){1,2}$", r"^\+?\d{1,3}( \w+)*$", "x|y")),
        {"pattern": "^[a-z]+$", "minLength": 30, "maxLength": 30},
        {"pattern": r"^(?=.*\d)\w+$", "examples": ["a1"]},
        {"type": "array", "items": {"type": "integer"}, "minItems": 30, "uniqueItems": True},
        {"type": "array", "items": {"type": "boolean"}, "uniqueItems": True},
        {"prefixItems": [{"const": 1}], "items": False},
        {"type": "object", "additionalProperties": {"type": "integer"}, "minProperties": 2},
        {"properties": {"never": False, "far": {"$ref": "other.json"}, "flag": {"type": "boolean"}}},
        {"allOf": [{"properties": {"n": {"minimum": 7}}}, {"properties": {"n": {"maximum": 7}}, "required": ["n"]}]},
        {"allOf": [{"type": "number", "multipleOf": 4}, {"type": "integer", "multipleOf": 6}]},
        {"$defs": {"a/b": {"enum": [1, 2]}}, "$ref": "#/$defs/a~1b", "enum": [2, 3]},
        {"anyOf": [{"type": "object", **PAIR}, {"type": "integer"}]},
    ],
    ids=str,
)
def test_values_are_valid(schema):
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    for value in values(schema):
        validator.validate(value)


def test_openapi_3_0_spellings():
    schema = {"type": "integer", "minimum": 1, "exclusiveMinimum": True, "maximum": 2, "nullable": True}
    assert set(values(schema)) == {2}
    assert values({"type": "array", "items": [{"const": 1}, {"const": 2}]}, count=1) == [[1, 2]]


def test_unbounded_integers_are_small_and_ids_hit_real_rows():
    names = ["user_id", "orderId", "paid"]
    rows = values({"properties": {name: {"type": "integer"} for name in names}, "required": names})
    assert [{row[name] for row in rows} for name in names] == [{1, 2, 3, 4, 5}, {1, 2, 3, 4, 5}, {1, 2, 3}]


def test_defaults_and_optional_properties_are_used_sometimes():
    rows = values({"properties": {"limit": {"type": "integer", "default": 50}}})
    assert {None, 50} < {row.get("limit") for row in rows}


def test_a_seed_fixes_the_value():
    assert values(ACTION.json_schema()) == values(ACTION.json_schema())


def test_the_marker_fills_all_free_text_and_nothing_else():
    free = {"plain": {"type": "string", "default": "x"}, "maybe": {"anyOf": [{"type": "null"}, {"type": "string"}]}}
    bound = {"short": {"maxLength": 3}, "day": {"format": "date"}, "code": {"pattern": "a"}, "one": {"enum": ["a"]}}
    for row in values({"properties": free | bound}, "marker"):
        assert {name for name, value in row.items() if value == "marker"} == set(free)


@pytest.mark.parametrize(
    "schema",
    [
        False,
        None,
        "string",
        PAIR,
        {"$ref": "#"},
        {"anyOf": [{"$ref": "#"}] * 1000},
        {"$ref": "other.json#/a"},
        {"$ref": "#/$defs/missing"},
        {"enum": []},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"type": "integer", "minimum": 10**30},
        {"type": "number", "multipleOf": 0},
        {"type": "array", "minItems": 10**9},
        {"type": "array", "minItems": 3, "uniqueItems": True, "items": {"type": "boolean"}},
        {"type": "object", "minProperties": 10**9},
        {"type": "string", "minLength": 10**9},
        {"type": "string", "minLength": 5, "maxLength": 4},
        {"pattern": "((a{999}){999}){999}"},
        {"pattern": "(" * 5000},
        {"allOf": [{"type": "string"}, {"type": "integer"}]},
    ],
    ids=lambda schema: str(schema)[:60],
)
def test_hopeless_schemas_are_unsatisfiable(schema):
    with pytest.raises(Unsatisfiable):
        generate(schema, random.Random(0))


KEYWORDS = st.sampled_from(
    "$ref allOf anyOf type enum const properties required items minItems minLength maximum multipleOf pattern".split()  # noqa: SIM905
)
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers(-3, 10**9) | st.sampled_from(["#", "array", "number", "(a", 0.5]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYWORDS, inner, max_size=4),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.dictionaries(KEYWORDS, JUNK, max_size=3))
def test_malformed_schemas_raise_nothing_else(schema):
    with suppress(Unsatisfiable):
        orjson.dumps(generate(schema, random.Random(0)))


@pytest.mark.parametrize("kind", ["number", "integer"])
def test_numbers_are_small_whole_and_above_zero_unless_the_schema_says_otherwise(kind):
    values = [generate({"type": kind}, random.Random(seed)) for seed in range(50)]
    assert all(type(value) is int and 1 <= value <= 10 for value in values)


@pytest.mark.parametrize(
    ("name", "description", "form"),
    [
        ("code", "", r"print\(.*\)"),
        ("source", "The Python program to run.", r"print\(.*\)"),
        ("code", "The coupon's code.", r"[a-z ]+"),
        ("due", "In the form YYYY-MM-DD.", r"2025-\d\d-\d\d"),
        ("query", "A read-only SQL query.", r"SELECT \d"),
        ("guess", "A 5-letter word.", r"[a-z]{5}"),
    ],
)
def test_a_text_has_the_form_that_its_name_or_description_asks_for(name, description, form):
    schema = {"properties": {name: {"type": "string", "description": description}}, "required": [name]}
    assert all(re.fullmatch(form, row[name]) for row in values(schema))
