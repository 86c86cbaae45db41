"""Ends a Locust process on a signal or when its parent dies, and ends its forked workers too."""

import atexit
import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

import gevent
import psutil

from envusers.servers.local import is_alive
from envusers.transport.clock import at_most

_WORKERS_EXIT_S = 3.0
_IGNORE_REPEATS_S = 10.0


def interrupt_main(error: BaseException | None = None) -> None:
    """Have Locust's main greenlet shut down, as a Ctrl-C would, but at a point where nothing is half done."""
    main: Any = gevent.get_hub().parent
    gevent.kill(main, error or KeyboardInterrupt())


def on_signal(number: signal.Signals, handler: Callable[[], None]) -> None:
    """Run `handler` in a greenlet of its own, for the first such signal.

    Python's own KeyboardInterrupt is raised in whatever greenlet is running, and would lose that user's episode.
    The same signal some seconds later ends the process at once, which helps if a user's `on_stop` hangs.
    """
    first_at: float | None = None

    def once() -> None:
        nonlocal first_at
        if first_at is None:
            first_at = time.monotonic()
            handler()
        elif time.monotonic() > first_at + _IGNORE_REPEATS_S:
            os._exit(128 + number)

    gevent.signal_handler(number, once)


def on_hangup(handler: Callable[[], None]) -> None:
    """Handle the closing of the terminal, unless `nohup` has asked for it to be ignored."""
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        on_signal(signal.SIGHUP, handler)


def when_orphaned(parent: int, handler: Callable[[], None]) -> None:
    """Call `handler` once the process `parent` has died.

    It need not be the direct parent, because on Windows a virtual environment's launcher runs between the two.
    """

    def watch() -> None:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(parent)
            while is_alive(process):
                gevent.sleep(0.5)
        handler()

    gevent.spawn(watch)


def end_forked_workers_at_exit() -> None:
    """Kill the workers of --processes at exit, because Locust leaves behind any that is stalled or not connected."""
    own = psutil.Process()
    workers = []
    for child in own.children():
        with contextlib.suppress(psutil.Error):
            if child.cmdline() == own.cmdline():
                workers.append(child)

    def end() -> None:
        with at_most(_WORKERS_EXIT_S):
            while any(map(is_alive, workers)):
                gevent.sleep(0.02)
        for worker in workers:
            with contextlib.suppress(psutil.Error):
                worker.kill()

    atexit.register(end)
