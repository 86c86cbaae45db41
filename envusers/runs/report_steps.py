"""The report's section on RL steps: what the env cost them, and which episode held each."""

from collections.abc import Sequence

from envusers.core.results import Figures, StepSummary
from envusers.core.text import counted, duration
from envusers.runs.load import SavedRun
from envusers.runs.page import Block, Chart, Choice, Color, Section, Series, Table
from envusers.runs.report_latency import TIME_LABEL
from envusers.runs.waterfall import Waterfall

_DETAILED_STEPS = 12
_CHARTED_STEPS = 100
_COLORS: dict[str, Color] = {
    "queue": "grey",
    "connect": "teal",
    "reset": "orange",
    "turns": "blue",
    "verify": "purple",
    "done": "green",
    "think": "olive",
    "generator": "brown",
}
_SPLIT_NOTE = (
    "The parts add up to wall less ideal. Think is negative when the env made a short episode the last. "
    "Generator is the tester's own delay, and no cost of the env."
)


def steps_section(run: SavedRun) -> Section:
    if run.description["shape"] == "pool":
        waterfall = Waterfall()
        for episode in run.episodes():
            waterfall.add(episode)
        return Section("Episodes", [waterfall.chart("Episodes of the pool", TIME_LABEL, 0.0)])
    steps = run.summary["rl_steps"]
    detailed = _worth_detail(steps)
    waterfalls = _waterfalls(run, detailed)
    blocks: list[Block] = [Choice("Waterfall of", waterfalls)] if len(waterfalls) > 1 else [*waterfalls]
    if not steps:
        return Section("RL steps", ["No step is known to have ended, so the cost of one is not measured.", *blocks])
    which = f"The first, the last and the costliest of {len(steps):,} steps" if len(detailed) < len(steps) else ""
    table = Table(
        ["Step", "wall", "ideal", "env cost", *steps[0]["split_s"], "failed", "straggler"],
        [_row(step) for step in detailed],
        which,
    )
    return Section("RL steps", [_cost(run.summary["step_cost"]), *blocks, *_cost_charts(steps), table])


def _cost_s(step: StepSummary) -> float:
    return step["env_cost_s"]


def _worth_detail(steps: Sequence[StepSummary]) -> list[StepSummary]:
    costliest = sorted(steps[1:-1], key=_cost_s)[2 - _DETAILED_STEPS :]
    chosen = {step["step"]: step for step in (*steps[:1], *costliest, *steps[-1:])}
    return [chosen[number] for number in sorted(chosen)]


def _waterfalls(run: SavedRun, steps: Sequence[StepSummary]) -> list[Chart]:
    """The costliest step first. A last step that has no entry in the summary comes at the end."""
    waterfalls = {step["step"]: Waterfall(step["held_by"]["index"]) for step in steps}
    last = latest = steps[-1]["step"] if steps else 0
    unfinished = Waterfall()
    for episode in run.episodes():
        number = episode["step"]
        if number in waterfalls:
            waterfalls[number].add(episode)
        elif number > last:
            if number > latest:
                latest, unfinished = number, Waterfall()
            unfinished.add(episode)
    label = "seconds into the step"
    charts = [
        waterfalls[step["step"]].chart(
            f"Step {step['step']}: the env cost {duration(_cost_s(step) * 1000)}", label, step["start_s"]
        )
        for step in sorted(steps, key=_cost_s, reverse=True)
    ]
    return [*charts, unfinished.chart(f"Step {latest}, cut short", label)] if unfinished.count else charts


def _cost(cost: Figures) -> str:
    wall, ideal, env = (duration(cost[f"{name}_mean_s"] * 1000) for name in ("wall", "ideal", "env_cost"))
    words = f"A step takes {wall} on average, and would take {ideal} against an instant env. The env costs {env}"
    if cost["gpus"]:
        hours = cost["idle_gpu_hours_per_1000_steps"]
        words += f", which is {hours:,.1f} idle GPU-hours per 1,000 steps on {counted(cost['gpus'], 'GPU')}"
    return words + "."


def _cost_charts(steps: Sequence[StepSummary]) -> list[Chart]:
    title = "Where the time beyond the ideal went"
    if len(steps) == 1:
        split = steps[0]["split_s"]
        bars = Series("step", list(split), [seconds * 1000 for seconds in split.values()], "bar")
        return [Chart(title, "", "ms", [bars], note=_SPLIT_NOTE)]
    stride = -(-len(steps) // _CHARTED_STEPS)
    shown = [max(steps[i : i + stride], key=_cost_s) for i in range(0, len(steps), stride)]
    label = "step" if stride == 1 else f"the costliest of every {stride} steps"
    names = [str(step["step"]) for step in shown]
    parts = [
        Series(part, names, [round(step["split_s"][part] * 1000, 3) for step in shown], "bar", color)
        for part, color in _COLORS.items()
        if any(step["split_s"][part] for step in shown)
    ]
    lengths = [
        Series("wall", names, [step["wall_s"] for step in shown]),
        Series("ideal", names, [step["ideal_s"] for step in shown], "dashed"),
    ]
    return [
        Chart(title, label, "ms", parts, note=_SPLIT_NOTE, stacked=True),
        Chart("Length of each step", label, "seconds", lengths),
    ]


def _row(step: StepSummary) -> list[str]:
    seconds = [step["wall_s"], step["ideal_s"], step["env_cost_s"], *step["split_s"].values()]
    times = [duration(value * 1000) for value in seconds]
    return [str(step["step"]), *times, f"{step['failed']:,}", f"episode {step['held_by']['index']}"]
