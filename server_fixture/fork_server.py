"""This small process forks a child that runs a shop or shell for each socket that the server passes to it.

A fork of this process takes about a millisecond and shares nearly all of its memory. Starting a new interpreter for
each session would take fifty times as long, and a fork of the server would inherit all of its connections.
"""

import contextlib
import gc
import os
import signal
import socket
import sys
from typing import NoReturn

from .costs import allocate_resident, burn_cpu
from .pipes import answer_until_closed
from .programs import PROGRAMS
from .shop import initial_database


def main(program: str, memory_bytes: int, cpu_s: float, keep_zombies: bool) -> None:
    """Fork a child for each socket received. When the server closes stdin, stop every child."""
    control = socket.socket(fileno=0)
    initial_database()
    gc.freeze()
    if not keep_zombies:
        signal.signal(signal.SIGCHLD, _reap_children)
    with contextlib.suppress(ConnectionError):
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            # If the fork fails, the socket is closed below, and the session sees that its child is not running.
            with contextlib.suppress(OSError):
                if os.fork() == 0:
                    control.close()
                    _run_program(program, descriptors[0], memory_bytes, cpu_s)
            os.close(descriptors[0])
    _end_children()


def _reap_children(*_: object) -> None:
    # Ignoring SIGCHLD would also remove them, but the kernel would then not add their CPU time to this process's.
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _run_program(program: str, descriptor: int, memory_bytes: int, cpu_s: float) -> NoReturn:
    try:
        burn_cpu(cpu_s)
        with allocate_resident(memory_bytes) or contextlib.nullcontext():
            answer_until_closed(descriptor, PROGRAMS[program]().run)
    finally:
        os._exit(0)


def _end_children() -> None:
    # The process group holds only this process and its children. A suspended child needs SIGCONT in order to exit.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.killpg(os.getpid(), signal.SIGTERM)
    os.killpg(os.getpid(), signal.SIGCONT)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]), sys.argv[4] == "True")
