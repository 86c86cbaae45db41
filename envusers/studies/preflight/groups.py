"""The part `groups`: one episode of a group is cancelled, and the others must still end."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from envusers.core.findings import finding
from envusers.core.records import EpisodeRecord, describe_failure
from envusers.core.text import counted
from envusers.launch.handle import RunHandle
from envusers.launch.spec import Probe
from envusers.studies.base import Conclusion, StudyData
from envusers.studies.context import Context, CutShort
from envusers.studies.preflight.results import part_study

_LEAST_WAIT_S, _MOST_WAIT_S = 20.0, 125.0
"""A server that gives up on a group usually does so within two minutes."""
_EPISODE_FACTOR = 3


@dataclass
class GroupsData(StudyData):
    episode_s: float = 0.0
    """How long the calls of an episode take."""
    episodes: Sequence[EpisodeRecord] = ()
    waiting: dict[str, float] | None = None
    """If the run had to be stopped, this has the longest wait of each operation that was unanswered."""


def _drive(context: Context, data: GroupsData) -> None:
    least_s = _LEAST_WAIT_S + _EPISODE_FACTOR * data.episode_s
    wait_s = min(max(least_s, _MOST_WAIT_S), max(0, context.seconds_left - 2 * context.run_start_s - 1))
    deadline = time.monotonic() + wait_s

    def watch(run: RunHandle) -> None:
        if time.monotonic() > deadline and run.rows:
            data.waiting = run.rows[-1]["longest_wait_s"]
            run.stop()

    context.say(f"Cancelling one episode of a group, and waiting up to {wait_s:.0f} s for the others")
    probe = Probe("envusers.studies.preflight.groups_probe")
    spec = context.spec.thinking(0, 0).changed(users=context.whole_groups(1), hold=True, probe=probe)
    spec = spec.changed(client_timeout=2 * max(least_s, _MOST_WAIT_S), rl_steps=1)
    data.episodes = context.play("run", spec, watch=watch, keep=lambda found: False, label="the group").episodes
    if data.waiting is not None and (wait_s < least_s or not data.waiting):
        data.waiting = None
        raise CutShort(f"there was time to wait only {wait_s:.0f} s for the rest of the group")


def judge(data: GroupsData) -> Conclusion:
    others = [each for each in data.episodes if each["outcome"] != "aborted"]
    details = {"runs": ["run"]}
    if data.waiting and (hung := sum(each["outcome"] == "incomplete" for each in others)):
        op = max(data.waiting, key=data.waiting.__getitem__)
        message = (
            f"When one episode of a group was cancelled, {hung} of the other {len(others)} hung: their {op} calls were "
            f"still unanswered after {data.waiting[op]:.0f} s. Whole groups end well."
        )
        return Conclusion("A lost episode blocks its group", [], [finding("group_blocked", message)], details)
    if data.cut_short or not others:
        return Conclusion("Cannot tell whether a lost episode blocks its group", [], [], details)
    took_s = max(each["end_s"] - each["start_s"] for each in others)
    failures = [describe_failure(failure) for each in others if (failure := each.get("failure"))]
    failed = [f"{counted(len(failures), 'episode')} ended with {failures[0]}."] if failures else []
    return Conclusion(f"With one episode cancelled, its group ended within {took_s + 0.5:.0f} s", failed, [], details)


GROUPS = part_study("groups", GroupsData, _drive, judge)
