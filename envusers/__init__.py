"""Load tests for RL environments, on Locust.

Importing Locust patches the whole process for gevent, so each name of `__init__.pyi` is loaded only at its first use.
The functions such as `run` never load Locust in the calling process.
"""

import ast
from importlib import import_module
from pathlib import Path
from typing import Any

from envusers.patching import import_locust

_MODULES = {
    alias.name: str(line.module)
    for line in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(line, ast.ImportFrom)
    for alias in line.names
}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'envusers' has no attribute {name!r}")
    if _MODULES[name].startswith(("locust", "envusers.protocols", "envusers.users")):
        # These import `requests`, after which Locust could no longer patch the process.
        import_locust()
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
