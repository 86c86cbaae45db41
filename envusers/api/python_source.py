"""Pieces of the Python files that `envusers init` writes."""

from typing import Any


def literal(value: object) -> str:
    """This is `repr`, but with double quotes where they are safe."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{literal(key)}: {literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(literal, value)) + "]"
    text = repr(value)
    return f'"{text[1:-1]}"' if isinstance(value, str) and '"' not in value and "'" not in value else text


def user_attributes(host: str | None, rows: list[dict[str, Any]]) -> list[str]:
    return [
        *([f"    host = {literal(host)}"] if host else []),
        "    turns = (3, 20)",
        "    wait_time = uniform(1, 20)  # Seconds of thinking before each turn.",
        *([f"    reset_data = {literal(rows)}"] if rows else []),
    ]
