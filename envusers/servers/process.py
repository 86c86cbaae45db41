"""Samples a tree from a process of its own, so that a large tree never holds the load generator's GIL."""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO, cast

from envusers.servers.sample import TreeSample
from envusers.servers.tree import TreeSampler

MAX_CORE_SHARE = 0.2
"""The share of one core that sampling may use. Samples that cost more are taken further apart."""


class SamplerProcess:
    """Starts sampling the tree of ``pids``: at once, then every ``interval_s`` seconds.

    The sampler is never counted in the tree, nor is ``exclude_pid``. It exits when closed, or when its owner dies.
    """

    def __init__(
        self, pids: Iterable[int], interval_s: float, exclude_pid: int | None = None, *, found_by_port: bool = False
    ) -> None:
        arguments = json.dumps([list(pids), interval_s, exclude_pid, found_by_port])
        self._process = subprocess.Popen(
            # -P keeps files in the working directory from shadowing the modules that the sampler needs.
            [sys.executable, "-P", "-m", __name__, arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # A Ctrl-C at the terminal is for the owner to act on.
        )
        self._lines = cast(IO[bytes], self._process.stdout)
        self._reading = False

    def samples(self) -> Iterator[TreeSample]:
        """Yield each sample as it is taken, until the sampler is closed or dies.

        Waiting blocks the thread, or only the greenlet once gevent has patched ``subprocess``.
        """
        if self._lines.closed:
            return
        self._reading = True
        try:
            for line in self._lines:
                if line.endswith(b"\n"):
                    yield TreeSample.from_json(line)
        finally:
            self._reading = False
            if self._process.returncode is not None:
                self._lines.close()

    def sample_now(self) -> None:
        """Have the next sample taken at once."""
        with suppress(OSError, ValueError):
            os.write(cast(IO[bytes], self._process.stdin).fileno(), b"\n")

    def close(self) -> None:
        """Stop the sampler. May be called twice, and while ``samples`` waits in another thread or greenlet."""
        self._process.kill()
        self._process.wait()
        cast(IO[bytes], self._process.stdin).close()
        # Closing a pipe under a waiting reader is an error in gevent, so then the reader closes it.
        if not self._reading:
            self._lines.close()


def pause_s(interval_s: float, wall_s: float, cpu_s: float) -> float:
    """Return how long to wait after a sample that took ``wall_s`` seconds and used ``cpu_s`` of CPU time."""
    return max(0.0, max(interval_s, cpu_s / MAX_CORE_SHARE) - wall_s)


def _follow_stdin(asked: threading.Event) -> None:
    """Each byte asks for a sample. The end of the input means that the owner has gone."""
    while os.read(sys.stdin.fileno(), 1):
        asked.set()
    os._exit(0)  # The main thread may be blocked on a full pipe.


def _print_samples(pids: list[int], interval_s: float, exclude_pid: int | None, found_by_port: bool) -> None:
    asked = threading.Event()
    threading.Thread(target=_follow_stdin, args=(asked,), daemon=True).start()
    sampler = TreeSampler(pids, exclude_pid, found_by_port=found_by_port)
    while True:
        asked.clear()
        started_s, started_cpu_s = time.monotonic(), time.process_time()
        try:
            os.write(sys.stdout.fileno(), f"{sampler.sample().to_json()}\n".encode())
        except BrokenPipeError:
            return
        asked.wait(pause_s(interval_s, time.monotonic() - started_s, time.process_time() - started_cpu_s))


if __name__ == "__main__":
    _print_samples(*json.loads(sys.argv[1]))
