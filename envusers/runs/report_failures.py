"""The report's sections on failed episodes and on the errors that the server reported."""

from envusers.core.errors import Verdict
from envusers.core.failures import remedy_for
from envusers.core.results import ErrorRow, FailureRow
from envusers.core.text import counted
from envusers.runs import wording
from envusers.runs.load import SavedRun
from envusers.runs.page import Block, Card, Chart, Section
from envusers.runs.timeline import TIME_LABEL, Timeline

_QUOTED_ERRORS = 10
_TONES: dict[str, Verdict] = {"server": "fail", "unclear": "invalid", "agent": "info"}


def failures_section(run: SavedRun, timeline: Timeline) -> Section:
    causes: list[FailureRow] = run.summary["failure_rows"]
    blocks: list[Block] = [_card(cause, with_host=len(run.summary["hosts"]) > 1) for cause in causes]
    first = next((cause["examples"][0]["index"] for cause in causes if cause["examples"]), None)
    if first is not None and (command := wording.repeat_command(run.summary, first)):
        blocks.append(Card("To look into a failure", [], [("Play the episode again and print its calls", command)]))
    so_far = timeline.series(("run", "failed"), "failed", color="red")
    # If every failure came at one moment, the chart would only repeat what the card says.
    if len(set(filter(None, so_far.y))) > 1:
        blocks.append(Chart("Failed episodes so far", TIME_LABEL, "episodes", [so_far], wide=True))
    return Section("Failures", blocks)


def errors_section(run: SavedRun, _timeline: Timeline) -> Section:
    cards = [_error_card(group) for group in wording.group_errors(run.summary["errors"])]
    rule = "An error that is blamed on the server fails its episode. After any other, the episode goes on."
    return Section("Errors", [rule, *cards] if cards else [])


def _error_card(group: list[ErrorRow]) -> Card:
    first = group[0]
    quotes = [(f"{counted(each['count'], 'call')} to {each['tool'] or each['op']}", each["words"]) for each in group]
    if len(quotes) > _QUOTED_ERRORS:
        rest = sum(each["count"] for each in group[_QUOTED_ERRORS:])
        quotes[_QUOTED_ERRORS:] = [(f"{counted(rest, 'more call')} got similar words, which are in summary.json", "")]
    if first["override"]:
        quotes.append((wording.describe_override(first), first["override"]))
    return Card(wording.describe_errors(group), [first["why"]], quotes, _TONES[first["blamed"]])


def _card(cause: FailureRow, *, with_host: bool) -> Card:
    title = f"{cause['reason']} ({cause['kind']})"
    sentences = [f"{wording.describe_cause(cause)}.", remedy_for(cause["code"], cause["phase"])]
    quotes = [(wording.describe_example(each, with_host=with_host), each["detail"]) for each in cause["examples"]]
    if others := cause["count"] - sum(each["count"] for each in cause["examples"]):
        quotes.append((f"{counted(others, 'episode')} had other words, which are in episodes.jsonl", ""))
    return Card(title, sentences, quotes, "fail")
