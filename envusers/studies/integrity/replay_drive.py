"""Plays the runs of `envusers integrity --replay`: the logs under load, then alone the episodes that differed."""

import itertools
import secrets
from collections.abc import Sequence
from typing import Any

from envusers.core.text import counted
from envusers.launch.spec import Probe
from envusers.studies.context import Context, is_warning
from envusers.studies.integrity.options import IntegrityOptions
from envusers.studies.integrity.replay_compare import Play, ReplayRuns, compare_with_alone, differs_from_log

_CONTROL_FACTOR = 4
_CONTROL_S = 30
_THINK_S = (0.0, 0.1)


def drive_replay(context: Context, options: IntegrityOptions, runs: ReplayRuns) -> None:
    context.choose_locustfile()
    assert context.spec.files.rollouts is not None
    runs.logged_episodes = len(context.spec.files.rollouts)
    runs.seed = secrets.randbelow(10**9) if context.spec.settings.seed is None else context.spec.settings.seed
    context.say(f"Replaying the logs among {counted(options.users, 'session')}, in {counted(options.rounds, 'round')}")
    load = {"users": options.users, "hold": True, "rl_steps": options.rounds}
    _play(context, runs, "loaded", load, runs.loaded)
    if not (indexes := _one_index_each([play for play in runs.loaded if differs_from_log(play)])):
        return
    context.say(f"Playing alone, twice each, the {counted(len(indexes), 'logged episode')} that differed")
    _play(context, runs, "alone", {"only_episode": indexes * 2}, runs.alone)
    found = compare_with_alone(runs)
    if found.under_load and found.may_be_chance and not found.varies_alone:
        context.say("Few episodes differ. Playing them alone again, to rule out the env's own randomness")
        repeated = itertools.cycle(_one_index_each(found.under_load))
        indexes = list(itertools.islice(repeated, _CONTROL_FACTOR * len(runs.loaded)))
        _play(context, runs, "control", {"only_episode": indexes}, runs.alone, _CONTROL_S)


def _one_index_each(plays: Sequence[Play]) -> list[int]:
    """Return the index of one play of each logged episode."""
    return list({play.replay["position"]: play.index for play in plays}.values())


def _play(
    context: Context,
    runs: ReplayRuns,
    name: str,
    options: dict[str, Any],
    plays: list[Play],
    limit_s: float = float("inf"),
) -> None:
    """Play one run, and add its ok episodes to `plays`. Raises SetupError if the first run cannot start."""
    spec = context.short_episodes((0, 10**12), _THINK_S, always=context.is_part).unless_given(max_lag_ms=0)
    spec = spec.changed(seed=runs.seed, probe=Probe("envusers.studies.integrity.replay_probe"), **options)
    run = context.play(
        name,
        spec,
        limit_s=limit_s,
        keep=lambda found: found["severity"] in ("fail", "invalid") or (name == "loaded" and is_warning(found)),
    )
    plays += [Play(episode["index"], episode["replay"]) for episode in run.episodes if episode["outcome"] == "ok"]
    runs.summaries[name] = run.summary
