"""Importing Locust patches the whole process for gevent. This module avoids that where it is unsafe."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from envusers.core.errors import SetupError

_SKIP_VARIABLE = "LOCUST_SKIP_MONKEY_PATCH"
_lock = threading.RLock()


def import_locust() -> None:
    """Import Locust. A process that patching would break is left unpatched: it can define users, but not run them."""
    asyncio = sys.modules.get("asyncio")
    unsafe = (
        # If urllib3 has made a TLS context class from the unpatched `ssl`, patching ends in a RecursionError.
        "urllib3" in sys.modules
        # The threads of a notebook's kernel would wait for each other for ever.
        or "IPython" in sys.modules
        or (asyncio is not None and asyncio.events._get_running_loop() is not None)
        or threading.current_thread() is not threading.main_thread()
    )
    if unsafe and "locust" not in sys.modules:
        with without_patching():
            import_module("locust")
    else:
        import_module("locust")


@contextmanager
def without_patching() -> Iterator[None]:
    """Within this block, importing Locust patches nothing."""
    with _lock:
        was_set = _SKIP_VARIABLE in os.environ
        os.environ[_SKIP_VARIABLE] = "1"
        try:
            yield
        finally:
            if not was_set:
                del os.environ[_SKIP_VARIABLE]


def require_patched() -> None:
    """Raises SetupError in a process where users would block each other, because Locust could not patch it."""
    if not import_module("gevent.monkey").is_module_patched("socket"):
        raise SetupError(
            "users cannot be played in this process, which was not safe to patch for gevent: "
            "call envusers.run(FILE), or make `import locust` the first line of the program"
        )


def child_environment() -> dict[str, str]:
    """The environment variables for a child process, which must be patched whatever another thread is importing."""
    return {name: value for name, value in dict(os.environ).items() if name != _SKIP_VARIABLE}
