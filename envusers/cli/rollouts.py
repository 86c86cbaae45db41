"""`envusers rollouts` says what a trainer's rollout logs hold."""

import argparse
import json
import sys

from envusers.core.errors import ExitCode
from envusers.core.text import counted, one_line
from envusers.inputs.rollouts.export import export_logs
from envusers.inputs.rollouts.options import RolloutOptions
from envusers.inputs.rollouts.reading import summarize_logs
from envusers.inputs.rollouts.summary import LogSummary, Spread

_LISTED_TOOLS = 20


def main(argv: list[str]) -> int:
    """Raises SetupError for a bad option, a log without episodes, or an export that cannot be written."""
    given = _parser().parse_intermixed_args(argv)
    options = RolloutOptions.from_options(vars(given))
    if given.export is None:
        summary = summarize_logs(given.paths, options)
    else:
        summary = export_logs(given.paths, given.export, options)
    if given.json:
        print(json.dumps(summary.to_plain(), indent=2))
        for message in summary.problem_messages():
            print(f"envusers: {message}", file=sys.stderr)
        return ExitCode.PASS
    print("\n".join(_lines(summary)))
    if given.export is not None:
        print(f"\nWrote {counted(summary.episodes, 'episode')} to {one_line(given.export, 4096)}.")
    return ExitCode.PASS


def _lines(summary: LogSummary) -> list[str]:
    formats = [f"{name} ({counted(count, 'episode')})" for name, count in summary.formats.most_common()]
    rows = {
        "Format": f"{', '.join(formats) if len(formats) > 1 else summary.format}, in {counted(summary.files, 'file')}",
        "Episodes": f"{summary.episodes:,}" + (f", in {counted(summary.groups, 'group')}" if summary.groups else ""),
        "Cut episodes": f"{summary.cut_episodes:,}",
        "Calls": f"{summary.calls:,}"
        + (f", {summary.refused_calls:,} of them refused" if summary.refused_calls else ""),
        "Malformed calls": _left_out(summary.malformed_calls),
        "Calls never run": _left_out(summary.unrun_calls),
        "Turns an episode": _spread(summary.turns),
        "Reward": _spread(summary.rewards),
        "Think time": _spread(summary.think_s, " s"),
        "Episode time": _spread(summary.duration_s, " s"),
    }
    tools = [(one_line(name, 80), count) for name, count in summary.tools.most_common(_LISTED_TOOLS)]
    if others := summary.tools.total() - sum(count for _, count in tools):
        tools.append((f"({counted(len(summary.tools) - _LISTED_TOOLS, 'other tool')})", others))
    if summary.text_moves:
        tools.append(("(moves made as text)", summary.text_moves))
    if actions := summary.calls - summary.tools.total() - summary.text_moves:
        tools.append(("(actions, which name no tool)", actions))
    sections = {
        "Calls by tool": [f"{count:>{len(f'{summary.calls:,}')},}  {name}" for name, count in tools],
        "Missing for a replay": summary.missing() or ["Nothing is missing."],
        "Left out because it could not be read": summary.problem_messages(),
        "Notes": summary.notes,
    }
    lines = [f"{label:<18}{text}" for label, text in rows.items()]
    for heading, entries in sections.items():
        if entries:
            lines += ["", f"{heading}:", *(f"  {entry}" for entry in entries)]
    return lines


def _left_out(count: int) -> str:
    return f"{count:,}, left out" if count else "0"


def _spread(spread: Spread, unit: str = "") -> str:
    if spread.mean is None:
        return "not in the log"
    least, mean, most = (f"{round(number, 3):g}{unit}" for number in (spread.least, spread.mean, spread.most))
    return f"always {least}" if spread.least == spread.most else f"{mean} on average, from {least} to {most}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="envusers rollouts", description="Say what rollout logs hold, and what they lack for a replay."
    )
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="A log in JSONL, JSON, Parquet or .eval, or a folder of logs.")
    add("--json", action="store_true", help="Print the summary as JSON.")
    add("--export", metavar="FILE", help="Write the episodes in envusers' own format.")
    RolloutOptions.add_to(parser)
    return parser
