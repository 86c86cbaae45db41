"""The part `step`: a few RL steps of whole episodes, with all of the sessions."""

from dataclasses import dataclass, field

from envusers.core.results import Summary
from envusers.core.text import counted
from envusers.studies.base import Conclusion, StudyData
from envusers.studies.capacity.limit import timeout_advice
from envusers.studies.context import Context, is_about_server
from envusers.studies.preflight.plan import StepPlan
from envusers.studies.preflight.results import StepCost, part_study


@dataclass
class StepData(StudyData):
    users: int = 1
    plan: StepPlan = field(default_factory=lambda: StepPlan(1, None))
    run: Summary | None = None


def _drive(context: Context, data: StepData) -> None:
    spec = context.spec if data.plan.think_max_s is None else context.spec.thinking(0, data.plan.think_max_s)
    context.say(f"Playing {counted(data.plan.steps, 'RL step')} of {counted(data.users, 'user')}")
    spec = spec.changed(users=data.users, rl_steps=data.plan.steps)
    data.run = context.play("run", spec, keep=is_about_server, label="the RL steps").summary


def judge(data: StepData) -> Conclusion:
    if (run := data.run) is None:
        return Conclusion("No RL step was played", [], [], {"step_cost": None, "timeouts": None})
    episodes, not_tested = run["episodes"], [note for note in run["notes"] if note.startswith("Not tested: ")]
    not_tested = [note.removeprefix("Not tested: ") for note in not_tested]
    if "list_tools" in run["ops"] and "verify" not in run["ops"]:
        not_tested.append("No episode called a verifier. If the env has a verify tool, add --verify.")
    cost = _step_cost(run, data.plan)
    return Conclusion(
        f"{episodes['ok']:,} of {counted(episodes['started'], 'episode')} were ok",
        [],
        [],
        {"step_cost": cost, "timeouts": timeout_advice(run), "runs": ["run"]},
        not_tested,
        is_complete=cost is not None,
    )


def _step_cost(run: Summary, plan: StepPlan) -> StepCost | None:
    # A failed episode ends early, so a step that has many of them seems cheaper than it is.
    cost, episodes = run["step_cost"], run["episodes"]
    if not cost or run["verdict"] == "invalid" or 2 * episodes["failed"] > episodes["started"]:
        return None
    return {
        "sessions": run["rl_steps"][0]["episodes"],
        "steps": len(run["rl_steps"]),
        "env_cost_s": cost["env_cost_mean_s"],
        "wall_s": cost["wall_mean_s"],
        "think_shortened": plan.think_max_s is not None,
        "idle_gpu_hours_per_1000_steps": cost["idle_gpu_hours_per_1000_steps"],
    }


STEP = part_study("step", StepData, _drive, judge)
