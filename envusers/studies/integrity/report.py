"""The report of `envusers integrity`, from the content of `integrity.json`."""

from collections.abc import Mapping
from typing import Any

import orjson

from envusers.core.text import one_line
from envusers.runs.page import Block, Chart, Color, Section, Series, Table, Tiles
from envusers.studies.integrity.judge import IntegrityResult

_BY_TURN: dict[str, tuple[str, Color]] = {
    "sessions": ("sessions under load", "blue"),
    "mismatches": ("first mismatches", "red"),
    "foreign_markers": ("foreign markers", "orange"),
}


def sections_of(result: IntegrityResult) -> list[Section]:
    sessions, rows = result["sessions"], result["by_turn"]
    kinds = ", ".join(f"{kind.replace('_', ' ')}: {count:,}" for kind, count in result["mismatches_by_kind"].items())
    tiles = Tiles(
        [
            ("Mismatches", f"{result['mismatches']:,}", kinds),
            ("Foreign markers", f"{result['foreign_markers']:,}", f"{result['marked_sessions']:,} sessions left one"),
            ("Values compared", f"{result['values_compared']:,}", f"{result['rewards_compared']:,} rewards"),
            ("Sessions under load", f"{sessions['loaded']:,}", f"and {sessions['alone']:,} alone"),
        ]
    )
    turns = [row["turn"] for row in rows]
    series = [Series(name, turns, [row[key] for row in rows], "bar", color) for key, (name, color) in _BY_TURN.items()]
    varying = [[one_line(path)] for path in result["varying_fields"]]
    return [
        Section("", [tiles, Chart("By turn", "turn (0 is the reset)", "count", series, wide=True)]),
        Section("The smallest mismatch", _example(result["mismatch_example"])),
        Section("The first foreign marker", _example(result["foreign_marker_example"])),
        Section("State that a reset kept", _example(result["kept_state_example"])),
        Section("A difference that may be chance", _example(result["unconfirmed_example"])),
        Section("Not compared", [Table(["Fields that vary alone too"], varying)] if varying else []),
    ]


def _example(example: Mapping[str, Any] | None) -> list[Block]:
    if example is None:
        return []
    facts = {key.replace("_", " ").capitalize(): _shown(value) for key, value in example.items() if key != "calls"}
    calls = [[call["turn"], call["op"], _shown(call["request"])] for call in example["calls"]]
    return [Table(list(facts), [list(facts.values())]), Table(["Turn", "Call", "Arguments"], calls, "The calls so far")]


def _shown(value: object) -> str:
    return one_line(value if isinstance(value, str) else orjson.dumps(value))
