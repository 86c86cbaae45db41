"""Formats the summary of a run for a terminal or a log.

To add to it, write a function that yields lines and put it in `_PARAGRAPHS`. It gets the summary and `detailed`, which
is False when the output should fit on one screen.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace

from envusers.analysis.error_rows import AS_IN_THE_LOG
from envusers.analysis.replay import mismatch_in_words
from envusers.analysis.stacks import describe_line
from envusers.core.findings import Outcome, outcome_in_words
from envusers.core.results import Summary
from envusers.core.server_figures import PEAK_FIGURES, peak_memory
from envusers.core.text import amount, counted, duration, elapsed, one_line, size
from envusers.runs import blocks, wording
from envusers.runs.layout import LABEL_WIDTH, labelled, table, wrapped
from envusers.runs.page import Card, Table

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


def _table(block: Table | None, columns: Collection[str] = ()) -> Iterator[str]:
    if block and block.rows:
        yield from table(block.as_text(columns))


def _card(label: str, card: Card, *, ends_with_command: bool = False) -> Iterator[str]:
    yield labelled(label, f"{card.title[:1].upper()}{card.title[1:]}. {card.sentences[0]}")
    for number, (caption, text) in enumerate(card.quotes, 1):
        if ends_with_command and number == len(card.quotes):
            # A command is not wrapped, so that it can be copied.
            yield f"{' ' * LABEL_WIDTH}{caption}: {text}"
        else:
            yield labelled("", f"{caption}: {text}" if text else f"{caption}.")


def _latency(summary: Summary, detailed: bool) -> Iterator[str]:
    tools = blocks.slowest_tools(summary)
    shown = tools[: _SHOWN_TOOLS if detailed else 1]
    prefix = "  slowest: " if len(shown) == 1 < len(tools) else "  "
    # An episode that was admitted at once still records a queue wait of a few milliseconds.
    calls = blocks.operations_table(
        summary, {prefix + one_line(name, 32): n for name, n in shown}, 0 if detailed else 100
    )
    yield from _table(calls, [*blocks.BRIEF_COLUMNS, *["own delay p99", "clock"] * detailed])
    if detailed and len(tools) > len(shown):
        yield f"These are the {len(shown)} slowest of {len(tools)} tools."


def _hosts(summary: Summary, _detailed: bool) -> Iterator[str]:
    return _table(blocks.replicas_table(summary) or blocks.hosts_table(summary))


def _step_table(summary: Summary, detailed: bool) -> Iterator[str]:
    if detailed and (steps := summary["rl_steps"]):
        yield from _table(
            blocks.steps_table(steps[-_SHOWN_STEPS:]), ["wall", "ideal", "env cost", *steps[0]["split_s"]]
        )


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
    yield from (labelled(*fact) for fact in blocks.workload_facts(summary))
    for name, values in summary["measures"].items():
        yield labelled(
            "Measure", f"{name}: " + ", ".join(f"{key} {blocks.number(values[key])}" for key in ("mean", *_LATENCIES))
        )
    for name, counts in summary["labels"].items() if detailed else ():
        yield labelled("Label", f"{name} has {counted(len(counts), 'value')}: {blocks.common_values(counts)}")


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
    elif memory := peak_memory(server):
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
        card = blocks.failure_card(cause, summary)
        is_quoted = any(example["detail"] in quoted_as_errors for example in cause["examples"])
        yield from _card("Failure", replace(card, quotes=()) if is_quoted else card)
    if more := len(causes) - len(shown):
        yield labelled("", f"The report lists {counted(more, 'more cause')}.")


def _errors(summary: Summary, detailed: bool) -> Iterator[str]:
    groups = wording.group_errors([row for row in summary["errors"] if row["words"] != AS_IN_THE_LOG])
    shown = groups if detailed else groups[:_SHOWN_CAUSES]
    for group in shown:
        card = blocks.error_card(group, 1)
        yield from _card("Error", card, ends_with_command=bool(group[0]["override"]))
    if more := len(groups) - len(shown):
        yield labelled("", f"The report lists {counted(more, 'more error')}.")


def _repeat_command(summary: Summary, _detailed: bool) -> Iterator[str]:
    if card := blocks.repeat_card(summary):
        [(caption, command)] = card.quotes
        yield from (f"{caption}:", f"  {command}", *card.sentences)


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
