"""Plays the runs of `envusers integrity --replay`: the logs under load, then alone the episodes that differed."""

import itertools
import secrets
from collections.abc import Sequence
from pathlib import Path

from envusers.core.errors import SetupError
from envusers.core.text import counted
from envusers.runs.load import read_lines
from envusers.studies.integrity.options import IntegrityOptions
from envusers.studies.integrity.replay_compare import Play, ReplayRuns, compare_with_alone, differs_from_log
from envusers.studies.launcher import CutShort, Launcher

_CONTROL_FACTOR = 4
_CONTROL_S = 30
_INDEXES_IN_A_WORD = 1000
_THINK_S = (0.0, 0.1)


def drive_replay(launcher: Launcher, options: IntegrityOptions, runs: ReplayRuns) -> None:
    launcher.choose_locustfile()
    assert launcher.arguments.files.rollouts is not None
    runs.logged_episodes = len(launcher.arguments.files.rollouts)
    runs.seed = secrets.randbelow(10**9) if launcher.settings.seed is None else launcher.settings.seed
    launcher.say(f"Replaying the logs among {counted(options.users, 'session')}, in {counted(options.rounds, 'round')}")
    load = ("-u", options.users, "--hold", "--rl-steps", options.rounds)
    _play(launcher, runs, "loaded", load, runs.loaded)
    if not (indexes := _one_index_each([play for play in runs.loaded if differs_from_log(play)])):
        return
    launcher.say(f"Playing alone, twice each, the {counted(len(indexes), 'logged episode')} that differed")
    _play(launcher, runs, "alone", _only(indexes * 2), runs.alone)
    found = compare_with_alone(runs)
    if found.under_load and found.may_be_chance and not found.varies_alone:
        launcher.say("Few episodes differ. Playing them alone again, to rule out the env's own randomness")
        repeated = itertools.cycle(_one_index_each(found.under_load))
        indexes = list(itertools.islice(repeated, _CONTROL_FACTOR * len(runs.loaded)))
        _play(launcher, runs, "control", _only(indexes), runs.alone, _CONTROL_S)


def _one_index_each(plays: Sequence[Play]) -> list[int]:
    """Return the index of one play of each logged episode."""
    return list({play.replay["position"]: play.index for play in plays}.values())


def _only(indexes: Sequence[int]) -> list[str]:
    """The system limits the length of one word of a command."""
    parts = (indexes[first : first + _INDEXES_IN_A_WORD] for first in range(0, len(indexes), _INDEXES_IN_A_WORD))
    return [f"--only-episode={','.join(map(str, part))}" for part in parts]


def _play(
    launcher: Launcher,
    runs: ReplayRuns,
    name: str,
    options: Sequence[object],
    plays: list[Play],
    limit_s: float = float("inf"),
) -> None:
    """Play one run, and add its ok episodes to `plays`. Raises SetupError if the first run cannot start."""
    try:
        run = launcher.run(
            name,
            *options,
            *("--seed", runs.seed, *launcher.short_episodes((0, 10**12), _THINK_S)),
            # The generator's lag changes no reward.
            *launcher.arguments.unless_given("--max-lag-ms", 0),
            locustfile=f"{launcher.locustfile},{Path(__file__).with_name('replay_probe.py')}",
            limit_s=limit_s,
            keep_warnings=lambda summary: name == "loaded",
        )
    finally:
        # The episodes that ended before an interrupt or the time limit still count.
        episodes = read_lines(launcher.directory / name)
        plays += [Play(episode["index"], episode["replay"]) for episode in episodes if episode["outcome"] == "ok"]
    if run.summary is None:
        raise CutShort(f"a run ended without results ({run.error})") if runs.summaries else SetupError(run.error)
    runs.summaries[name] = run.summary
