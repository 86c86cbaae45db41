"""The sections of the report of `envusers check`."""

from collections.abc import Mapping

from envusers.core.records import describe_failure
from envusers.core.text import duration
from envusers.runs.page import Block, Mark, Section, Table, Tiles
from envusers.studies.check.results import (
    WAYS,
    CheckResult,
    EpisodeResult,
    IdleResult,
    OperationTimes,
    ToolsResult,
    TriedTool,
)

_TOOL_MARKS = {
    "accepted": Mark("accepted", "pass"),
    "refused": Mark("refused", "invalid"),
    "failed": Mark("failed", "fail"),
}
_GAP_MARKS = {True: Mark("survived", "pass"), False: Mark("died", "fail"), None: Mark("cannot tell", "invalid")}


def sections_of(result: CheckResult) -> list[Section]:
    seen = Table(["Request", "Answer"], [[row["request"], row["answer"]] for row in result["seen"]])
    detection = Section(
        "How the protocol was recognised" if result["protocol"] else "What was seen", [seen] * bool(result["seen"])
    )
    if result["episode"] is None or result["tools"] is None:
        return [detection]
    return [
        Section("", [_tiles(result, result["episode"], result["tools"])]),
        Section("One episode", _episode(result["episode"]["ops"])),
        Section("Tools", _tools(result["tools"]["tried"])),
        Section("Idle gaps", _idle(result["idle"] or {})),
        detection,
    ]


def _tiles(result: CheckResult, episode: EpisodeResult, tools: ToolsResult) -> Tiles:
    sessions, reset = result["sessions"], episode["ops"].get("reset")
    figures = [("Protocol", result["protocol"] or "", result["dialect"] or "")]
    if reset:
        figures.append(("Reset", duration(reset["median_ms"]), "one sample"))
    if tools["tried"]:
        accepted = f"{tools['accepted']} of {len(tools['tried'])}"
        figures.append(("Tools that accept our arguments", accepted, f"{tools['listed']:,} listed"))
    if sessions:
        remark = f"of {sessions['asked']} tried" if sessions["asked"] else "the pool's size"
        figures.append(("Sessions at once", f"{sessions['admitted']:,}", remark))
    return Tiles(figures)


def _episode(ops: Mapping[str, OperationTimes]) -> list[Block]:
    rows = [[op, calls["count"], calls["failed"], duration(calls["median_ms"])] for op, calls in ops.items()]
    return [
        "These times were measured with no other load from envusers.",
        Table(["Operation", "Calls", "Failed", "Median"], rows),
    ]


def _tools(tried: list[TriedTool]) -> list[Block]:
    rows = [[tool["name"], _TOOL_MARKS[tool["result"]], duration(tool.get("ms")), tool.get("words")] for tool in tried]
    return [Table(["Tool", "Generated arguments", "Time", "The server's words"], rows)] if rows else []


def _idle(ways: Mapping[str, IdleResult]) -> list[Block]:
    rows = [
        [
            WAYS[way],
            f"{gap['gap_s']:g} s",
            _GAP_MARKS[gap["survived"]],
            gap["failure"] and describe_failure(gap["failure"]),
        ]
        for way, found in ways.items()
        for gap in found["rungs"]
    ]
    return [Table(["While idle", "Gap", "Session", "Cause"], rows)] if rows else []
