"""Watches the env for calls that hang, and for the habits that go wrong when a trainer runs many envs at once.

A sighting is a finding's code, a place in the env, and the seconds that were lost there. It goes with the next reply.
"""

import asyncio
import copy
import faulthandler
import functools
import inspect
import os
import random
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from .places import HUNG, definition_of, in_words, is_env_code, stack_of, stack_of_coroutine
from .runner import HostRequest

sightings: deque[tuple[str, str, float]] = deque(maxlen=100)
last_seeding = ("", 0.0)
"""Where and when a process-wide random generator was last seeded."""

_TICK_S = 0.05
_SHORT_TICK_S = 0.008
_REARM_S = 1.0
_NEVER_S = 10**8
_CALLBACK = asyncio.Handle._run.__code__
_MUTABLE = (list, dict, set, deque)


def _spy_on(owner: Any, name: str, notice: Callable[[str], None]) -> None:
    """Have `notice` called with the caller's place before each call of the function."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def spy(*arguments: Any, **keywords: Any) -> Any:
        notice(in_words(stack_of(sys._getframe(1)), 1))
        return original(*arguments, **keywords)

    if not hasattr(original, "__wrapped__"):
        setattr(owner, name, spy)


def install_spies() -> None:
    """Call this before the env is imported, and again when it may have imported NumPy."""

    def on_signal(place: str) -> None:
        # The env may catch the error that follows and score 0, so an exception is not enough to go by.
        if threading.current_thread() is not threading.main_thread():
            sightings.append(("env_needs_main_thread", place, 0.0))

    def on_seed(place: str) -> None:
        global last_seeding
        last_seeding = place, time.monotonic()

    _spy_on(signal, "signal", on_signal)
    for module in filter(None, (random, sys.modules.get("numpy.random"))):
        _spy_on(module, "seed", on_seed)


def random_state() -> object:
    numpy_random = sys.modules.get("numpy.random")
    return random.getstate(), numpy_random and numpy_random.get_state()[2:]


def note_contention(request: HostRequest, wait_s: float) -> None:
    """Notice a call on a thread that took much longer than its CPU time because of the GIL."""
    lost_s, cores = request.env_s + wait_s - request.cpu_s, request.process_cpu_s / request.env_s
    turn_s = sys.getswitchinterval()
    # A busy machine slows native code too, but only a thread that waits for the GIL wakes at every turn.
    took_turns = request.cpu_s < request.process_cpu_s / 2 and request.switches * turn_s > request.env_s / 3
    if lost_s > request.cpu_s > turn_s and cores < 1.25 and took_turns:
        sightings.append(("env_holds_gil", request.place or definition_of(request.function), lost_s))


class SharedValues:
    """The mutable default arguments and class attributes of an env, which all its instances share."""

    def __init__(self, env: object) -> None:
        self._values = [[place, value, copy.copy(value)] for place, value in self._find(env)]

    @staticmethod
    def _find(env: object) -> Iterator[tuple[str, Any]]:
        members = {"": env} if inspect.isfunction(env) else vars(type(env))
        functions = [each for each in members.values() if inspect.isfunction(each)]
        for function in (each for each in functions if is_env_code(each.__code__.co_filename)):
            for name, parameter in inspect.signature(function).parameters.items():
                if isinstance(parameter.default, _MUTABLE):
                    yield f"the default of `{name}` at {definition_of(function)}", parameter.default
        for name, value in members.items():
            if isinstance(value, _MUTABLE) and not name.startswith("__") and functions:
                yield f"`{type(env).__name__}.{name}` above {definition_of(functions[0])}", value

    def look(self) -> None:
        for entry in self._values:
            try:
                if entry[1] != entry[2]:
                    entry[2] = copy.copy(entry[1])
                    sightings.append(("env_shares_state", entry[0], 0.0))
            except Exception:
                # Arrays cannot be compared in this way, and another thread may be changing the value.
                pass


class Watch(threading.Thread):
    """Looks at the stacks while requests are under way. `names_holds` says whether a held event loop is a fault."""

    def __init__(self, names_holds: bool, crash_file: int) -> None:
        super().__init__(name="envusers-watch", daemon=True)
        self._requests: set[HostRequest] = set()
        self._has_work = threading.Event()
        self._loop, self._main = asyncio.get_running_loop(), threading.get_ident()
        self._names_holds, self._crash_file = names_holds, crash_file
        self._tick_s = _SHORT_TICK_S if names_holds else _TICK_S
        self._callback: FrameType | None = None
        self._callback_since = self._held_s = self._timeout_s = self._armed_at = 0.0
        self._held_at = ""
        self._arm(0.0)

    def begin(self, request: HostRequest, sets_deadline: bool) -> None:
        self._requests.add(request)
        if not self._has_work.is_set():
            self._has_work.set()
        if sets_deadline and abs(request.timeout_s - self._timeout_s) > _SHORT_TICK_S:
            self._arm(request.timeout_s)

    def end(self, request: HostRequest) -> None:
        self._requests.discard(request)

    def _arm(self, timeout_s: float) -> None:
        """This thread cannot run while C code keeps the GIL, as a regular expression does. This timer can.

        With 0 it never fires. It is not cancelled, because a thread that comes and goes could look like a leak.
        """
        self._timeout_s, self._armed_at = timeout_s, time.monotonic()
        faulthandler.dump_traceback_later((timeout_s or _NEVER_S) + 1.5 * _REARM_S, exit=True, file=self._crash_file)

    def run(self) -> None:
        while self._has_work.wait():
            time.sleep(self._tick_s)
            self._look(now := time.monotonic())
            if now - self._armed_at < _REARM_S:
                continue
            # There may be hundreds of processes, so one with no request must use no CPU.
            self._has_work.clear()
            if not self._requests:
                self._arm(0.0)
                continue
            self._has_work.set()
            if self._timeout_s:
                self._arm(self._timeout_s)

    def _look(self, now: float) -> None:
        requests = self._requests.copy()
        frames = sys._current_frames() if requests else {}
        self._follow_loop(frames.get(self._main), now)
        for request in requests:
            frame = frames.get(request.thread or 0)
            if frame is not None and request.thread != self._main and not request.place:
                request.place = in_words(stack_of(frame), 1)
            if now < request.sent + request.timeout_s:
                continue
            if self._held_s and self._held_s + 2 * self._tick_s > 0.9 * request.timeout_s:
                self._end_process(frames[self._main])
            if request.stuck_at is None and request.task is not None:
                request.stuck_at = in_words(stack_of(frame) if frame else stack_of_coroutine(request.coroutine))
                self._loop.call_soon_threadsafe(self._cancel, request)

    def _cancel(self, request: HostRequest) -> None:
        if request in self._requests and request.task is not None:
            request.task.cancel()

    def _follow_loop(self, innermost: FrameType | None, now: float) -> None:
        """Measure for how long one callback has held the event loop. An import happens once, so it is no fault."""
        callback, imports = innermost, False
        while callback is not None and callback.f_code is not _CALLBACK:
            imports |= callback.f_code.co_filename.startswith("<frozen importlib")
            callback = callback.f_back
        if callback is not None and callback is self._callback:
            self._held_s = now - self._callback_since
            self._held_at = "" if imports else self._held_at or in_words(stack_of(innermost), 1)
            return
        if self._held_at and self._names_holds:
            sightings.append(("env_blocks_loop", self._held_at, now - self._callback_since))
        self._callback, self._callback_since, self._held_s, self._held_at = callback, now, 0.0, ""

    def _end_process(self, frame: FrameType) -> None:
        """Nothing can free a main thread that is stuck, so the supervisor must start another worker."""
        lines = [HUNG, *(f'  File "{file}", line {line} in {function}' for file, line, function in stack_of(frame))]
        os.write(self._crash_file, "\n".join(lines).encode(errors="replace"))
        os._exit(1)
