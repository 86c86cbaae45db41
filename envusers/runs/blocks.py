"""The tables and cards of a run, which the console, the report, the web tabs and a notebook all show."""

from collections.abc import Iterator, Mapping, Sequence

from envusers.core.errors import Verdict
from envusers.core.failures import remedy_for
from envusers.core.records import OUTCOMES, turn_operations
from envusers.core.results import CallSummary, ErrorRow, FailureRow, Statistics, StepSummary, Summary
from envusers.core.text import counted, duration, elapsed, size
from envusers.runs import wording
from envusers.runs.page import Card, Table, Tiles

NOT_MEASURED = "not measured"
BRIEF_COLUMNS = ("count", "failed", "p50", "p95", "p99", "max")
"""The columns of a table of calls that fit a console."""

_STATISTICS = ("p50", "p90", "p95", "p99", "max")
_QUOTED_ERRORS = 10
_SHOWN_VALUES = 8
_TONES: dict[str, Verdict] = {"server": "fail", "unclear": "invalid", "agent": "info"}
_KINDS_OF_ONE_EPISODE = ("server_error", "protocol", "reset_failed", "user_error")
"""The other kinds of failure come from load or from the network, so an episode that is played alone seldom has them."""


def tiles(summary: Summary) -> Tiles:
    episodes, turns, server, ops = summary["episodes"], summary["turns"], summary["server"], summary["ops"]
    figures = [
        ("Episodes", f"{episodes['started']:,}", wording.describe_outcomes(episodes)),
        ("Sessions at once", f"{summary['sessions']['peak']:,}", f"in a run of {elapsed(summary['wall_s'])}"),
        ("Turns", f"{turns['count']:,}", f"{turns['per_second']:,.1f} a second" if turns["per_second"] else ""),
    ]
    for op in ("reset", *turn_operations(ops)):
        if op in ops and (ms := ops[op]["ms"])["p95"] is not None:
            figures.append((f"{op} p95", duration(ms["p95"]), f"median {duration(ms['p50'])}"))
    if cost := summary["step_cost"]:
        share = f"{cost['overhead'] or 0:.1%} of the step"
        figures.append(("Env cost per step", duration(cost["env_cost_mean_s"] * 1000), share))
    kind = next((kind for kind in ("pss", "rss") if server[f"{kind}_peak_bytes"]), None)
    memory = (size(server[f"{kind}_peak_bytes"]), f"peak {kind.upper()}") if kind else ("-", NOT_MEASURED)
    return Tiles([*figures, ("Server memory", *memory)])


def calls_table(subject: str, calls_by_name: Mapping[str, CallSummary], title: str = "") -> Table:
    header = [subject, "count", "failed", "agent errors", *_STATISTICS, "own delay p99", "mean reply", "clock"]
    rows = [
        [
            name,
            f"{calls['count']:,}" + (f" ({calls['unanswered']:,} unanswered)" if calls["unanswered"] else ""),
            f"{calls['failed']:,}",
            f"{calls['agent_errors']:,}",
            *_latencies(calls["ms"]),
            duration(calls["generator_delay_ms"]["p99"]),
            size(calls["reply_bytes"]["mean"]),
            f"kernel, {calls['by_timer']:,} by timer" if calls["clock"] == "mixed" else calls["clock"],
        ]
        for name, calls in calls_by_name.items()
    ]
    return Table(header, rows, title)


def operations_table(summary: Summary, tools: Mapping[str, CallSummary] = {}, shortest_wait_ms: float = 0) -> Table:
    """The rows of `tools` follow that of `tool_call`. A queue in which nobody waited this long is left out."""
    calls: dict[str, CallSummary] = {}
    for op, figures in summary["ops"].items():
        calls |= {op: figures, **(tools if op == "tool_call" else {})}
    table = calls_table("Operation", calls)
    others = (
        ("(queue wait)", summary["queue"]["ms"], shortest_wait_ms),
        ("(whole episode)", summary["episode"]["ms"], 0),
    )
    waits = [
        [name, "", "", "", *_latencies(ms), "", "", ""]
        for name, ms, least_ms in others
        if ms["max"] is not None and ms["max"] >= least_ms
    ]
    return Table(table.header, [*table.rows, *waits])


def slowest_tools(summary: Summary) -> list[tuple[str, CallSummary]]:
    return sorted(summary["tools"].items(), key=lambda item: -(item[1]["ms"]["p95"] or 0))


def _latencies(ms: Statistics) -> list[str]:
    return [duration(ms[statistic]) for statistic in _STATISTICS]


def replicas_table(summary: Summary) -> Table | None:
    """Returns None unless several replicas were told apart."""
    rows = [
        [
            each["name"],
            *("-" if n is None else f"{n:,}" for n in (each["episodes"], each["failed"], each["sessions_peak"])),
            *(duration(each["turn_p50_ms"]), duration(each["turn_p99_ms"]), size(each["memory_bytes"])),
        ]
        for each in summary["by_replica"]
    ]
    header = ["Replica", "episodes", "failed", "sessions", "turn p50", "turn p99", "memory"]
    return Table(header, rows) if len(rows) > 1 else None


def hosts_table(summary: Summary) -> Table | None:
    """Returns None unless there are several hosts."""
    rows = []
    for host, figures in summary["hosts"].items():
        ops = figures["ops"]
        p95 = [ops[op]["ms"]["p95"] if op in ops else None for op in ("reset", *turn_operations(ops), "")[:2]]
        rows.append([host, *(f"{figures['episodes'][outcome]:,}" for outcome in OUTCOMES), *map(duration, p95)])
    return Table(["Host", *OUTCOMES, "reset p95", "turn p95"], rows) if len(rows) > 1 else None


def steps_table(steps: Sequence[StepSummary], title: str = "") -> Table:
    def row(step: StepSummary) -> list[str]:
        seconds = [step["wall_s"], step["ideal_s"], step["env_cost_s"], *step["split_s"].values()]
        times = [duration(value * 1000) for value in seconds]
        reward, last = number(step["reward_mean"]), f"episode {step['held_by']['index']}"
        return [str(step["step"]), *times, f"{step['failed']:,}", reward, last]

    header = ["RL step", "wall", "ideal", "env cost", *steps[0]["split_s"], "failed", "mean return", "waited for"]
    return Table(header, list(map(row, steps)), title)


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def workload_facts(summary: Summary) -> Iterator[tuple[str, str]]:
    """Yield a label and a sentence for each thing that only some workloads have."""
    if summary["groups"]:
        yield "Groups", wording.describe_groups(summary)
    if arrivals := summary["arrivals"]:
        yield "Arrivals", wording.describe_arrivals(arrivals)
    if (concurrency := summary["rates"]["effective_concurrency"]) is not None:
        yield "Waits", f"The server served {concurrency:,.1f} waits at once, on average."


def common_values(counts: Mapping[str, int]) -> str:
    """List the commonest values of a label."""
    shown = sorted(counts.items(), key=lambda item: -item[1])[:_SHOWN_VALUES]
    words = ", ".join(f"{value} (in {counted(count, 'episode')})" for value, count in shown)
    return words + ", ..." * (len(shown) < len(counts))


def failure_card(cause: FailureRow, summary: Summary) -> Card:
    sentences = [f"{wording.describe_cause(cause)}.", remedy_for(cause["code"], cause["phase"])]
    with_host, examples = len(summary["hosts"]) > 1, cause["examples"]
    quotes = [(wording.describe_example(each, with_host=with_host), each["detail"]) for each in examples]
    if examples and (others := cause["count"] - sum(each["count"] for each in examples)):
        quotes.append((f"{counted(others, 'episode')} had other words, which are in episodes.jsonl", ""))
    return Card(f"{cause['reason']} ({cause['kind']})", sentences, quotes, "fail")


def error_card(group: Sequence[ErrorRow], most_quotes: int = _QUOTED_ERRORS) -> Card:
    """The last quotation is the option that reverses the blame, if there is one."""
    first = group[0]
    quotes = [(f"{counted(each['count'], 'call')} to {each['tool'] or each['op']}", each["words"]) for each in group]
    if len(quotes) > most_quotes:
        rest = sum(each["count"] for each in group[most_quotes:])
        quotes[most_quotes:] = [(f"{counted(rest, 'more call')} got similar words, which are in summary.json", "")]
    if first["override"]:
        quotes.append((wording.describe_override(first), first["override"]))
    return Card(wording.describe_errors(group), [first["why"]], quotes, _TONES[first["blamed"]])


def repeat_card(summary: Summary) -> Card | None:
    """Returns None unless an episode failed in a way that it may fail in alone."""
    causes = (cause for cause in summary["failure_rows"] if cause["kind"] in _KINDS_OF_ONE_EPISODE)
    example = next((each for cause in causes for each in cause["examples"]), None)
    if example is None or not summary["episode_command"]:
        return None
    command = f"{summary['episode_command']} --only-episode {example['index']}"
    caveat = "If the episode passes alone, the cause is load, chance or an earlier episode."
    return Card("To look into a failure", [caveat], [("Play one failed episode again and print its calls", command)])
