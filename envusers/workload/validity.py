"""Checks a call that has failed against what the server itself declared: its tools, schemas and legal moves."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Literal

import orjson

LEGAL_MOVE_KEYS = {"legal_actions": "action_id", "legal_moves": "move"}
"""The keys under which observations list legal moves, each with the action's usual field for the move."""

Validity = Literal["unlisted_tool", "breaks_schema", "illegal_move", "legal_move", "valid", "unknown"]


def check_arguments(arguments: object, schema: object) -> Validity:
    """`arguments` must be plain JSON data. A schema that is missing or cannot be used gives `unknown`."""
    try:
        validator = _validator(orjson.dumps(schema)) if isinstance(schema, dict) else None
        return "unknown" if validator is None else "valid" if validator.is_valid(arguments) else "breaks_schema"
    except (TypeError, ValueError):
        return "unknown"


def check_action(action: Mapping[str, Any], schema: object, observation: Mapping[str, Any]) -> Validity:
    """`observation` is the last one that was not a refusal."""
    validity = check_arguments(action, schema)
    legal = next((moves for key in LEGAL_MOVE_KEYS if isinstance(moves := observation.get(key), list) and moves), None)
    if validity == "breaks_schema" or legal is None:
        return validity
    if all(isinstance(move, dict) for move in legal):
        return "legal_move" if any(move.items() <= action.items() for move in legal) else "illegal_move"
    # Legal moves of another type than any field of the action, such as names for numbers, cannot be compared.
    played = [value for name, value in action.items() if name != "metadata" and type(value) is type(legal[0])]
    if not played:
        return validity
    return "legal_move" if any(value in legal for value in played) else "illegal_move"


def output_validator(schema: object) -> Any:
    """Return a validator for a tool's results, or None. Like the MCP SDK's client, it does not check formats."""
    try:
        return _validator(orjson.dumps(schema), False) if isinstance(schema, dict) else None
    except TypeError:
        return None


@lru_cache(maxsize=1024)
def _validator(schema: bytes, checks_formats: bool | None = None) -> Any:
    import jsonschema_rs  # Many runs never need it.

    try:
        # The schema comes from the server, so a reference in it must not make us fetch anything.
        return jsonschema_rs.validator_for(orjson.loads(schema), validate_formats=checks_formats, offline=True)
    except (ValueError, jsonschema_rs.ReferencingError):
        return None
