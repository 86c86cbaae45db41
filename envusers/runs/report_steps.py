"""The report's section on RL steps: how much time the env added to each, and which episode each waited for."""

from collections.abc import Sequence

from envusers.core.results import StepSummary
from envusers.core.text import duration
from envusers.runs.blocks import steps_table
from envusers.runs.load import SavedRun
from envusers.runs.page import Block, Chart, Choice, Color, Section, Series
from envusers.runs.timeline import TIME_LABEL, Timeline
from envusers.runs.waterfall import Waterfall
from envusers.runs.wording import describe_step_cost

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
    "The parts add up to the time that the step took beyond its ideal. Think is negative if a slow env made an episode "
    "with little think time end last. Generator is delay in the load generator, and is not counted against the env."
)


def steps_section(run: SavedRun, _timeline: Timeline) -> Section:
    if run.description["shape"] == "pool":
        waterfall = Waterfall()
        for episode in run.episodes():
            waterfall.add(episode)
        return Section("Episodes", [waterfall.chart("Episodes of the pool", TIME_LABEL, 0.0)])
    steps = run.summary["rl_steps"]
    detailed = _steps_to_detail(steps)
    waterfalls = _waterfalls(run, detailed)
    blocks: list[Block] = [Choice("Waterfall of", waterfalls)] if len(waterfalls) > 1 else [*waterfalls]
    if not (cost := run.summary["step_cost"]):
        return Section("RL steps", ["No RL step was played to its end, so its cost was not measured.", *blocks])
    which = f"The first, the last and the costliest of {len(steps):,} steps" if len(detailed) < len(steps) else ""
    return Section("RL steps", [describe_step_cost(cost), *blocks, *_cost_charts(steps), steps_table(detailed, which)])


def _cost_s(step: StepSummary) -> float:
    return step["env_cost_s"]


def _steps_to_detail(steps: Sequence[StepSummary]) -> list[StepSummary]:
    costliest = sorted(steps[1:-1], key=_cost_s)[2 - _DETAILED_STEPS :]
    chosen = {step["step"]: step for step in (*steps[:1], *costliest, *steps[-1:])}
    return [chosen[number] for number in sorted(chosen)]


def _waterfalls(run: SavedRun, steps: Sequence[StepSummary]) -> list[Chart]:
    """Return a chart for each step, the costliest first. A step that did not end is added at the end."""
    waterfalls = {step["step"]: Waterfall(step["held_by"]["index"]) for step in steps}
    last = latest = steps[-1]["step"] if steps else 0
    unfinished = Waterfall()
    for episode in run.episodes():
        number = episode["step"] or 0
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


def _cost_charts(steps: Sequence[StepSummary]) -> list[Chart]:
    title = "Where the extra time went"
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
    charts = [
        Chart(title, label, "ms", parts, note=_SPLIT_NOTE, stacked=True),
        Chart("Length of each step", label, "seconds", lengths),
    ]
    returns = [step["reward_mean"] for step in shown]
    if any(mean is not None for mean in returns):
        charts.append(Chart("Return by RL step", label, "mean return", [Series("return", names, returns)]))
    return charts
