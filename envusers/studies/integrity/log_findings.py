"""What `envusers integrity` says about the rewards of the log."""

from collections.abc import Iterator, Sequence
from typing import Any

from envusers.analysis.replay import (
    LISTED_MISMATCHES,
    ReplayTotals,
    describe_mismatch,
    mismatch_in_words,
    reranking_in_words,
    reward_in_words,
    same_reward,
)
from envusers.core.findings import Finding, finding
from envusers.core.results import ReplaySummary
from envusers.core.text import counted
from envusers.studies.integrity.drive import IntegrityData
from envusers.studies.integrity.returns import Returns, differs_from_log, earned_less, logged_reward
from envusers.studies.integrity.trace import Trace


def allows_differences(data: IntegrityData) -> bool:
    """With a threshold on the differences from the log, the user has said how many there may be."""
    thresholds = data.under_load["thresholds"] if data.under_load else []
    return any(threshold["metric"].startswith(("replay.mismatch", "replay.lost")) for threshold in thresholds)


def _totals(data: IntegrityData) -> ReplaySummary:
    return (data.under_load and data.under_load["replay"]) or ReplayTotals().summarise()


def log_details(data: IntegrityData, returns: Returns) -> dict[str, Any]:
    """The key `replay` of the result file."""
    kinds = {
        "differs_under_load": returns.under_load,
        "differs_alone_too": returns.alone_too,
        "varies_alone": [
            play for play in data.loaded if play["script"] in returns.unrepeatable and differs_from_log(play)
        ],
    }
    examples = {
        kind: [
            {**describe_mismatch(play["index"], play["replay"]), "alone_reward": returns.alone[script]}
            for script, play in list({play["script"]: play for play in plays}.items())[:LISTED_MISMATCHES]
            if play["replay"]
        ]
        for kind, plays in kinds.items()
    }
    return {**_totals(data), **{kind: len(plays) for kind, plays in kinds.items()}, "examples": examples}


def log_findings(data: IntegrityData, returns: Returns) -> Iterator[Finding]:
    plays, totals = [*data.loaded, *data.alone], _totals(data)
    compared = [play for play in plays if logged_reward(play) is not None]
    of_all = f"of the {counted(len({play['script'] for play in compared}), 'logged episode')} that were played"
    if any(map(earned_less, plays)) and not allows_differences(data):
        if all(play["reward"] is None for play in compared):
            yield finding(
                "rewards_lost",
                f"The server gave no reward at all, although {_scripts(filter(earned_less, plays)):,} {of_all} earned "
                "one in the log.",
                severity="invalid",
                remedy="If a verifier must be called, add --verify. If the trainer computes the rewards itself, add "
                "--waive rewards_lost.",
            )
        elif returns.lost:
            yield _lost(returns, of_all, totals)
        elif _most_earners_vary(data, returns):
            yield finding(
                "rewards_lost",
                f"{_scripts(filter(earned_less, plays)):,} {of_all} earned less than their log, but most do not repeat "
                "even alone, so the env may just be random.",
                severity="invalid",
                remedy="Log the seed of each reset, if the env takes one, or --ignore a field that is meant to vary. "
                "If the rewards are random by design, add --waive rewards_lost.",
            )
            return
    elif differing := [play for play in plays if differs_from_log(play) and play["script"] not in returns.unrepeatable]:
        message = (
            f"{_scripts(differing):,} {of_all} got another reward than the log has. {_example(differing[0], returns)}"
        )
        remedy = "Check that the tasks and the server are those of the log, or name its reward with --reward-field."
        yield finding("reward_differs_from_log", message, remedy=remedy)
    if left_out := [play for play in compared if play["script"] in returns.unrepeatable]:
        first = left_out[0]["replay"]
        assert first is not None
        yield finding(
            "episodes_unrepeatable",
            f"{_scripts(left_out):,} {of_all} do not repeat even alone, so their rewards were left out. The first is "
            f"{first['file']}, line {first['line']}.",
        )


def _scripts(plays: Iterator[Trace] | Sequence[Trace]) -> int:
    return len({play["script"] for play in plays})


def _lost(returns: Returns, of_all: str, totals: ReplaySummary) -> Finding:
    lost = {play["script"]: play for play in reversed(returns.lost)}
    alone_too = [
        play
        for script, play in lost.items()
        if script in returns.alone and not same_reward(returns.alone[script], logged_reward(play))
    ]
    also = f", {len(alone_too):,} of them alone too" if alone_too else ""
    example = _example((alone_too or list(lost.values()))[-1], returns)
    message = f"{len(lost):,} {of_all} earned less than their log{also}. {reranking_in_words(totals)}".rstrip()
    remedy = (
        "Look for a verifier that turns its own errors into 0. If the log's reward includes a judge or a format score, "
        "name the server's own with --reward-field, or allow a share with a threshold on replay.lost_ratio."
    )
    return finding("rewards_lost", f"{message} {example}", remedy=remedy, count=len(lost))


def _example(play: Trace, returns: Returns) -> str:
    assert play["replay"] is not None
    words = mismatch_in_words(describe_mismatch(play["index"], play["replay"]))
    if play["script"] in returns.alone:
        words += f" Alone it got {reward_in_words(returns.alone[play['script']])}."
    return words


def _most_earners_vary(data: IntegrityData, returns: Returns) -> bool:
    """Only the sample was chosen without looking at the results, so only it shows how common that is."""
    earners = {play["script"] for play in data.alone if play["group"] in data.sample and logged_reward(play)}
    return 2 * len(earners & returns.unrepeatable) > len(earners) or not earners
