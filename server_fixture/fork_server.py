"""A small process that forks one shop for each socket it is handed.

Forking from here takes about a millisecond and shares nearly all memory. A fresh interpreter for each session would
cost fifty times that, and a fork of the server would inherit all its connections.
"""

import contextlib
import gc
import os
import signal
import socket
import sys
from typing import NoReturn

from .memory import resident
from .pipes import answer_until_closed
from .shop import Shop, stocked_database


def main(memory_bytes: int, keep_zombies: bool) -> None:
    """Fork until the server closes stdin, then end every child."""
    control = socket.socket(fileno=0)
    stocked_database()
    gc.freeze()
    if not keep_zombies:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with contextlib.suppress(ConnectionError):
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            # If the fork fails, closing the socket is what tells the session.
            with contextlib.suppress(OSError):
                if os.fork() == 0:
                    control.close()
                    _run_shop(descriptors[0], memory_bytes)
            os.close(descriptors[0])
    _end_children()


def _run_shop(descriptor: int, memory_bytes: int) -> NoReturn:
    try:
        with resident(memory_bytes) or contextlib.nullcontext():
            shop = Shop()
            answer_until_closed(descriptor, shop.run)
    finally:
        os._exit(0)


def _end_children() -> None:
    # This process leads a group that holds only itself and its children. SIGCONT lets a stopped one die too.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.killpg(os.getpid(), signal.SIGTERM)
    os.killpg(os.getpid(), signal.SIGCONT)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2] == "True")
