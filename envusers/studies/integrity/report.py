"""The report of `envusers integrity`, from the content of `integrity.json`."""

from collections.abc import Mapping
from typing import Any

from envusers.core.text import counted, one_line
from envusers.runs.page import Block, Chart, Color, Section, Series, Table, Tiles
from envusers.studies.integrity.examples import as_text, excerpts
from envusers.studies.integrity.judge import IntegrityResult

_BY_TURN: dict[str, tuple[str, Color]] = {
    "sessions": ("sessions under load", "blue"),
    "mismatches": ("first mismatches", "red"),
    "foreign_markers": ("foreign markers", "orange"),
}


_LOG_TITLES = {
    "differs_under_load": "Differs under load",
    "differs_alone_too": "Differs alone too",
    "varies_alone": "Left out as unrepeatable",
}
_CELL = 300


def sections_of(result: IntegrityResult) -> list[Section]:
    """A release's file has the keys of a log or those of the replies, and never both."""
    of_log = _log_sections(result["replay"]) if "replay" in result else []
    return [*of_log, *(_reply_sections(result) if "by_turn" in result else [])]


def _log_sections(replay: Mapping[str, Any]) -> list[Section]:
    tiles = [
        ("Returns compared", f"{replay['compared']:,}", f"{replay['mismatched']:,} are not the log's"),
        *((title, f"{replay[kind]:,}", "episodes") for kind, title in _LOG_TITLES.items()),
        ("Rankings changed", f"{replay['groups_reranked']:,}", f"of {counted(replay['groups_compared'], 'group')}"),
    ]
    columns = ["Episode", "Log", "Logged reward", "Under load", "Alone", "First call that departs from the log"]
    tables = {title: list(map(_log_row, replay["examples"][kind])) for kind, title in _LOG_TITLES.items()}
    return [
        Section("", [Tiles(tiles)]),
        *(Section(title, [Table(columns, rows)]) for title, rows in tables.items() if rows),
    ]


def _log_row(example: Mapping[str, Any]) -> list[object]:
    rewards = (example[key] for key in ("logged_reward", "reward", "alone_reward"))
    departure = example["departure"]
    return [
        example["index"],
        f"{example['file']}, line {example['line']}",
        *("none" if reward is None else f"{reward:.7g}" for reward in rewards),
        f"{departure['call']} {departure['tool'] or ''} ({departure['kind'].replace('_', ' ')})" if departure else "",
    ]


def _reply_sections(result: IntegrityResult) -> list[Section]:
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
        Section("What changed for good", _example(result.get("change_example"))),
        Section("State that a reset kept", _example(result.get("kept_state_example"))),
        Section("A difference that may be chance", _example(result["unconfirmed_example"])),
        Section("Not compared", [Table(["Fields that vary alone too"], varying)] if varying else []),
    ]


def _example(example: Mapping[str, Any] | None) -> list[Block]:
    if example is None:
        return []
    facts = {key.replace("_", " ").capitalize(): one_line(as_text(value), _CELL) for key, value in example.items()}
    del facts["Calls"]
    if "expected" in example:
        facts["Expected"], facts["Found"] = excerpts(example["expected"], example["found"], _CELL)
    calls = [[call["turn"], call["op"], one_line(as_text(call["request"]), _CELL)] for call in example["calls"]]
    return [Table(list(facts), [list(facts.values())]), Table(["Turn", "Call", "Arguments"], calls, "The calls so far")]
