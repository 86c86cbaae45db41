"""Describes the user classes of a locustfile. A child process loads the file, because that imports Locust."""

import json
import random
import runpy
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from envusers.core.errors import SetupError
from envusers.core.settings import Settings
from envusers.inputs.datafiles import read_think_times
from envusers.patching import child_environment
from envusers.workload.plans import Inputs, make_template
from envusers.workload.think import parse_think

_LOAD_TIMEOUT_S = 120
_THINK_DRAWS = 10_000
_PLAN_OPTIONS = {"min_turns", "max_turns", "think", "think_min", "think_max"}
_MARK = "\nuser classes: "


@dataclass(frozen=True)
class UserClass:
    """The turns and think times are those that the class plays once the options have overridden its own."""

    name: str
    protocol: str
    """Its key in the registry."""
    host: str | None
    most_turns: int
    fixture: str | None
    """The class's own options for the bundled server."""
    think_mean_s: float
    think_long_s: float
    """Of 100 think times, 99 are no longer than this."""


def user_classes(locustfile: str, settings: Settings) -> list[UserClass]:
    """The env users of a path, or of several with commas between. Raises SetupError if there are none."""
    command = [sys.executable, "-P", "-m", __name__, locustfile, settings.model_dump_json(include=_PLAN_OPTIONS)]
    try:
        loaded = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=child_environment(),
            timeout=_LOAD_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        raise SetupError(f"{locustfile} did not load within {_LOAD_TIMEOUT_S} s") from None
    if _MARK not in loaded.stdout:
        said = (loaded.stderr.strip().splitlines() or ["it exited"])[-1]
        raise SetupError(f"{locustfile} cannot be loaded ({said[:300]}): `envusers run` shows the traceback")
    found = [UserClass(**row) for row in json.loads(loaded.stdout.rpartition(_MARK)[2].splitlines()[0])]
    if not found:
        raise SetupError(f"{locustfile} has no env user: subclass OpenEnvUser, or another user of envusers")
    return found


def _describe(user_class: Any, settings: Settings, inputs: Inputs) -> dict[str, Any]:
    from envusers.protocols.registry import protocol_of  # It imports `ssl`, which Locust must patch first.

    plan, rng = make_template(user_class, settings, inputs, seed=0), random.Random(0)
    thinks_s = sorted(plan.think.draw(rng) if plan.think else _own_wait_s(user_class) for _ in range(_THINK_DRAWS))
    key, long_s = protocol_of(user_class.client_class).key, thinks_s[len(thinks_s) * 99 // 100]
    described = (user_class.__name__, key, user_class.host, plan.turns[1], user_class.fixture, fmean(thinks_s), long_s)
    return vars(UserClass(*described))


def _own_wait_s(user_class: Any) -> float:
    """Locust's `between` and `constant` work without a user. A function that needs one counts as no think time."""
    try:
        return float(user_class.wait_time(None))
    except Exception:
        return 0.0


def _print_classes(locustfile: str, settings: Settings) -> None:
    runpy.run_module("envusers.harness.main")
    from_file = settings.think and parse_think(settings.think) is None
    inputs = Inputs(think_times_s=read_think_times(str(settings.think)) if from_file else None)
    found = {}
    for part in map(Path, locustfile.split(",")):
        for path in sorted(part.rglob("[!_]*.py")) if part.is_dir() else [part]:
            # Locust lets a locustfile import from its own folder and from the working directory.
            sys.path[:0] = [str(path.absolute().parent), str(Path.cwd())]
            for value in runpy.run_path(str(path)).values():
                if isinstance(value, type) and hasattr(value, "client_class") and not getattr(value, "abstract", True):
                    found[value.__name__] = _describe(value, settings, inputs)
    print(_MARK + json.dumps(list(found.values())), flush=True)


if __name__ == "__main__":
    _print_classes(sys.argv[1], Settings.model_validate_json(sys.argv[2]))
