"""Gives the verdict, the sentences and the report of `envusers integrity --replay`."""

from collections.abc import Iterator, Mapping
from typing import Any

from envusers.analysis.replay import (
    LISTED_MISMATCHES,
    ReplayTotals,
    describe_mismatch,
    mismatch_in_words,
    reranking_in_words,
    reward_in_words,
)
from envusers.core.errors import Verdict
from envusers.core.findings import finding
from envusers.core.results import ReplaySummary
from envusers.core.text import counted
from envusers.runs.page import Section, Table, Tiles
from envusers.studies.base import Conclusion
from envusers.studies.integrity.replay_compare import Play, ReplayComparison, ReplayRuns, compare_with_alone

_TITLES = {
    "differs_under_load": "Differs under load",
    "differs_alone_too": "Differs alone too",
    "varies_alone": "Varies alone",
}


def judge_replay(runs: ReplayRuns, cut_short: str | None) -> Conclusion:
    found = compare_with_alone(runs)
    totals: ReplaySummary = runs.summaries.get("loaded", {}).get("replay") or ReplayTotals().summarise()
    problems = [
        f"{'Under load' if name == 'loaded' else 'Alone'}: {' '.join(summary['reasons'])}"
        for name, summary in runs.summaries.items()
        if summary["reasons"]
    ]
    if cut_short:
        problems.append(f"The check was cut short, because {cut_short}.")
    verdict: Verdict
    if found.under_load and not found.may_be_chance:
        verdict, headline = "fail", "Some episodes get another reward under load than alone"
    elif any(summary["verdict"] == "fail" for summary in runs.summaries.values()):
        verdict, headline = "fail", "The server failed while the log was replayed"
    elif problems or found.under_load or found.varies_alone or found.unchecked or not totals["compared"]:
        verdict, headline = "invalid", "This check cannot tell whether load changes the server's replies"
    else:
        verdict = "pass"
        headline = f"Episodes get the same rewards under load as {'alone' if found.alone_too else 'in the log'}"
    reasons = [*_findings(found, totals), *problems]
    played = len({play.replay["position"] for play in runs.loaded})
    coverage = f"The check compared {counted(totals['compared'], 'reward')} with the log, from {played:,} of its "
    coverage += f"{counted(runs.logged_episodes, 'episode')}."
    coverage += " More --rounds would play the rest." * (played < runs.logged_episodes)
    kinds = dict(zip(_TITLES, (found.under_load, found.alone_too, found.varies_alone), strict=True))
    details = {
        "mismatches": len(found.under_load),
        "foreign_markers": None,
        "failed_episodes": sum(summary["episodes"]["failed"] for summary in runs.summaries.values()),
        "seed": runs.seed,
        "sessions": {"alone": len(runs.alone), "loaded": len(runs.loaded)},
        "replay": {
            **totals,
            **{kind: len(plays) for kind, plays in kinds.items()},
            "examples": {kind: _examples(plays, found) for kind, plays in kinds.items()},
        },
    }
    warning = f"{totals['mismatched']:,} of {counted(totals['compared'], 'replayed episode')} got another reward than "
    warning += f"the log has, and {len(found.alone_too):,} of them get that reward alone too."
    findings = [finding("reward_differs_from_log", warning)] if totals["mismatched"] else []
    if found.under_load and not found.may_be_chance:
        findings.append(finding("rewards_differ", reasons[0]))
    elif verdict == "invalid" and not problems:
        findings.append(finding("integrity_unclear", " ".join(reasons)))
    return Conclusion(headline, [*reasons, coverage], findings, details)


def _findings(found: ReplayComparison, totals: ReplaySummary) -> Iterator[str]:
    if found.under_load:
        yield f"Differs under load: {counted(len(found.under_load), 'episode')}. {_example(found.under_load[0], found)}"
        if found.may_be_chance and not found.varies_alone:
            yield "Cannot tell: these are too few to rule out the env's own randomness. More --rounds would settle it."
    if found.alone_too:
        yield f"Differs alone too: {counted(len(found.alone_too), 'episode')}. {_example(found.alone_too[0], found)}"
        yield (
            "The load does not cause those. The logged reward may include a judge or a format score, or the tasks or "
            "the server may not be those of the log. Name the server's own reward with --reward-field."
        )
    if found.varies_alone:
        yield (
            f"Varies alone too: the reward of {counted(len(found.varies_alone), 'episode')}, so the check cannot tell "
            "whether the load matters. If the env takes a seed, put one in the reset data."
        )
    if found.unchecked:
        yield f"Cannot tell about {counted(len(found.unchecked), 'episode')} that differed and did not finish alone."
    if totals["mismatched"] and totals["groups_compared"]:
        yield reranking_in_words(totals)
    if not totals["compared"]:
        yield "Cannot tell about rewards, because no episode ended with one that could be compared with the log."
    elif not totals["mismatched"]:
        yield "Every reward under load is the logged one."


def _example(play: Play, found: ReplayComparison) -> str:
    alone = reward_in_words(found.alone_rewards[play.replay["position"]])
    return f"{mismatch_in_words(describe_mismatch(play.index, play.replay))} Alone it got {alone}."


def _examples(plays: list[Play], found: ReplayComparison) -> list[dict[str, Any]]:
    """Describe the first few logged episodes among these plays."""
    distinct = list({play.replay["position"]: play for play in plays}.items())[:LISTED_MISMATCHES]
    return [
        {**describe_mismatch(play.index, play.replay), "alone_reward": found.alone_rewards[position]}
        for position, play in distinct
    ]


def replay_sections(result: Mapping[str, Any]) -> list[Section]:
    replay = result["replay"]
    tiles = [
        ("Rewards compared", f"{replay['compared']:,}", f"{replay['mismatched']:,} are not the log's"),
        *((title, f"{replay[kind]:,}", "episodes") for kind, title in _TITLES.items()),
        ("Rankings changed", f"{replay['groups_reranked']:,}", f"of {counted(replay['groups_compared'], 'group')}"),
    ]
    columns = ["Episode", "Log", "Logged reward", "Under load", "Alone", "First call that departs from the log"]
    tables = {title: list(map(_row, replay["examples"][kind])) for kind, title in _TITLES.items()}
    return [
        Section("", [Tiles(tiles)]),
        *(Section(title, [Table(columns, rows)]) for title, rows in tables.items() if rows),
    ]


def _row(example: Mapping[str, Any]) -> list[object]:
    rewards = (example[key] for key in ("logged_reward", "reward", "alone_reward"))
    departure = example["departure"]
    return [
        example["index"],
        f"{example['file']}, line {example['line']}",
        *("none" if reward is None else f"{reward:.7g}" for reward in rewards),
        f"{departure['call']} {departure['tool'] or ''} ({departure['kind'].replace('_', ' ')})" if departure else "",
    ]
