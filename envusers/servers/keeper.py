"""A small program that runs one server command, keeps its log, and ends its whole tree when envusers has gone.

Its standard input and output are one socket, which carries lines of JSON. The first order has the command, and each
order has the path of the log and what to keep out of it. The end of the input stops the server. The keeper answers with
`pid` or `error`, then with `url` if the server announces one, and at the end with its `last_lines` and exit `code`.
"""

import ctypes
import json
import os
import re
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from typing import Any

import psutil

from envusers.core.secrets import log_scrubber

STOP_S = 10.0
"""The time between SIGTERM and SIGKILL."""

_POLL_S = 0.02
_LONGEST_LINE = 2**20
_CHUNK_BYTES = 2**16
_MOST_CHUNKS = 10_000
_ANNOUNCEMENT = re.compile(rb"^listening on (\S+)", re.M)
_LAST_LINES = 3
_PR_SET_CHILD_SUBREAPER = 36


class _Log:
    """One thread only reads the server's output, so that neither the scrubbing nor a full disk can block the server."""

    def __init__(self, order: dict[str, Any]) -> None:
        self._unwritten: deque[bytes] = deque(maxlen=_MOST_CHUNKS)
        self._end = b""
        self.follow(order)

    def follow(self, order: dict[str, Any]) -> None:
        self._path, self._scrub = order["log"], log_scrubber(order["sent"], order["secrets"], os.environ)

    def read(self, output: int) -> None:
        announced, part = False, b""
        while chunk := os.read(output, _CHUNK_BYTES):
            # Only whole lines are passed on, because half of a secret would not be recognised.
            lines, newline, part = (part + chunk).rpartition(b"\n")
            if len(part) > _LONGEST_LINE:
                lines, newline, part = lines + newline + part, b"\n", b""
            self._add(lines + newline)
            if not announced and (found := _ANNOUNCEMENT.search(lines)):
                announced = True
                _tell(url=found[1].decode(errors="replace"))
        self._add(part)

    def _add(self, lines: bytes) -> None:
        if lines:
            self._unwritten.append(lines)
            self._end = (self._end + lines)[-_CHUNK_BYTES:]

    def write(self) -> None:
        """Until the log has a path, the output stays in memory."""
        if self._path is not None:
            with suppress(OSError), open(self._path, "a", encoding="utf-8") as file:
                lines = b"".join(self._unwritten.popleft() for _ in range(len(self._unwritten)))
                file.write(self._scrub(lines.decode(errors="replace")))

    def last_lines(self) -> list[str]:
        lines = self._scrub(self._end.decode(errors="replace")).splitlines()
        return [line.strip()[:300] for line in lines if line.strip()][-_LAST_LINES:]


def _tell(**news: object) -> None:
    with suppress(OSError):
        os.write(sys.stdout.fileno(), json.dumps(news).encode() + b"\n")


def _read_line(orders: socket.socket) -> bytes:
    """Read no further than the line, so that `select` sees the next one. Returns nothing at the end of the input."""
    line = bytearray()
    with suppress(OSError):
        while not line.endswith(b"\n") and (ahead := orders.recv(2**16, socket.MSG_PEEK)):
            line += orders.recv(ahead.find(b"\n") + 1 or len(ahead))
    return bytes(line) if line.endswith(b"\n") else b""


def _reap(root: int, codes: dict[int, int]) -> bool:
    """Collect the children that have exited, adopted ones too. Returns whether any child is left."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == root:
                codes[root] = os.waitstatus_to_exitcode(ended[1])
    except ChildProcessError:
        return False
    return True


def _signal_tree(root: int, *numbers: signal.Signals) -> None:
    """The group has the orphans on a system that cannot adopt them, and the tree has those that left the group."""
    left_the_group = []
    for process in psutil.Process().children(recursive=True):
        with suppress(OSError):
            if os.getpgid(process.pid) != root:
                left_the_group.append(process)
    for number in numbers:
        with suppress(OSError):
            os.killpg(root, number)
        for process in left_the_group:
            with suppress(psutil.Error):
                process.send_signal(number)


def _end_tree(root: int, codes: dict[int, int]) -> None:
    deadline = time.monotonic() + STOP_S
    _signal_tree(root, signal.SIGTERM, signal.SIGCONT)
    while _reap(root, codes) and time.monotonic() < deadline + STOP_S:
        if time.monotonic() > deadline:
            _signal_tree(root, signal.SIGKILL)
        time.sleep(_POLL_S)
    if sys.platform != "linux":
        _signal_tree(root, signal.SIGKILL)


def main() -> int:
    owner, orders = os.getppid(), socket.socket(fileno=sys.stdin.fileno())
    order = json.loads(_read_line(orders))
    if sys.platform == "linux":
        # A process whose parent has exited becomes our child, so that none escapes.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    stopping = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: stopping.set())
    try:
        server = subprocess.Popen(
            order["command"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except OSError as error:
        _tell(error=error.strerror)
        return 1
    _tell(pid=server.pid)
    log, codes = _Log(order), dict[int, int]()
    assert server.stdout is not None
    reader = threading.Thread(target=log.read, args=(server.stdout.fileno(),), daemon=True)
    reader.start()
    try:
        # A fork of the owner may hold our input open, so the owner's own end is looked for too.
        while _reap(server.pid, codes) and not codes and not stopping.is_set() and os.getppid() == owner:
            if select.select([orders], [], [], 5 * _POLL_S)[0]:
                if not (line := _read_line(orders)):
                    break
                log.follow(json.loads(line))
            log.write()
    finally:
        _end_tree(server.pid, codes)
    reader.join(1)
    log.write()
    _tell(last_lines=log.last_lines(), code=codes.get(server.pid))
    return 0


if __name__ == "__main__":
    os._exit(main())
