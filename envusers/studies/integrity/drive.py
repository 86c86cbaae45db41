"""Plays the scripts alone, under load, on a reused session, and alone again until their differences are explained."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from envusers.core.errors import SetupError
from envusers.core.failures import RATE_FAILURES
from envusers.core.findings import Finding
from envusers.core.results import Summary
from envusers.core.text import counted
from envusers.launch.handle import PlayedRun
from envusers.studies.base import StudyData
from envusers.studies.context import Context
from envusers.studies.integrity.changes import Change, changes_in
from envusers.studies.integrity.compare import TraceComparison, compare, foreign_sightings
from envusers.studies.integrity.examples import RETURN
from envusers.studies.integrity.options import IntegrityOptions
from envusers.studies.integrity.resets import ReuseResult, judge_reuse
from envusers.studies.integrity.returns import Returns, compare_returns, differs_from_log
from envusers.studies.integrity.scripts import TIMEOUT_S, Scripts, describes_the_server, there_and_back, timed_out
from envusers.studies.integrity.trace import Trace, by_script, real_differences, traces_of

_CONTROL_FACTOR = 4
_CONTROL_RUNS = 3
_ALONE_S = 15
"""A run of scripts alone begins no more of them after this long."""


@dataclass
class IntegrityData(StudyData):
    seed: int | None = None
    logged: int = 0
    """How many episodes the log has, or 0 if there is none."""
    sample: list[int] = field(default_factory=list)
    """The groups that were played alone at the start."""
    alone: list[Trace] = field(default_factory=list)
    """These are in the order of playing."""
    loaded: list[Trace] = field(default_factory=list)
    reused: list[Trace] = field(default_factory=list)
    """These scripts were played one after another on a single session."""
    with_seed: list[Trace] = field(default_factory=list)
    """These logged episodes had no seed and did not repeat, and were then played alone with one."""
    at_first: Summary | None = None
    """The first run alone, if it played the same scripts as the run under load."""
    under_load: Summary | None = None
    failed_episodes: int = 0
    rate_limited: int = 0
    """The failed episodes that the server refused with a rate limit after it had admitted them."""
    run_findings: list[Finding] = field(default_factory=list)
    """Those that the runs have given to the study."""
    gives_rewards: bool = True
    changed_connections: bool = False
    """Whether each call under load had a new connection."""
    reuse_failure: Any = None
    """A server need not allow a second reset, so a failure there does not fail the check."""


@dataclass(frozen=True)
class Differences:
    """What the plays so far show."""

    replies: TraceComparison
    returns: Returns
    changes: list[Change]
    reuse: ReuseResult


def differences_in(data: IntegrityData, ignored: Sequence[str]) -> Differences:
    changes = changes_in(data.alone, ignored)
    changed = {
        script
        for change in changes
        if change.field == RETURN and not change.may_be_warm_up
        for script in change.scripts
    }
    return Differences(
        compare(data.alone, data.loaded, ignored),
        compare_returns(data.alone, data.loaded, ignored, changed),
        changes,
        judge_reuse(data.alone, data.reused, ignored),
    )


def why_not_applicable(context: Context) -> str | None:
    if context.protocol.batched and not context.spec.settings.replay:
        return (
            "integrity cannot repeat a script on a vector pool: its reset takes no seed, and each env carries its "
            "random state from one episode to the next"
        )
    return None


def drive(context: Context, options: IntegrityOptions, data: IntegrityData) -> None:
    if reason := why_not_applicable(context):
        raise SetupError(reason)
    scripts, traits = Scripts(context, options.scripts, options.users, rounds=options.rounds), context.traits
    data.seed, data.logged, data.gives_rewards = scripts.seed, scripts.logged, context.protocol.gives_rewards
    data.run_findings, noun = context.findings, "script" if scripts.group_size == 1 else "group"

    def record(runs: Sequence[PlayedRun], traces: list[Trace]) -> bool:
        """Return whether the server still answers, so that more runs would show something."""
        traces += [trace for run in runs for trace in traces_of(run.episodes)]
        data.failed_episodes += sum(run.summary["episodes"]["failed"] for run in runs)
        rows = (row for run in runs for row in run.summary["failure_rows"] if row["phase"] not in ("connect", "reset"))
        data.rate_limited += sum(row["count"] for row in rows if row["code"] in RATE_FAILURES)
        return all(run.summary["episodes"]["ok"] and not timed_out(run) for run in runs)

    context.say(f"Playing {counted(len(scripts.sample), noun)} alone, twice each (seed {data.seed})")
    first = scripts.play_alone("alone", there_and_back(scripts.sample), 4 * _ALONE_S)
    if not record(first, data.alone):
        return
    # A verifier may wait for a whole group. Without one, members that disturb each other must not count as alone.
    if (
        scripts.group_size > 1
        and _varying(data.alone, options.ignore)
        and not any("verify" in run.summary["ops"] for run in first)
    ):
        context.say("They do not repeat. Playing the members of each group one after another")
        scripts.splits_groups = True
        apart = scripts.play_alone("apart", there_and_back(scripts.sample), 4 * _ALONE_S, judged=False)
        traces = [trace for run in apart for trace in traces_of(run.episodes)]
        scripts.splits_groups = all(trace["ok"] for trace in traces) and not _varying(traces, options.ignore)
        data.alone = traces if scripts.splits_groups else data.alone
    data.at_first = first[0].summary if len(first) == 1 and not scripts.logged else None
    data.sample = sorted({trace["group"] for trace in data.alone})

    spec = scripts.together(options.users).changed(rl_steps=options.rounds)
    context.say(f"Playing among {counted(spec.users or 0, 'session')}, in {counted(options.rounds, 'round')}")
    # The deadline allows for a server that takes the sessions' calls one by one.
    calls = (each for run in first for each in run.summary["ops"].values())
    slowest_s = max((each["ms"]["max"] or 0 for each in calls), default=0) / 1000
    spec = spec.unless_given(client_timeout=min(600, TIMEOUT_S + math.ceil(slowest_s * options.users)))
    # One connection stays with one worker. That would hide a loss of state that the trainer's client would meet.
    data.changed_connections = traits.calls_change_connections
    spec = spec.changed(new_connection_per_call=True) if data.changed_connections else spec
    loaded = context.play("loaded", spec, keep=describes_the_server)
    data.under_load = loaded.summary
    record([loaded], data.loaded)
    if not loaded.summary["episodes"]["ok"] or any(each["code"] == "server_frozen" for each in context.findings):
        return

    if traits.has_state and traits.has_sessions and not context.spec.settings.attach_session:
        context.say("Playing one after another on one session")
        for run in scripts.play_alone("reused", data.sample * 2, _ALONE_S, judged=False, reuse_sessions=True):
            data.reused += traces_of(run.episodes)
            data.reuse_failure = data.reuse_failure or next(iter(run.summary["failed_episodes"]), None)

    context.say("Playing alone again")
    departed = (trace for trace in data.loaded if trace["ok"] and trace["replay"] and trace["replay"]["departure"])
    suspects = _groups([*filter(differs_from_log, data.loaded), *departed])
    groups = [*data.sample, *(group for group in suspects if group not in data.sample for _ in range(2))]
    answers, last_open = record(scripts.play_alone("last", groups, _ALONE_S), data.alone), math.inf
    for number in range(1, _CONTROL_RUNS + 1):
        if not answers or not 0 < len(groups := _open_groups(data, options.ignore)) < last_open:
            break
        context.say(f"Playing {counted(len(groups), noun)} alone many times, to rule out the env's own randomness")
        plays = max(2 * len(groups), _CONTROL_FACTOR * len(data.loaded) // scripts.group_size)
        name, last_open = "control" if number == 1 else f"control{number}", len(groups)
        turns = list(itertools.islice(itertools.cycle(groups), plays))
        answers = record(scripts.play_alone(name, turns, _ALONE_S), data.alone)

    unseeded = [trace for trace in _varying(data.alone, options.ignore) if trace["seed"] is None]
    if answers and traits.takes_seed and (groups := _groups(unseeded)[: options.scripts]):
        context.say("Playing the episodes that do not repeat with a seed")
        for run in scripts.play_alone("seeded", there_and_back(groups), _ALONE_S, seeds=True, judged=False):
            data.with_seed += traces_of(run.episodes)


def _groups(traces: Sequence[Trace]) -> list[int]:
    """Return groups that cover these scripts. A short log is played over and over, so several groups may hold one."""
    first: dict[int, int] = {}
    for trace in sorted(traces, key=lambda trace: trace["group"]):
        first.setdefault(trace["script"], trace["group"])
    return list(dict.fromkeys(first[trace["script"]] for trace in traces))


def _open_groups(data: IntegrityData, ignored: Sequence[str]) -> list[int]:
    """Return the groups whose differences more plays alone could still explain, or confirm."""
    found = differences_in(data, ignored)
    returns, replies = found.returns, found.replies
    is_changed = any(change.is_sure and not change.may_be_warm_up for change in found.changes)
    if is_changed or returns.is_sure or replies.mismatches or foreign_sightings([*data.alone, *data.loaded]):
        return []
    traces = [switch.first.trace for change in found.changes for switch in change.switches]
    traces += [each.trace for each in itertools.chain(replies.unconfirmed, *found.reuse) if each.kind == "value"]
    traces += [*returns.under_load, *returns.lost]
    if returns.unrepeatable:
        # The sample shows whether the other scripts only seemed steady.
        traces += [t for t in data.alone if t["group"] in data.sample and t["script"] not in returns.unrepeatable]
    return _groups(traces)


def _varying(alone: Sequence[Trace], ignored: Sequence[str]) -> list[Trace]:
    """Return a play of each script whose first two plays differ."""
    plays = by_script(alone).values()
    return [each[0] for each in plays if each[1:] and any(real_differences(each[0], each[1], ignored))]
