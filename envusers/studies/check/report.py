"""The sections of the report of `envusers check`."""

from collections.abc import Mapping
from typing import Any

from envusers.core.text import duration
from envusers.runs.page import Block, Chart, Mark, Section, Series, Table, Tiles
from envusers.studies.check.judge import WAYS, describe

_TOOL_MARKS = {
    "accepted": Mark("accepted", "pass"),
    "refused": Mark("refused", "invalid"),
    "failed": Mark("failed", "fail"),
}
_RUNG_MARKS = {True: Mark("survived", "pass"), False: Mark("died", "fail"), None: Mark("cannot tell", "invalid")}


def sections_of(result: Mapping[str, Any]) -> list[Section]:
    seen = Table(["Request", "Answer"], [[row["request"], row["answer"]] for row in result["seen"]])
    detection = Section("How the protocol was recognised" if result["protocol"] else "What was seen", [seen])
    if result["episode"] is None:
        return [detection]
    return [
        Section("", [_tiles(result)]),
        Section("One episode", _episode(result["episode"]["ops"])),
        Section("Tools", _tools(result["tools"]["tried"])),
        Section("Idle gaps", _idle(result["idle"] or {})),
        detection,
    ]


def _tiles(result: Mapping[str, Any]) -> Tiles:
    tools, sessions, reset = result["tools"], result["sessions"], result["episode"]["ops"].get("reset")
    figures = [("Protocol", result["protocol"], result["dialect"] or "")]
    if reset:
        figures.append(("Reset", duration(reset["median_ms"]), "one sample"))
    if tools["tried"]:
        accepted = f"{tools['accepted']} of {len(tools['tried'])}"
        figures.append(("Tools that accept our arguments", accepted, f"{tools['listed']:,} listed"))
    if sessions:
        remark = f"of {sessions['asked']} tried" if sessions["asked"] else "the pool's size"
        figures.append(("Sessions at once", f"{sessions['admitted']:,}", remark))
    return Tiles(figures)


def _episode(ops: Mapping[str, Any]) -> list[Block]:
    times = Series("median", list(ops), [calls["median_ms"] for calls in ops.values()], "bar")
    rows = [[op, calls["count"], calls["failed"], duration(calls["median_ms"])] for op, calls in ops.items()]
    return [
        Chart(
            "Time of each operation", "", "ms", [times], note="One session, with no other load from here.", wide=True
        ),
        Table(["Operation", "Calls", "Failed", "Median"], rows),
    ]


def _tools(tried: list[dict[str, Any]]) -> list[Block]:
    rows = [[tool["name"], _TOOL_MARKS[tool["result"]], duration(tool.get("ms")), tool.get("words")] for tool in tried]
    return [Table(["Tool", "Generated arguments", "Time", "The server's words"], rows)] if rows else []


def _idle(ways: Mapping[str, Any]) -> list[Block]:
    rows = [
        [
            WAYS[way],
            f"{rung['gap_s']:g} s",
            _RUNG_MARKS[rung["survived"]],
            rung["failure"] and describe(rung["failure"]),
        ]
        for way, found in ways.items()
        for rung in found["rungs"]
    ]
    return [Table(["Way", "Gap", "Session", "Cause"], rows)] if rows else []
