"""Formats the summary of a run for a terminal or a log.

To add to it, write a function that yields lines and put it in `_PARAGRAPHS`. It gets the summary and `detailed`, which
is False when the output should fit on one screen.
"""

import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence

from envusers.analysis.error_rows import AS_IN_THE_LOG
from envusers.analysis.replay import mismatch_in_words
from envusers.analysis.stacks import describe_line
from envusers.core.findings import Outcome, outcome_in_words
from envusers.core.records import turn_operations
from envusers.core.results import CallSummary, Statistics, Summary
from envusers.core.server_figures import PEAK_FIGURES
from envusers.core.text import amount, counted, duration, elapsed, one_line, size
from envusers.runs import wording
from envusers.runs.replicas import replica_table

WIDTH = 120

_LABEL_WIDTH = 11
_SHOWN_TOOLS = 12
_SHOWN_STEPS = 10
_SHOWN_VALUES = 8
_SHOWN_CAUSES = 5
_SHOWN_LINES = 3
_LATENCIES = ("p50", "p95", "p99", "max")


def format_summary(summary: Summary, *, detailed: bool) -> str:
    paragraphs = ("\n".join(line for part in parts for line in part(summary, detailed)) for parts in _PARAGRAPHS)
    return "\n\n".join(filter(None, paragraphs))


def verdict_lines(outcome: Outcome, sentences: Iterable[str] = ()) -> Iterator[str]:
    yield f"Verdict: {outcome_in_words(outcome)}"
    for sentence in (*sentences, *map(wording.describe_finding, outcome["findings"])):
        yield wrapped(sentence, "  ", "    ")


def wrapped(text: str, start: str = "", indent: str = "  ") -> str:
    """Break `text` into lines that fit the console. The first begins with `start`, and the others with `indent`."""
    return textwrap.fill(
        text, WIDTH, initial_indent=start, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def labelled(label: str, text: str) -> str:
    """Put `text` in a column to the right of a label of one or two words."""
    return wrapped(text, label.ljust(_LABEL_WIDTH - 1) + " ", " " * _LABEL_WIDTH)


def table(rows: Sequence[Sequence[str]], left: int = 1) -> Iterator[str]:
    """Yield the rows as aligned lines. The first `left` columns are aligned to the left, and the rest to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (
            cell.ljust(width) if i < left else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        yield "  ".join(cells).rstrip()


def _latency(summary: Summary, detailed: bool) -> Iterator[str]:
    def row(name: str, ms: Statistics, calls: CallSummary | None = None) -> list[str]:
        counts = [f"{calls['count']:,}", f"{calls['failed']:,}"] if calls else ["", ""]
        timing = [duration(calls["generator_delay_ms"]["p99"]), _clock(calls)] if calls else ["", ""]
        return [name, *counts, *(duration(ms[key]) for key in _LATENCIES), *timing * detailed]

    tools = sorted(summary["tools"].items(), key=lambda item: -(item[1]["ms"]["p95"] or 0))
    shown = tools[: _SHOWN_TOOLS if detailed else 1]
    rows = [["Operation", "count", "failed", *_LATENCIES, *["own delay p99", "clock"] * detailed]]
    for op, calls in summary["ops"].items():
        rows.append(row(op, calls["ms"], calls))
        if op == "tool_call":
            prefix = "  slowest: " if len(shown) == 1 < len(tools) else "  "
            rows += [row(prefix + one_line(name, 32), tool["ms"], tool) for name, tool in shown]
    # An episode that was admitted at once still records a queue wait of a few milliseconds.
    if (longest_ms := summary["queue"]["ms"]["max"]) is not None and (detailed or longest_ms >= 100):
        rows.append(row("(queue wait)", summary["queue"]["ms"]))
    if summary["episode"]["ms"]["max"] is not None:
        rows.append(row("(whole episode)", summary["episode"]["ms"]))
    if len(rows) > 1:
        yield from table(rows)
    if detailed and len(tools) > len(shown):
        yield f"These are the {len(shown)} slowest of {len(tools)} tools."


def _clock(calls: CallSummary) -> str:
    return f"{calls['by_timer']:,} by timer" if calls["clock"] == "mixed" else calls["clock"] or "-"


def _hosts(summary: Summary, _detailed: bool) -> Iterator[str]:
    if rows := replica_table(summary):
        yield from table(rows)
    elif len(summary["hosts"]) > 1:
        rows = [["Host", "ok", "failed", "reset p95", "turn p95"]]
        for host, figures in summary["hosts"].items():
            ops, episodes = figures["ops"], figures["episodes"]
            turns = next((ops[op] for op in turn_operations(ops)), None)
            p95 = [calls["ms"]["p95"] if calls else None for calls in (ops.get("reset"), turns)]
            rows.append([host, f"{episodes['ok']:,}", f"{episodes['failed']:,}", *map(duration, p95)])
        yield from table(rows)


def _step_table(summary: Summary, detailed: bool) -> Iterator[str]:
    if detailed and (steps := summary["rl_steps"]):
        rows = [["RL step", "wall", "ideal", "env cost", *steps[0]["split_s"]]]
        for step in steps[-_SHOWN_STEPS:]:
            seconds = [step["wall_s"], step["ideal_s"], step["env_cost_s"], *step["split_s"].values()]
            rows.append([str(step["step"]), *(duration(value * 1000) for value in seconds)])
        yield from table(rows)


def _totals(summary: Summary, _detailed: bool) -> Iterator[str]:
    episodes, turns = summary["episodes"], summary["turns"]
    yield labelled(
        "Episodes",
        f"{episodes['started']:,} started in {elapsed(summary['wall_s'])}: {wording.describe_outcomes(episodes)}. "
        f"Up to {counted(summary['sessions']['peak'], 'session')} at once.",
    )
    pace = f" ({turns['per_second']:,.1f} a second)" if turns["per_second"] else ""
    reward = "" if (mean := summary["reward"]["mean"]) is None else f" The mean return was {mean:.4g}."
    errors = counted(summary["agent_errors"] or 0, "agent error")
    yield labelled("Turns", f"{turns['count']:,}{pace}, with {errors}.{reward}")


def _workload(summary: Summary, detailed: bool) -> Iterator[str]:
    if summary["groups"]:
        yield labelled("Groups", wording.describe_groups(summary))
    if arrivals := summary["arrivals"]:
        yield labelled("Arrivals", wording.describe_arrivals(arrivals))
    if (concurrency := summary["rates"]["effective_concurrency"]) is not None:
        yield labelled("Waits", f"The server served {concurrency:,.1f} waits at once, on average.")
    for name, values in summary["measures"].items():
        yield labelled("Measure", f"{name}: " + ", ".join(f"{key} {values[key]:.4g}" for key in ("mean", *_LATENCIES)))
    for name, counts in summary["labels"].items() if detailed else ():
        shown = sorted(counts.items(), key=lambda item: -item[1])[:_SHOWN_VALUES]
        values_text = ", ".join(f"{value} ({count:,})" for value, count in shown) + ", ..." * (len(counts) > len(shown))
        yield labelled("Label", f"{name} has {counted(len(counts), 'value')}: {values_text}")


def _replay(summary: Summary, detailed: bool) -> Iterator[str]:
    if replay := summary["replay"]:
        yield labelled("Replay", wording.describe_replay(replay))
        for mismatch in replay["mismatches"][: _SHOWN_VALUES if detailed else 1]:
            yield labelled("", mismatch_in_words(mismatch))


def _step_cost(summary: Summary, detailed: bool) -> Iterator[str]:
    if not (cost := summary["step_cost"]):
        return
    yield labelled("RL step", wording.describe_step_cost(cost))
    if detailed:
        worst = max(summary["rl_steps"], key=lambda step: step["env_cost_s"])
        last = worst["held_by"]
        words = f"Step {worst['step']} waited longest for episode {last['index']}"
        words += f" ({last['scenario']})" if last["scenario"] else ""
        if call := last["slowest"]:
            words += f", whose slowest call was {call['tool'] or call['op']} at turn {call['turn']}"
            words += f" ({duration(call['ms'])})"
        yield labelled("", words + ".")


def _server(summary: Summary, detailed: bool) -> Iterator[str]:
    server = summary["server"]
    if detailed:
        peaks = [
            f"{figure.label}: {amount(server[key], figure.unit)}."
            for key, figure in PEAK_FIGURES.items()
            if not figure.of_machine and server[key] is not None
        ]
        if peaks:
            yield labelled("Server", f"These are the highest values. {' '.join(peaks)}")
    elif memory := server["pss_peak_bytes"] or server["rss_peak_bytes"]:
        cpu = "" if (percent := server["cpu_peak_percent"]) is None else f" and {percent:.0f}% of a CPU core"
        yield labelled("Server", f"It used up to {size(memory)} of memory{cpu}.")


def _hot_lines(summary: Summary, detailed: bool) -> Iterator[str]:
    for number, line in enumerate((summary["server"]["hot_lines"] or [])[: None if detailed else _SHOWN_LINES]):
        yield labelled("" if number else "Hot lines", f"{line['share']:>4.0%} {describe_line(line)}")


def _generator(summary: Summary, detailed: bool) -> Iterator[str]:
    if detailed:
        generator = summary["generator"]
        yield labelled(
            "Generator",
            f"{counted(len(generator['workers']), 'worker')} used {amount(generator['cpu_s'], 's')} of CPU and up to "
            f"{size(generator['rss_peak_bytes'])} of memory. The lag's p99 was {duration(generator['lag_p99_ms'])}.",
        )


def _notes(summary: Summary, _detailed: bool) -> Iterator[str]:
    return (labelled("Note", note) for note in summary["notes"])


def _thresholds(summary: Summary, _detailed: bool) -> Iterator[str]:
    for threshold in summary["thresholds"]:
        result = "met" if threshold["passed"] else "NOT MET"
        yield labelled("Threshold", f"{threshold['threshold']} was {result} ({threshold['shown']}).")


def _failures(summary: Summary, detailed: bool) -> Iterator[str]:
    causes = summary["failure_rows"]
    shown = causes if detailed else causes[:_SHOWN_CAUSES]
    quoted_as_errors = {error["words"] for error in summary["errors"]}
    for cause in shown:
        yield labelled("Failure", f"{wording.describe_cause(cause)}: {cause['reason']} ({cause['kind']}).")
        if any(example["detail"] in quoted_as_errors for example in cause["examples"]):
            continue
        for example in cause["examples"]:
            where = wording.describe_example(example, with_host=len(summary["hosts"]) > 1)
            yield labelled("", f"{where}: {example['detail']}" if example["detail"] else f"{where}.")
    if more := len(causes) - len(shown):
        yield labelled("", f"The report lists {counted(more, 'more cause')}.")


def _errors(summary: Summary, detailed: bool) -> Iterator[str]:
    groups = wording.group_errors([row for row in summary["errors"] if row["words"] != AS_IN_THE_LOG])
    shown = groups if detailed else groups[:_SHOWN_CAUSES]
    for group in shown:
        error = group[0]
        yield labelled("Error", f"{wording.describe_errors(group)}. {error['why']}")
        yield labelled("", f"{'The server said' if len(group) == 1 else 'For example'}: {error['words']}")
        if error["override"]:
            yield f"{' ' * _LABEL_WIDTH}{wording.describe_override(error)} {error['override']}"
    if more := len(groups) - len(shown):
        yield labelled("", f"The report lists {counted(more, 'more error')}.")


def _repeat_command(summary: Summary, _detailed: bool) -> Iterator[str]:
    if (causes := summary["failure_rows"]) and (
        command := wording.repeat_command(summary, causes[0]["examples"][0]["index"])
    ):
        # The command is not wrapped, so that it can be copied.
        yield from ("To see every request and reply of one failed episode, run:", f"  {command}")


def _verdict(summary: Summary, _detailed: bool) -> Iterator[str]:
    first, *rest = verdict_lines(summary, wording.explain_pass(summary))
    yield from (first + (" (the run was stopped early)" if summary["stopped_early"] else ""), *rest)


_PARAGRAPHS: list[list[Callable[[Summary, bool], Iterator[str]]]] = [
    [_latency],
    [_hosts],
    [_step_table],
    [_totals, _workload, _replay, _step_cost, _server, _hot_lines, _generator, _notes, _thresholds],
    [_failures, _errors, _repeat_command],
    [_verdict],
]
