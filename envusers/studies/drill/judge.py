"""Says what the disruption of `envusers drill` cost, and whether any episode went on wrongly."""

from collections.abc import Iterator
from typing import Any, TypedDict

from envusers.core.findings import Finding, finding
from envusers.core.text import counted, duration, one_line
from envusers.studies.base import Conclusion
from envusers.studies.drill.drive import DrillData, DrillStep
from envusers.studies.drill.options import DrillOptions
from envusers.studies.drill.replies import Difference, ReplyComparison, compare


class DrillResult(TypedDict):
    """The study's own keys in `drill.json`. Those that were not measured are None."""

    disruption: str | None
    episodes_lost: int | None
    groups_lost: int | None
    recovery_s: float | None
    episodes_under_way: int | None
    episodes_wrong: int | None
    wrong_example: Difference | None
    step_s: float | None
    step_delay_s: float | None
    steps: list[dict[str, Any]]
    losses_s: list[float]
    """When each episode was lost, from the start of the disruption."""


def judge(options: DrillOptions, data: DrillData) -> Conclusion:
    steps = [*data.calm, *data.disturbed, *filter(None, [data.recovered])]
    result = DrillResult(
        disruption=None, episodes_lost=None, groups_lost=None, recovery_s=None, episodes_under_way=None,
        episodes_wrong=None, wrong_example=None, step_s=None, step_delay_s=None,
        steps=list(map(_row, steps)), losses_s=[],
    )  # fmt: skip
    disruption = data.disruption
    if not (disruption and (began_at := disruption.began_at) and data.disturbed and data.disturbed[0].episodes):
        failed = any(not (step.is_clean or step.stopped) for step in data.calm)
        headline = "The server failed before any disruption" if failed else "The drill was not played"
        return Conclusion(headline, [], [], result)
    first, calm = data.disturbed[0], data.calm[-1]
    lost = [(step, each) for step in data.disturbed for each in step.episodes if each["outcome"] == "failed"]
    losses_at = sorted(step.time_of(each["end_s"]) for step, each in lost)
    found = compare(
        data.calm[0].episodes,
        calm.episodes,
        [each for step in data.disturbed for each in step.episodes],
        data.recovered.episodes if data.recovered else [],
        began_at,
        options.ignore,
    )
    back_at = max(began_at, disruption.unanswered_until or 0, *losses_at)
    under_way = sum(first.time_of(e["start_s"]) <= began_at < first.time_of(e["end_s"]) for e in first.episodes)
    has_delay = not first.stopped and first.summary["episodes"]["ok"] > 0
    result |= {
        "disruption": disruption.what,
        "episodes_lost": len(lost),
        "groups_lost": len({(step.name, each["group"]) for step, each in lost}),
        "recovery_s": back_at - began_at if data.recovered else None,
        "episodes_under_way": under_way,
        "episodes_wrong": len(found.wrong) if found.compares_state or found.compares_returns or found.wrong else None,
        "wrong_example": next(iter(found.wrong), None),
        "step_s": calm.summary["wall_s"],
        "step_delay_s": max(0.0, first.summary["wall_s"] - calm.summary["wall_s"]) if has_delay else None,
        "losses_s": [at - began_at for at in losses_at],
    }
    findings = list(_findings(options, data, found, under_way))
    if found.wrong:
        headline = f"{counted(len(found.wrong), 'episode')} went on with lost state or a wrong reward"
    elif result["recovery_s"] is None:
        stayed_down = any(each["code"] == "not_recovered" for each in findings)
        headline = "The server did not recover" if stayed_down else "The drill did not reach its end"
    else:
        back = duration(result["recovery_s"] * 1000)
        headline = f"The disruption cost {counted(len(lost), 'episode')}, and the server was back after {back}"
        headline = headline if back_at > began_at else "No episode was lost, and the server never stopped answering"
    return Conclusion(headline, list(_sentences(result, data, found)), findings, result, list(_not_tested(found)))


def _row(step: DrillStep) -> dict[str, Any]:
    episodes = step.summary["episodes"]
    return {"run": step.name, "wall_s": step.summary["wall_s"], "ok": episodes["ok"], "failed": episodes["failed"]}


def _findings(options: DrillOptions, data: DrillData, found: ReplyComparison, under_way: int) -> Iterator[Finding]:
    assert data.disruption is not None
    if found.wrong:
        yield finding(
            "state_lost",
            f"After the disruption, {counted(len(found.wrong), 'episode')} ended without an error but got other "
            f"replies than before it, and {found.wrong_returns:,} got another return. {_describe(found.wrong[0])}",
            run=data.disturbed[0].name,
        )
    elif found.doubtful:
        yield finding(
            "drill_unclear",
            f"{counted(len(found.doubtful), 'episode')} got other replies after the disruption, which is too few to "
            f"rule out the env's own randomness. {_describe(found.doubtful[0])}",
            remedy="Give more --sessions, or --ignore the field if it may vary.",
        )
    if (error := data.disruption.error) and options.disrupt_command:
        yield finding("drill_unclear", f"The server may not have been disturbed: {error}.", remedy="See disrupt.log.")
    elif error:
        yield finding("not_recovered", f"The replica did not come back: {error}.")
    elif data.gave_up:
        after = f"{options.recovery_timeout:g} s after the disruption had ended"
        yield finding("not_recovered", f"The server still did not play an RL step without a loss {after}.")
    if not under_way:
        yield finding("drill_unclear", "The RL step had ended before the disruption began.")


def _describe(each: Difference) -> str:
    field, expected, found = (one_line(value, 80) for value in (each["field"], each["expected"], each["found"]))
    return f"In episode {each['episode']} at turn {each['turn']}, {field} was {found} in place of {expected}."


def _sentences(result: DrillResult, data: DrillData, found: ReplyComparison) -> Iterator[str]:
    first, *later = data.disturbed
    what, episodes, groups = str(result["disruption"]), first.summary["episodes"], first.summary["groups"]
    yield f"{what}, with {counted(result['episodes_under_way'] or 0, 'episode')} under way."
    if first.stopped:
        return
    of_groups = f", which spoiled {groups['damaged']:,} of {counted(groups['count'], 'group')}" if groups else ""
    yield f"That RL step lost {episodes['failed']:,} of {counted(episodes['started'], 'episode')}{of_groups}."
    took, usual = duration(first.summary["wall_s"] * 1000), duration((result["step_s"] or 0) * 1000)
    yield f"It took {took}, and the undisturbed step {usual}."
    if more := sum(step.summary["episodes"]["failed"] for step in later):
        yield f"The {counted(len(later), 'step')} that followed lost {more:,} more."
    if not (found.wrong or found.doubtful) and result["episodes_wrong"] is not None:
        yield "No episode went on with other replies than it had got without the disruption."


def _not_tested(found: ReplyComparison) -> Iterator[str]:
    if not found.compares_state:
        yield "Lost state would not have shown, because no repeatable field of the replies changes during an episode."
    if not (found.compares_returns or found.wrong_returns):
        yield "A lost reward would not have shown, because the returns are all 0 or vary by themselves."
