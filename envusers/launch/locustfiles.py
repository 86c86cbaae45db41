"""Finds the file for the name of a locustfile, and the name for a file."""

import contextlib
from importlib.util import find_spec
from pathlib import Path

from envusers.core.errors import SetupError, did_you_mean
from envusers.patching import without_patching

LOCUSTFILES = (
    "episodes",
    "awm",
    "benchmark",
    "openenv_http",
    "mcp_tools",
    "vector",
    "ors",
    "nemo_gym",
    "swe_rex",
    "python_env",
)


def find_locustfile(name: str) -> str:
    """The path for a shipped locustfile's name, a protocol's key, or the user's own paths. Raises SetupError."""
    if name in LOCUSTFILES:
        return path_of_module(f"envusers.locustfiles.{name}")
    parts = [Path(part) for part in name.split(",")]
    if all(part.is_file() and part.suffix == ".py" for part in parts):
        return name
    from envusers.protocols.registry import protocols  # The clients are slow to load, and most runs need none here.

    # A key comes before a folder, because the source of a protocol's package often lies in a folder of that name.
    if name in protocols():
        return path_of_module(protocols()[name].locustfile)
    if name and all(part.is_dir() or (part.is_file() and part.suffix == ".py") for part in parts):
        return name
    known = [*LOCUSTFILES, *protocols()]
    hint = did_you_mean(name, known) or f"; give a .py file or one of {', '.join(LOCUSTFILES)}"
    raise SetupError(f"there is no locustfile {name!r}{hint}")


def shortest_name(locustfile: str | None) -> str | None:
    """The word that names a locustfile on the command line."""
    stem = Path(locustfile or "").stem
    return stem if stem in LOCUSTFILES and locustfile == find_locustfile(stem) else locustfile


def path_of_module(module: str) -> str:
    """The file of a locustfile that is installed as a module. Raises SetupError if it is not installed."""
    # Finding a module imports its package, which may import Locust.
    with without_patching(), contextlib.suppress(ImportError, ValueError):
        if (spec := find_spec(module)) and spec.origin:
            return spec.origin
    raise SetupError(f"the locustfile {module!r} is not installed: fix the package that registers its protocol")
