"""The report's section on where the server's code spent its time: a table of lines, and a flame graph."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from envusers.analysis.stacks import STATE_WORDS, HotLine, Stack, Stacks, State, short_path
from envusers.runs.directory import STACKS
from envusers.runs.load import SavedRun
from envusers.runs.page import Block, FlameBox, FlameGraph, Section, Table
from envusers.runs.timeline import Timeline

TITLE = "Hot lines"

_NARROWEST_SHARE = 0.01
_MOST_LEVELS = 60


def stacks_section(run: SavedRun, _timeline: Timeline) -> Section:
    if not (blocks := hot_line_blocks(run.summary["server"]["hot_lines"])):
        return Section(TITLE, [])
    try:
        graph: Block = flame_graph(Stacks.load((run.path / STACKS).read_bytes()))
    except (OSError, ValueError):
        graph = f"There is no flame graph, because {STACKS} is missing or damaged."
    return Section(TITLE, [*blocks, graph])


def hot_line_blocks(hot_lines: Sequence[HotLine] | None) -> list[Block]:
    rows = [
        [f"{line['file']}:{line['line']}", line["function"], STATE_WORDS[line["state"]], f"{line['share']:.0%}"]
        for line in hot_lines or ()
    ]
    meaning = (
        "A share is a part of the time that the server's threads spent at work. Idle workers and the idle event loop "
        "are left out. Time inside a library is credited to the line of the server's own code that called it."
    )
    return [meaning, Table(["Line", "function", "state", "share"], rows)] if rows else []


def flame_graph(stacks: Stacks) -> FlameGraph:
    """Each box is a line of code, below its caller, and as wide as its share of the samples."""
    states_by_path: dict[Stack, Counter[State]] = defaultdict(Counter)
    for stack, state, count in stacks.trimmed():
        for depth in range(1, min(len(stack), _MOST_LEVELS) + 1):
            states_by_path[stack[:depth]][state] += count
    return FlameGraph(list(_boxes(states_by_path, stacks.samples.total())))


def _boxes(states_by_path: dict[Stack, Counter[State]], total: int) -> Iterator[FlameBox]:
    next_left: dict[Stack, float] = {(): 0.0}
    # In sorted order, a caller comes before everything that it calls.
    for path, states in sorted(states_by_path.items()):
        frame, share = path[-1], states.total() / total
        left = next_left[path] = next_left[path[:-1]]
        next_left[path[:-1]] += share
        if share >= _NARROWEST_SHARE:
            [(state, _)] = states.most_common(1)
            label = f"{frame.function} ({PurePath(frame.file).name}:{frame.line})"
            where = f"{frame.function} at {short_path(frame.file)}:{frame.line}"
            yield FlameBox(len(path) - 1, left, share, state, label, f"{where}: {share:.1%}, {STATE_WORDS[state]}")
