"""Takes samples in a fork of this process, so that a large tree never holds the load generator's GIL."""

import gc
import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from gevent.monkey import get_original

from envusers.servers.sample import MonitorError, TreeSample

MAX_CORE_SHARE = 0.2
"""The share of one core that sampling may use. Samples that cost more are taken further apart."""


class ForkedSampler:
    """A fork has nothing to import, so its first sample comes at once. It exits when closed, or when its owner dies.

    `take_sample` must not wait on gevent, whose loop in the fork belongs to the owner.
    """

    def __init__(self, take_sample: Callable[[], TreeSample]) -> None:
        self.cpu_s = 0.0
        """What the latest sample cost."""
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._pid = get_original("os", "fork")()
            if not self._pid:
                _answer(theirs.fileno(), take_sample)
        self._lines = self._channel.makefile("rb")

    def sample(self) -> TreeSample:
        """Blocks the thread, or under gevent only the greenlet. One caller at a time. Raises MonitorError."""
        try:
            self._channel.sendall(b"\n")
            cpu_s, _, sample = self._lines.readline().partition(b" ")
            self.cpu_s = float(cpu_s)
            return TreeSample.from_json(sample)
        except (OSError, ValueError):
            raise MonitorError("the process that takes the samples has exited") from None

    def close(self) -> None:
        with suppress(OSError), self._channel, self._lines:
            self._channel.shutdown(socket.SHUT_RDWR)
            get_original("os", "waitpid")(self._pid, 0)


def pause_s(interval_s: float, wall_s: float, cpu_s: float) -> float:
    """Return how long to wait after a sample that took ``wall_s`` seconds and used ``cpu_s`` of CPU time."""
    return max(0.0, max(interval_s, cpu_s / MAX_CORE_SHARE) - wall_s)


def _answer(channel: int, take_sample: Callable[[], TreeSample]) -> NoReturn:
    try:
        os.setsid()  # A Ctrl-C at the terminal is for the owner to act on.
        signal.set_wakeup_fd(-1)
        get_original("signal", "signal")(signal.SIGTERM, signal.SIG_DFL)
        # The owner's sockets and pipes must close when the owner closes them. Its objects must not be finalised here.
        gc.freeze()
        for descriptor in set(map(int, os.listdir("/dev/fd"))) - {channel}:
            with suppress(OSError):
                get_original("os", "close")(descriptor)
        os.set_blocking(channel, True)
        with open(channel, "wb") as replies:
            while os.read(channel, 1):
                began_s = time.process_time()
                sample = take_sample().to_json()
                replies.write(f"{time.process_time() - began_s} {sample}\n".encode())
                replies.flush()
    finally:
        os._exit(0)
