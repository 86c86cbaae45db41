"""Raises and checks the limit on open files, which limits the sessions of one process."""

import contextlib
import math
import sys

from envusers.core.errors import SetupError

_OWN_FILES = 64
_LIMIT_OF_MACOS = 10_240


def raise_file_limit() -> float:
    """Raise the soft limit as far as it goes, and return it."""
    if sys.platform == "win32":
        return math.inf
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (hard, max(soft, _LIMIT_OF_MACOS)):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            soft = wanted
            break
    return math.inf if soft == resource.RLIM_INFINITY else soft


def check_file_limit(connections: int, processes: int) -> None:
    """Raises SetupError unless this process can hold its share of the run's connections."""
    limit = raise_file_limit()
    needed = math.ceil(connections / processes) + _OWN_FILES
    if needed > limit:
        enough = math.ceil(connections / max(1, limit - _OWN_FILES))
        raise SetupError(
            f"one process needs {needed:,} open files for these users and the limit is {limit:,}: "
            f"raise it (ulimit -Hn) or use --processes {enough}"
        )
