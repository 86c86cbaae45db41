"""Makes sure that a run ends with its results written and a true exit code, whatever the code in its process does."""

import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any, Literal, NoReturn

import gevent
from locust.exception import StopTest

from envusers.core.errors import EnvFailure
from envusers.transport.clock import Aborted

ImposedVerdict = Literal["fail", "invalid"]

_EXPECTED = (gevent.GreenletExit, StopTest, EnvFailure, Aborted)
"""The run has already been told of these, in the episode or through Locust."""


def exit_reason(error: BaseException) -> str:
    what = "called sys.exit() or os._exit()" if isinstance(error, SystemExit) else f"raised {type(error).__name__}"
    return f"The locustfile {what}, which ended the run before it had played all that was asked."


def watch_greenlets(on_death: Callable[[ImposedVerdict, str, Any], bool]) -> None:
    """Call `on_death` with a verdict, its reason and the greenlet, when an exception ends a greenlet or a thread.

    It returns whether a run is under way. A SystemExit then does not end the process, because that run will.
    """
    hub: Any = gevent.get_hub()
    handle_error = hub.handle_error

    def handle(context: Any, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        found = _judge(error, trace) if isinstance(context, gevent.Greenlet) else None
        if not (found and on_death(*found, context) and isinstance(error, SystemExit | KeyboardInterrupt)):
            handle_error(context, kind, error, trace)

    def handle_in_thread(death: threading.ExceptHookArgs) -> None:
        if isinstance(death.exc_value, Exception) and not isinstance(death.exc_value, _EXPECTED):
            on_death("fail", OUTSIDE_AN_EPISODE, None)
        print_in_thread(death)

    print_in_thread = threading.excepthook
    hub.handle_error, threading.excepthook = handle, handle_in_thread


def _judge(error: BaseException, trace: TracebackType | None) -> tuple[ImposedVerdict, str] | None:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(trace))
    # The outermost frame that is not gevent's belongs to the code that spawned the greenlet.
    owner = next((name for name in modules if name and not name.startswith("gevent")), None)
    if owner is None or isinstance(error, _EXPECTED):
        return None
    if isinstance(error, SystemExit | KeyboardInterrupt):
        return "invalid", exit_reason(error)
    if owner.startswith("envusers.") and not owner.startswith("envusers.locustfiles"):
        return "invalid", (
            f"A part of envusers ({owner}) stopped with {type(error).__name__}, so the figures may be incomplete. "
            "The log has the traceback."
        )
    return "fail", OUTSIDE_AN_EPISODE


OUTSIDE_AN_EPISODE = "The locustfile raised an exception outside an episode: see the log."


def defer_stops_by_users(runner: Any, *, headless: bool) -> None:
    """Have `runner.stop()` and `runner.quit()` run in a greenlet of their own when a task or its listener calls them.

    Otherwise the results would be closed before the calling user has reported its episode.
    """
    pending: list[gevent.Greenlet[..., None]] = []

    def deferred(method: Callable[..., None], instead: Callable[[], None]) -> Callable[..., None]:
        def call(*arguments: Any, **keywords: Any) -> None:
            if gevent.getcurrent() not in runner.user_greenlets:
                method(*arguments, **keywords)
            elif not any(pending):
                pending[:] = [gevent.spawn(instead)]

        return call

    stop, quit_ = runner.stop, runner.quit
    # Nobody can start a headless run again, so it would wait for ever after a stop.
    runner.stop, runner.quit = deferred(stop, quit_ if headless else stop), deferred(quit_, quit_)


def guard_os_exit(is_unfinished: Callable[[], bool], true_code: Callable[[], int] = lambda: 0) -> None:
    """Keep a locustfile's `os._exit(0)` from losing the results, or from hiding a bad verdict.

    While `is_unfinished`, it acts as `sys.exit()`. In a process that the locustfile has forked, it is left as it is.
    """
    os_exit, pid = os._exit, os.getpid()

    def guarded(status: int) -> NoReturn:
        if status == 0 and os.getpid() == pid:
            if is_unfinished():
                sys.exit()
            status = true_code()
        os_exit(status)

    os._exit = guarded


def exit_now(code: int) -> None:
    """This is the only way to change the exit code once Python has begun to exit."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(code)
