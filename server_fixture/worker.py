"""Holds the state that all requests of a server process share, and counts and times each request."""

import asyncio
import contextlib
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from .costs import burn_cpu
from .faults import Disconnect, EnvError, Faults
from .leaks import Leaks
from .options import Options
from .stats import SharedCounts, WorkerCounts


class Worker:
    def __init__(self, options: Options, shared_counts: SharedCounts, index: int) -> None:
        self.options = options
        self.counts = WorkerCounts(shared_counts, index)
        self.faults = Faults(options, self.counts, index)
        self.leaks = Leaks(options)
        self.live_sessions = 0
        self.tool_delay = options.tool_delay
        """This is the delay of a turn. With ``--slowdown-per-reset`` it grows."""
        self.on_drop_all: list[Callable[[], None]] = []
        """These callbacks drop the connections and sessions, for ``--drop-all-after``."""
        self._turns = 0
        # These callbacks run in a signal handler just before the process exits, so they must not use the event loop.
        self.cleanup = contextlib.ExitStack()
        self.padding = random.Random(options.seed).randbytes(options.reply_size // 2 + 1).hex()[: options.reply_size]
        self._threads = ThreadPoolExecutor(options.threads)

    async def wait(self, seconds: float) -> None:
        """Spend time the way ``--wait-mode`` says. In ``cpu`` mode the seconds are CPU seconds."""
        if not seconds:
            return
        match self.options.wait_mode:
            case "async":
                await asyncio.sleep(seconds)
            case "thread":
                await asyncio.get_running_loop().run_in_executor(self._threads, time.sleep, seconds)
            case "blocking":
                time.sleep(seconds)
            case "cpu":
                burn_cpu(seconds)

    async def wait_for_connect(self) -> None:
        """Spend ``--connect-delay``, which counts toward ``--accept-burst``. Raises Disconnect."""
        with self.faults.starting():
            await asyncio.sleep(self.options.connect_delay)

    async def begin_reset(self) -> None:
        """Count a reset and apply its delay and faults. Raises EnvError or Disconnect."""
        self.counts.add("served.reset")
        self.tool_delay += self.options.slowdown_per_reset
        # With --isolation process, the session's child process uses this CPU time instead.
        if self.options.episode_cpu and self.options.isolation != "process":
            burn_cpu(self.options.episode_cpu)
        with self.faults.starting():
            await self.wait(self.options.reset_delay)
        if self.faults.should_inject(self.options.reset_error_rate, "faults.reset_error"):
            raise EnvError("injected fault")

    async def wait_for_verifier(self) -> None:
        """Spend the time of one verification, which is longer at the rate of ``--slow-verify-rate``."""
        options = self.options
        slow = self.faults.should_inject(options.slow_verify_rate, "field_faults.slow_verify")
        await self.wait(options.verify_delay + slow * options.slow_verify_delay)

    def reported_reward(self, earned: float) -> float:
        """Return the reward to send, which is 0 while ``--zero-rewards-after`` or ``--zero-rewards-above`` applies."""
        after, above = self.options.zero_rewards_after, self.options.zero_rewards_above
        too_late = after is not None and self.counts.shared_counts.total("served.reset") > after
        too_busy = above is not None and self.counts.shared_counts.total("total_sessions") > above
        if earned and (too_late or too_busy):
            self.counts.add("field_faults.zero_reward")
            return 0.0
        return earned

    def begin_turn(self, counter: str) -> None:
        """Count a turn, and possibly inject a fault. Raises EnvError or one of WIRE_FAULTS."""
        self.counts.add(counter)
        self._turns += 1
        if self._turns == self.options.drop_all_after:
            self.counts.add("field_faults.drop_all")
            for drop in self.on_drop_all:
                drop()
            raise Disconnect
        self.faults.inject_turn_fault()


class Call:
    """This is one request. It counts as in flight for the length of its ``with`` block."""

    __slots__ = ("_received_ns", "_worker", "is_turn")

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._received_ns = time.perf_counter_ns()
        self.is_turn = False

    def __enter__(self) -> Self:
        self._worker.counts.add("in_flight")
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.counts.add("in_flight", -1)

    def begin_turn(self, counter: str) -> None:
        """Count this request as a turn, and possibly inject a fault. Raises EnvError or one of WIRE_FAULTS."""
        self.is_turn = True
        self._worker.begin_turn(counter)

    def answered(self) -> None:
        """Record the service time of a turn whose reply is about to be written."""
        if self.is_turn:
            self._worker.counts.add_service_time(time.perf_counter_ns() - self._received_ns)
