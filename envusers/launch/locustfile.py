"""Describes the user classes of a locustfile. A child process loads the file, because that imports Locust."""

import json
import random
import runpy
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from envusers.core.errors import SetupError

_LOAD_TIMEOUT_S = 120
_THINK_DRAWS = 10_000
_MARK = "\nuser classes: "


@dataclass(frozen=True)
class UserClass:
    name: str
    protocol: str
    """Its key in the registry."""
    host: str | None
    most_turns: int
    fixture: str | None
    """The class's own options for the bundled server."""
    think_mean_s: float | None = None
    """The mean of the class's own think time. None if its `wait_time` is not one of ours."""


def user_classes(locustfile: str) -> list[UserClass]:
    """The env users of a path, or of several with commas between. Raises SetupError if there are none."""
    command = [sys.executable, "-P", "-m", __name__, locustfile]
    try:
        loaded = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=_LOAD_TIMEOUT_S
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


def _describe(user_class: Any) -> dict[str, Any]:
    from envusers.protocols.registry import protocol_of  # It imports `ssl`, which Locust must patch first.

    turns = user_class.turns if isinstance(user_class.turns, int) else max(user_class.turns)
    key = protocol_of(user_class.client_class).key
    draw, rng = getattr(user_class.wait_time, "draw", None), random.Random(0)
    think_s = sum(draw(rng) for _ in range(_THINK_DRAWS)) / _THINK_DRAWS if draw else None
    return vars(UserClass(user_class.__name__, key, user_class.host, turns, user_class.fixture, think_s))


def _print_classes(locustfile: str) -> None:
    runpy.run_module("envusers.harness.main")
    found = {}
    for part in map(Path, locustfile.split(",")):
        for path in sorted(part.rglob("[!_]*.py")) if part.is_dir() else [part]:
            # Locust lets a locustfile import from its own folder and from the working directory.
            sys.path[:0] = [str(path.absolute().parent), str(Path.cwd())]
            for value in runpy.run_path(str(path)).values():
                if isinstance(value, type) and hasattr(value, "client_class") and not getattr(value, "abstract", True):
                    found[value.__name__] = _describe(value)
    print(_MARK + json.dumps(list(found.values())), flush=True)


if __name__ == "__main__":
    _print_classes(sys.argv[1])
