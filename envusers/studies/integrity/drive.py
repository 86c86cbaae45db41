"""This module plays the scripts alone, under load and on a reused session, and alone again if any reply differed."""

import itertools
import json
import math
import secrets
from dataclasses import dataclass, field
from typing import Any

from envusers.core.errors import SetupError
from envusers.core.records import describe_failure
from envusers.core.text import counted, listed
from envusers.runs.directory import EPISODES
from envusers.runs.load import read_lines
from envusers.studies.base import StudyData
from envusers.studies.integrity.compare import compare
from envusers.studies.integrity.options import IntegrityOptions
from envusers.studies.integrity.resets import judge_reuse
from envusers.studies.integrity.trace import Trace
from envusers.studies.launcher import CutShort, Launcher

TURNS = (8, 12)
THINK_S = (0.0, 0.1)
TIMEOUT_S = 15

_CONTROL_FACTOR = 4
_CONTROL_S = 30


@dataclass
class IntegrityData(StudyData):
    seed: int | None = None
    summaries: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The summaries of the runs `alone`, `loaded` and `control`."""
    alone: list[Trace] = field(default_factory=list)
    loaded: list[Trace] = field(default_factory=list)
    reused: list[Trace] = field(default_factory=list)
    """These scripts were played one after another on a single session."""
    changed_connections: bool = False
    """Whether each call under load had a new connection."""
    why_reuse_failed: str | None = None
    """A server need not allow a second reset, so a failure there does not fail the check."""


def drive(launcher: Launcher, options: IntegrityOptions, data: IntegrityData) -> None:
    launcher.choose_locustfile()
    if reason := why_not_applicable(launcher):
        raise SetupError(reason)
    data.seed = secrets.randbelow(10**9) if launcher.settings.seed is None else launcher.settings.seed
    runs = _Runs(launcher, min(options.scripts, options.users), data)
    launcher.say(f"Playing {counted(runs.scripts, 'script')} alone, twice each (seed {data.seed})")
    alone = runs.play("alone", TIMEOUT_S, "-u", 1, "--episodes", 2 * runs.scripts)
    if alone["failures"]["timeout"] or not alone["episodes"]["ok"]:
        return
    # The deadline allows for a server that takes the sessions' calls one by one.
    slowest_s = max(calls["ms"]["max"] or 0 for calls in alone["ops"].values()) / 1000
    timeout_s = min(600, TIMEOUT_S + math.ceil(slowest_s * options.users))
    launcher.say(f"Playing them among {counted(options.users, 'session')}, in {counted(options.rounds, 'round')}")
    # One connection stays with one worker. That would hide a loss of state that the trainer's client would meet.
    data.changed_connections = launcher.traits.calls_change_connections
    changing = ["--new-connection-per-call"] * data.changed_connections
    runs.play("loaded", timeout_s, "-u", options.users, "--hold", "--rl-steps", options.rounds, *changing)
    if launcher.traits.has_sessions and launcher.traits.takes_seed and not launcher.settings.attach_session:
        launcher.say("Playing them one after another on one session")
        runs.play("reused", TIMEOUT_S, "-u", 1, "--episodes", 2 * runs.scripts, "--reuse-sessions")
        if failed := data.summaries.pop("reused")["failed_episodes"]:
            data.why_reuse_failed = f"an episode failed in {failed[0]['phase']}: {describe_failure(failed[0])}"
    found, reuse = (
        compare(data.alone, data.loaded, options.ignore),
        judge_reuse(data.alone, data.reused, options.ignore),
    )
    if any(mismatch.kind == "value" for mismatch in itertools.chain(found.mismatches, found.unconfirmed, *reuse)):
        launcher.say("Some replies differ. Playing alone again, to rule out the env's own randomness")
        episodes = _CONTROL_FACTOR * options.users * options.rounds
        seconds = max(1, int(min(_CONTROL_S, launcher.seconds_left / 4)))
        runs.play("control", TIMEOUT_S, "-u", 1, "--episodes", episodes, "--run-time", seconds)


def why_not_applicable(launcher: Launcher) -> str | None:
    if launcher.protocol.batched:
        return (
            "integrity cannot replay a script on a vector pool: its reset takes no seed, and each env carries its "
            "random state from one episode to the next"
        )
    if len(launcher.classes) > 1:
        names = listed([user_class.name for user_class in launcher.classes])
        return f"integrity plays one user class, and this locustfile has {names}: give it a file with one class"
    return None


@dataclass
class _Runs:
    launcher: Launcher
    scripts: int
    data: IntegrityData

    def play(self, name: str, timeout_s: float, *options: object) -> dict[str, Any]:
        """Play one run, keep its traces, and return its summary. Raises SetupError if the first cannot start."""
        launcher, data, alone = self.launcher, self.data, name != "loaded"
        plan = {"scripts": self.scripts, "salt": secrets.token_hex(8), "alone": alone}
        episodes = launcher.directory / name / EPISODES

        def timed_out() -> bool:
            """A run with one user is stopped after one timeout, since it would wait out each further one in turn."""
            return (
                name in ("alone", "reused")
                and episodes.exists()
                and b'"failure":{"kind":"timeout"' in episodes.read_bytes()
            )

        try:
            run = launcher.run(
                name,
                *options,
                *("--seed", data.seed, *launcher.short_episodes(TURNS, THINK_S)),
                *launcher.arguments.unless_given("--client-timeout", timeout_s),
                # The generator's lag changes no reply.
                *launcher.arguments.unless_given("--max-lag-ms", 0),
                locustfile=launcher.with_probe(),
                should_stop=timed_out,
                keep_warnings=lambda summary: name != "reused",
                env={"ENVUSERS_INTEGRITY": json.dumps({**plan, "seeded": launcher.traits.takes_seed})},
            )
        finally:
            # The episodes that ended before an interrupt or the time limit still count.
            infos = (episode.get("info", {}) for episode in read_lines(episodes.parent))
            traces = {"loaded": data.loaded, "reused": data.reused}.get(name, data.alone)
            traces.extend(info["integrity"] for info in infos if "integrity" in info)
        if run.summary is None:
            raise CutShort(f"a run ended without results ({run.error})") if data.summaries else SetupError(run.error)
        data.summaries[name] = run.summary
        return run.summary
