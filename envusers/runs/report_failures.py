"""The report's sections on failed episodes and on the errors that the server reported."""

from envusers.runs import wording
from envusers.runs.blocks import error_card, failure_card, repeat_card
from envusers.runs.load import SavedRun
from envusers.runs.page import Block, Chart, Section
from envusers.runs.timeline import TIME_LABEL, Timeline


def failures_section(run: SavedRun, timeline: Timeline) -> Section:
    blocks: list[Block] = [failure_card(cause, run.summary) for cause in run.summary["failure_rows"]]
    blocks += filter(None, [repeat_card(run.summary)])
    so_far = timeline.series(("run", "failed"), "failed", color="red")
    # If every failure came at one moment, the chart would only repeat what the card says.
    if len(set(filter(None, so_far.y))) > 1:
        blocks.append(Chart("Failed episodes so far", TIME_LABEL, "episodes", [so_far], wide=True))
    return Section("Failures", blocks)


def errors_section(run: SavedRun, _timeline: Timeline) -> Section:
    cards = [error_card(group) for group in wording.group_errors(run.summary["errors"])]
    rule = "An error that is blamed on the server fails its episode. After any other, the episode goes on."
    return Section("Errors", [rule, *cards] if cards else [])
