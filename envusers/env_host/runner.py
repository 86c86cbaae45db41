"""Runs and times the env's functions: one after another, on the event loop, or on threads."""

import asyncio
import inspect
import resource
import threading
import time
import types
from bisect import bisect_left
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import Any

_KEPT_PERIODS = 20_000
_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)
"""Only Linux counts by thread."""


class BusyClock:
    """Adds up the time in which any call of the env is running.

    A call has waited for the env only during that time. The rest of a round trip is the cost of envusers itself.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running = 0
        self._since = self._total_s = 0.0
        self._periods: list[tuple[float, float, float]] = []
        """The end and the start of each busy period, and the total before it."""

    def enter(self) -> float:
        with self._lock:
            now = monotonic()
            if not self._running:
                self._since = now
            self._running += 1
        return now

    def leave(self, now: float) -> None:
        with self._lock:
            self._running -= 1
            if not self._running:
                self._periods.append((now, self._since, self._total_s))
                self._total_s += now - self._since
                if len(self._periods) > _KEPT_PERIODS:
                    del self._periods[: _KEPT_PERIODS // 2]

    def until(self, moment: float) -> float:
        with self._lock:
            if (index := bisect_left(self._periods, (moment,))) < len(self._periods):
                _, start, before_s = self._periods[index]
                return before_s + max(0.0, moment - start)
            return self._total_s + (max(0.0, moment - self._since) if self._running else 0.0)


class HostRequest:
    """One request of a session. It may take several calls of the env, one after another."""

    def __init__(self, sent: float, timeout_s: float) -> None:
        self.sent = sent
        """When the client sent it. The monotonic clock is the same for all processes of a machine."""
        self.timeout_s = timeout_s
        self.task = asyncio.current_task()
        self.env_s = self.cpu_s = self.process_cpu_s = 0.0
        self.busy_s = 0.0
        """The time on the `BusyClock` that passed during its own calls, and so is no wait."""
        self.switches = 0
        """How often its thread gave up the CPU. One that waits for the GIL does so every few milliseconds."""
        self.function: Any = None
        self.coroutine: Any = None
        self.thread: int | None = None
        """The thread that is inside a plain function of the env now."""
        self.place = ""
        """Where the watch last saw that function."""
        self.stuck_at: str | None = None
        """This is set when the deadline has passed."""


class Runner:
    """The runner of one worker process. With `processes`, each worker runs plain functions on its main thread."""

    def __init__(self, name: str, threads: int | None) -> None:
        """With `threads` None, each session has a thread of its own."""
        self.name = name
        self.busy = BusyClock()
        self._turn = asyncio.Lock()
        self.pool = ThreadPoolExecutor(threads, "env") if name == "threads" and threads else None
        if self.pool is not None and threads:
            # All threads start now, since a pool that grows would look like a leak.
            barrier = threading.Barrier(threads)
            list(self.pool.map(lambda _: barrier.wait(), range(threads)))

    async def call(
        self, request: HostRequest, pool: ThreadPoolExecutor | None, sees_loop: bool, function: Callable[[], Any]
    ) -> Any:
        """`sees_loop` says whether a plain function belongs to an async env, and so may use the running loop."""
        request.function = function
        if inspect.iscoroutinefunction(function):
            result = function()
        elif pool is not None:
            result = _unwrap(*await asyncio.wrap_future(pool.submit(self._on_thread, request, function)))
        elif self.name == "asyncio" or sees_loop:
            result = _unwrap(*self._timed(request, function))
        else:
            loop = asyncio.get_running_loop()
            loop.call_soon(self._without_loop, loop, future := loop.create_future(), request, function)
            result = _unwrap(*await future)
        if not inspect.iscoroutine(result):
            return result
        request.coroutine = result
        if self.name != "serial":
            return await self._awaited(request, self._in_slices(result))
        async with self._turn:
            self.busy.enter()
            try:
                return await self._awaited(request, result)
            finally:
                self.busy.leave(monotonic())

    async def _awaited(self, request: HostRequest, awaitable: Any) -> Any:
        busy_s = self.busy.until(monotonic())
        began = monotonic()
        try:
            return await awaitable
        finally:
            request.env_s += (ended := monotonic()) - began
            request.busy_s += self.busy.until(ended) - busy_s

    @types.coroutine
    def _in_slices(self, coroutine: Any) -> Generator[Any, Any, Any]:
        """Await a coroutine, and count as busy only the times in which it runs. While it waits, it holds up nobody."""
        resume, value = coroutine.send, None
        while True:
            self.busy.enter()
            try:
                awaited = resume(value)
            except StopIteration as end:
                return end.value
            finally:
                self.busy.leave(monotonic())
            try:
                resume, value = coroutine.send, (yield awaited)
            except BaseException as error:
                resume, value = coroutine.throw, error

    def _timed(self, request: HostRequest, function: Callable[[], Any]) -> tuple[Any, BaseException | None]:
        """The exception is returned, because a future cannot carry StopIteration or SystemExit."""
        result = error = None
        entered, request.thread = self.busy.enter(), threading.get_ident()
        began = monotonic()
        try:
            result = function()
        except BaseException as raised:
            error = raised
        ended = monotonic()
        self.busy.leave(ended)
        request.thread = None
        request.env_s += ended - began
        request.busy_s += ended - entered
        return result, error

    def _on_thread(self, request: HostRequest, function: Callable[[], Any]) -> tuple[Any, BaseException | None]:
        cpu_s, process_cpu_s = time.thread_time(), time.process_time()
        switches = resource.getrusage(_THREAD).ru_nvcsw
        ended = self._timed(request, function)
        request.switches += resource.getrusage(_THREAD).ru_nvcsw - switches
        request.cpu_s += time.thread_time() - cpu_s
        request.process_cpu_s += time.process_time() - process_cpu_s
        return ended

    def _without_loop(
        self, loop: asyncio.AbstractEventLoop, future: "asyncio.Future[Any]", request: HostRequest, function: Any
    ) -> None:
        """A trainer that calls its envs in a plain loop has no event loop, so the env may call `asyncio.run`."""
        if not future.done():
            asyncio._set_running_loop(None)
            ended = self._timed(request, function)
            asyncio._set_running_loop(loop)
            future.set_result(ended)


def _unwrap(result: Any, error: BaseException | None) -> Any:
    if error is not None:
        raise error
    return result
