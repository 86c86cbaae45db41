"""The part `long`: a few sessions play the longest episode in real time, beside the other parts.

The other parts shorten the think times, which hides whatever depends on a session's age.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from envusers.core.findings import Finding, finding
from envusers.core.records import EpisodeRecord, describe_failure
from envusers.core.text import counted
from envusers.launch.spec import Probe
from envusers.studies.base import Conclusion, StudyData
from envusers.studies.context import Context
from envusers.studies.preflight.plan import ThinkingEpisodes
from envusers.studies.preflight.results import part_study

LEAST_S = 5.0
"""The other parts play episodes of this length too."""

_REACHED = 0.9


@dataclass
class LongData(StudyData):
    users: int = 1
    workload: ThinkingEpisodes = field(default_factory=ThinkingEpisodes)
    episodes: Sequence[EpisodeRecord] = ()
    others: Sequence[EpisodeRecord] = field(default_factory=list)
    """The episodes that the other parts have played meanwhile."""


def _drive(context: Context, data: LongData) -> None:
    probe = Probe("envusers.studies.preflight.long_probe", data.workload)
    spec = context.spec.thinking(0, 0).unless_given(max_lag_ms=0).changed(users=data.users, probe=probe)
    context.say(f"Keeping {counted(data.users, 'session')} playing for {data.workload.longest_s:.0f} s, in real time")
    run = context.play(
        "run",
        spec.changed(rl_steps=1),
        # A few calls say too little for the warnings, which the other parts would raise too.
        keep=lambda found: found["code"] == "episodes_failed",
        label="the long episodes",
    )
    data.episodes = run.episodes
    data.others = [
        each for other in context.whole.handles if other.episodes is not run.episodes for each in other.episodes
    ]
    if _age_limit(data):
        context.findings.clear()


def _age_s(episode: EpisodeRecord) -> float:
    return episode["end_s"] - episode["start_s"] - episode["queue_s"]


def _answered_s(episode: EpisodeRecord) -> float:
    """The age at which the session last answered a turn."""
    return _age_s(episode) if episode["outcome"] == "ok" else float(episode.get("info", {}).get("answered_s", 0))


def _age_limit(data: LongData) -> Finding | None:
    """Sessions die of age if none got older, and it was not their gaps, their calls or a fault of all sessions."""
    died = [each for each in data.episodes if each["outcome"] == "failed" and each.get("failure")]
    if not died or not all(map(_answered_s, died)):
        return None
    first = min(died, key=_age_s)
    failure, age_s = first["failure"], _age_s(first)
    assert failure is not None
    oldest_s = max(map(_answered_s, data.episodes))
    if oldest_s > age_s + 1:
        return None

    def alike(episodes: Iterable[EpisodeRecord]) -> Iterable[EpisodeRecord]:
        return (each for each in episodes if (other := each.get("failure")) and other["reason"] == failure["reason"])

    if any(_age_s(each) < _REACHED * oldest_s for each in alike(data.others)):
        return None
    turns = first.get("turns", 0)
    quick = sum(each["outcome"] == "ok" and each.get("turns", 0) >= turns for each in data.others)
    control = f" {counted(quick, 'quicker episode')} made as many calls and ended well." if quick else ""
    return finding(
        "session_age_limit",
        f"Sessions die at an age between {min(oldest_s, age_s):.0f} and {age_s:.0f} s, although they are busy: "
        f"{len(died)} of {len(data.episodes)} failed with {describe_failure(failure)}. Your longest episodes last "
        f"about {data.workload.longest_s:.0f} s.{control}",
        run="run",
        age_s=age_s,
    )


def judge(data: LongData) -> Conclusion:
    oldest_s, longest_s = max(map(_answered_s, data.episodes), default=0), data.workload.longest_s
    findings, not_tested = list(filter(None, [_age_limit(data)])), []
    untried = f"Sessions older than {oldest_s:.0f} s, while your longest episodes last about {longest_s:.0f} s."
    if oldest_s < _REACHED * longest_s and not any(each["outcome"] == "failed" for each in data.episodes):
        if data.cut_short and "--time-limit" in data.cut_short:
            not_tested.append(f"{untried} Give a --time-limit above {longest_s + 60:.0f}.")
        elif data.cut_short:
            not_tested.append(f"{untried} They were stopped, because {data.cut_short}.")
        elif any("replay" in each for each in data.episodes):
            not_tested.append(f"{untried} Put a long episode first in the log.")
    headline = "Sessions die of age" if findings else f"The oldest session that answered was {oldest_s:.0f} s old"
    details = {"oldest_session_s": oldest_s, "runs": ["run"]}
    return Conclusion(headline, [], findings, details, not_tested, is_complete=bool(data.episodes))


LONG = part_study("long", LongData, _drive, judge)
