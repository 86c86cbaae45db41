"""This module plays the scripts alone, under load and on a reused session, and alone again if any reply differed."""

import itertools
import math
import secrets
from dataclasses import dataclass, field
from typing import Any

from envusers.core.errors import SetupError
from envusers.core.records import describe_failure
from envusers.core.text import counted, listed
from envusers.launch.handle import RunHandle
from envusers.launch.spec import Probe
from envusers.studies.base import StudyData
from envusers.studies.context import Context, is_warning
from envusers.studies.integrity.compare import compare
from envusers.studies.integrity.options import IntegrityOptions
from envusers.studies.integrity.resets import judge_reuse
from envusers.studies.integrity.trace import Trace

TURNS = (8, 12)
THINK_S = (0.0, 0.1)
TIMEOUT_S = 15

_CONTROL_FACTOR = 4
_CONTROL_S = 30


@dataclass
class IntegrityData(StudyData):
    seed: int | None = None
    summaries: dict[str, Any] = field(default_factory=dict)
    """The summaries of the runs `alone`, `loaded` and `control`."""
    alone: list[Trace] = field(default_factory=list)
    loaded: list[Trace] = field(default_factory=list)
    reused: list[Trace] = field(default_factory=list)
    """These scripts were played one after another on a single session."""
    changed_connections: bool = False
    """Whether each call under load had a new connection."""
    why_reuse_failed: str | None = None
    """A server need not allow a second reset, so a failure there does not fail the check."""


def drive(context: Context, options: IntegrityOptions, data: IntegrityData) -> None:
    context.choose_locustfile()
    if reason := why_not_applicable(context):
        raise SetupError(reason)
    data.seed = secrets.randbelow(10**9) if context.spec.settings.seed is None else context.spec.settings.seed
    runs = _Runs(context, min(options.scripts, options.users), data)
    context.say(f"Playing {counted(runs.scripts, 'script')} alone, twice each (seed {data.seed})")
    alone = runs.play("alone", TIMEOUT_S, users=1, episodes=2 * runs.scripts)
    if alone["failures"]["timeout"] or not alone["episodes"]["ok"]:
        return
    # The deadline allows for a server that takes the sessions' calls one by one.
    slowest_s = max(calls["ms"]["max"] or 0 for calls in alone["ops"].values()) / 1000
    timeout_s = min(600, TIMEOUT_S + math.ceil(slowest_s * options.users))
    context.say(f"Playing them among {counted(options.users, 'session')}, in {counted(options.rounds, 'round')}")
    # One connection stays with one worker. That would hide a loss of state that the trainer's client would meet.
    data.changed_connections = context.traits.calls_change_connections
    changing = {"new_connection_per_call": True} if data.changed_connections else {}
    runs.play("loaded", timeout_s, users=options.users, hold=True, rl_steps=options.rounds, **changing)
    if context.traits.has_sessions and context.traits.takes_seed and not context.spec.settings.attach_session:
        context.say("Playing them one after another on one session")
        runs.play("reused", TIMEOUT_S, users=1, episodes=2 * runs.scripts, reuse_sessions=True)
        if failed := data.summaries.pop("reused")["failed_episodes"]:
            data.why_reuse_failed = f"an episode failed in {failed[0]['phase']}: {describe_failure(failed[0])}"
    found, reuse = (
        compare(data.alone, data.loaded, options.ignore),
        judge_reuse(data.alone, data.reused, options.ignore),
    )
    if any(mismatch.kind == "value" for mismatch in itertools.chain(found.mismatches, found.unconfirmed, *reuse)):
        context.say("Some replies differ. Playing alone again, to rule out the env's own randomness")
        episodes = _CONTROL_FACTOR * options.users * options.rounds
        seconds = max(1, int(min(_CONTROL_S, context.seconds_left / 4)))
        runs.play("control", TIMEOUT_S, users=1, episodes=episodes, run_time_s=seconds)


def why_not_applicable(context: Context) -> str | None:
    if context.protocol.batched:
        return (
            "integrity cannot replay a script on a vector pool: its reset takes no seed, and each env carries its "
            "random state from one episode to the next"
        )
    if len(context.classes) > 1:
        names = listed([user_class.name for user_class in context.classes])
        return f"integrity plays one user class, and this locustfile has {names}: give it a file with one class"
    return None


@dataclass
class _Runs:
    context: Context
    scripts: int
    data: IntegrityData

    def play(self, name: str, timeout_s: float, **options: Any) -> Any:
        """Play one run, keep its traces, and return its summary."""
        context, data = self.context, self.data
        plan = {"scripts": self.scripts, "salt": secrets.token_hex(8), "alone": name != "loaded"}
        probe = Probe("envusers.studies.integrity.probe", {**plan, "seeded": context.traits.takes_seed})

        def stop_at_timeout(run: RunHandle) -> None:
            failures = (episode.get("failure") for episode in run.episodes)
            if name in ("alone", "reused") and any(each and each["kind"] == "timeout" for each in failures):
                run.stop()

        spec = context.short_episodes(TURNS, THINK_S, always=context.is_part)
        spec = spec.unless_given(client_timeout=timeout_s, max_lag_ms=0).changed(seed=data.seed, probe=probe, **options)
        run = context.play(
            name,
            spec,
            watch=stop_at_timeout,
            keep=lambda found: name != "reused" and (is_warning(found) or found["severity"] in ("fail", "invalid")),
        )
        infos = (episode.get("info", {}) for episode in run.episodes)
        traces = {"loaded": data.loaded, "reused": data.reused}.get(name, data.alone)
        traces.extend(info["integrity"] for info in infos if "integrity" in info)
        data.summaries[name] = run.summary
        return run.summary
