"""A run as plain text: its plan, its progress and its summary."""

from collections.abc import Iterator, Sequence

from envusers.core.records import OUTCOMES
from envusers.core.results import CallSummary, RunDescription, Summary, TimeRow
from envusers.core.server_figures import PEAK_FIGURES
from envusers.core.text import amount, counted, duration, size
from envusers.core.warnings import RunWarning, verdict_in_words

_SHOWN_TOOLS = 12
_SHOWN_STEPS = 10
_SHOWN_VALUES = 8
_LATENCIES = ("p50", "p95", "p99", "max")


def format_plan(description: RunDescription, directory: object) -> str:
    lines = [f"envusers {description['name']}: {description['plan']}"]
    for user in description["users"]:
        lines.append(f"  {user['name']}: {user['plan']}, on {', '.join(user['hosts'])}")
    if thresholds := description["settings"]["threshold"]:
        lines.append(f"  thresholds: {', '.join(thresholds)}")
    lines.append(f"  seed {description['seed']}, results in {directory}")
    return "\n".join(lines)


def format_progress(row: TimeRow) -> str:
    episodes, server = row["episodes"], row["server"]
    ended = sum(episodes.values()) - episodes["started"]
    parts = [
        f"episodes {ended:,}/{episodes['started']:,}"
        + (f" ({episodes['failed']:,} failed)" if episodes["failed"] else ""),
        f"resets {row['resets']:,}",
        f"turns {row['turns']:,}/{row['turns_planned']:,}",
        f"in flight {row['in_flight']:,}",
        f"sessions {row['sessions']:,}",
    ]
    remote = [f"{name} {server[name]:,}" for name in ("sessions", "children") if server.get(name) is not None]
    if server.get("cpu_percent") is not None:
        remote.append(f"CPU {server['cpu_percent']:.0f}%")
    if memory := server.get("pss_bytes") or server.get("rss_bytes"):
        remote.append(f"memory {size(memory)}")
    return f"{row['t_s']:5.0f} s  " + ", ".join(parts) + (f" | server {', '.join(remote)}" if remote else "")


def format_summary(summary: Summary) -> str:
    sections = (_totals, _latency, _hosts, _steps, _resources, _failures, _verdict)
    return "\n\n".join(text for section in sections if (text := "\n".join(section(summary))))


def table(rows: Sequence[Sequence[str]], left: int = 1) -> Iterator[str]:
    """Aligned lines. The first `left` columns are text, and the rest figures."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (
            cell.ljust(width) if i < left else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        yield "  ".join(cells).rstrip()


def _totals(summary: Summary) -> Iterator[str]:
    episodes, rates, turns = summary["episodes"], summary["rates"], summary["turns"]
    outcomes = ", ".join(f"{episodes[outcome]:,} {outcome}" for outcome in OUTCOMES)
    yield f"Episodes   {episodes['started']:,} started: {outcomes}, in {duration(summary['wall_s'] * 1000)}"
    if (bound := rates["fail_ratio_ruled_out"]) is not None:
        yield f"           no failure rules out a failure rate above {bound * 100:.2g}%, at 95% confidence"
    yield f"Sessions   {summary['sessions']['peak']:,} open at once"
    pace = f", {turns['per_second']:,.1f} a second" if turns["per_second"] else ""
    yield f"Turns      {turns['count']:,}{pace}; {counted(summary['agent_errors'] or 0, 'agent error')}"
    if summary["reward"]["mean"] is not None:
        yield f"Reward     mean return {summary['reward']['mean']:.4g}"
    if groups := summary["groups"]:
        yield f"Groups     {groups['damaged']:,} of {groups['count']:,} damaged by a failure"
    if arrivals := summary["arrivals"]:
        yield (
            f"Arrivals   {arrivals['offered']:,} offered, {arrivals['missed']:,} missed for want of a free user "
            f"({arrivals['never_started']:,} never started); wait p99 {duration(arrivals['late_ms']['p99'])}"
        )
    if rates["effective_concurrency"] is not None:
        yield f"Waits      effective concurrency {rates['effective_concurrency']:,.1f}"
    for name, values in summary["measures"].items():
        yield f"Measure    {name}: " + ", ".join(f"{key} {values[key]:.4g}" for key in ("mean", *_LATENCIES))
    for name, counts in summary["labels"].items():
        shown = sorted(counts.items(), key=lambda item: -item[1])[:_SHOWN_VALUES]
        more = ", ..." if len(counts) > len(shown) else ""
        yield f"Sessions   by {name} ({len(counts):,}): " + ", ".join(f"{value}: {n:,}" for value, n in shown) + more


def _call_row(name: str, calls: CallSummary) -> list[str]:
    latencies = [duration(calls["ms"][key]) for key in _LATENCIES]
    clock = f"{calls['by_timer']:,} by timer" if calls["clock"] == "mixed" else calls["clock"] or "-"
    return [
        name,
        f"{calls['count']:,}",
        f"{calls['failed']:,}",
        *latencies,
        duration(calls["generator_delay_ms"]["p99"]),
        clock,
    ]


def _latency(summary: Summary) -> Iterator[str]:
    tools = sorted(summary["tools"].items(), key=lambda item: -(item[1]["ms"]["p95"] or 0))
    rows = [["Operation", "count", "failed", *_LATENCIES, "own delay p99", "clock"]]
    for op, calls in summary["ops"].items():
        rows.append(_call_row(op, calls))
        if op == "tool_call":
            rows += [_call_row(f"  {name[:32]}", calls) for name, calls in tools[:_SHOWN_TOOLS]]
    for name, ms in (("(queue wait)", summary["queue"]["ms"]), ("(whole episode)", summary["episode"]["ms"])):
        if ms["max"] is not None:
            rows.append([name, "", "", *(duration(ms[stat]) for stat in _LATENCIES), "", ""])
    if len(rows) > 1:
        yield from table(rows)
    if len(tools) > _SHOWN_TOOLS:
        yield f"These are the {_SHOWN_TOOLS} slowest of {len(tools)} tools."


def _hosts(summary: Summary) -> Iterator[str]:
    if len(summary["hosts"]) > 1:
        rows = [["Host", "ok", "failed", "reset p95", "turn p95"]]
        for host, figures in summary["hosts"].items():
            ops, episodes = figures["ops"], figures["episodes"]
            p95 = [
                calls["ms"]["p95"] if calls else None
                for calls in (ops.get("reset"), ops.get("tool_call") or ops.get("step"))
            ]
            rows.append([host, f"{episodes['ok']:,}", f"{episodes['failed']:,}", *map(duration, p95)])
        yield from table(rows)


def _steps(summary: Summary) -> Iterator[str]:
    steps, cost = summary["rl_steps"], summary["step_cost"]
    if not steps:
        return
    parts = list(steps[0]["split_s"])
    rows = [["RL step", "wall", "ideal", "env cost", *parts]]
    for step in steps[-_SHOWN_STEPS:]:
        seconds = [step["wall_s"], step["ideal_s"], step["env_cost_s"], *step["split_s"].values()]
        rows.append([str(step["step"]), *(duration(value * 1000) for value in seconds)])
    yield from table(rows)
    worst = max(steps, key=lambda step: step["env_cost_s"])
    holder = worst["held_by"]
    held = f"Step {worst['step']} was held by episode {holder['index']}" + (
        f" ({holder['scenario']})" if holder["scenario"] else ""
    )
    if call := holder["slowest"]:
        held += f"; its slowest call was {call['tool'] or call['op']} at turn {call['turn']}, {duration(call['ms'])}"
    yield held + "."
    per_step = duration(cost["env_cost_mean_s"] * 1000)
    line = f"The env costs {per_step} a step, {(cost['overhead'] or 0):.1%} of the wall time"
    if cost["gpus"]:
        hours = cost["idle_gpu_hours_per_1000_steps"]
        line += f": {hours:,.1f} idle GPU-hours per 1,000 steps on {counted(cost['gpus'], 'GPU')}"
    yield line + "."


def _resources(summary: Summary) -> Iterator[str]:
    server, generator = summary["server"], summary["generator"]
    peaks = [
        f"{figure.label} {amount(server[key], figure.unit)}"
        for key, figure in PEAK_FIGURES.items()
        if not figure.of_machine and server.get(key) is not None
    ]
    if peaks:
        yield f"Server     peak {'; '.join(peaks)}"
    yield (
        f"Generator  lag p99 {duration(generator['lag_p99_ms'])}, CPU {generator['cpu_s']:.1f} s, "
        f"RSS {size(generator['rss_peak_bytes'])}, {counted(len(generator['workers']), 'worker')}"
    )


def _failures(summary: Summary) -> Iterator[str]:
    if listed := summary["failed_episodes"]:
        yield f"Failed episodes ({len(listed)} shown):"
    for episode in listed:
        scenario = f" ({episode['scenario']})" if episode["scenario"] else ""
        words = f": {episode['detail']}" if episode["detail"] else ""
        place = f"episode {episode['index']}{scenario} in {episode['phase']}, turn {episode['turn']}"
        yield f"  {place}, {episode['kind']}: {episode['reason']}{words}"


def _verdict(summary: Summary) -> Iterator[str]:
    for note in summary["notes"]:
        yield f"Note: {note}"
    for threshold in summary["thresholds"]:
        yield f"{'ok    ' if threshold['passed'] else 'FAILED'} {threshold['threshold']} ({threshold['shown']})"
    yield from verdict_lines(summary["verdict"], summary["reasons"], summary.get("warnings", []))


def verdict_lines(verdict: str, reasons: Sequence[str], warnings: Sequence[RunWarning]) -> Iterator[str]:
    yield f"Verdict: {verdict_in_words(verdict, warnings)}"
    yield from (f"  {reason}" for reason in reasons)
    yield from (f"  Warning ({each['code']}): {each['message']}" for each in warnings)
