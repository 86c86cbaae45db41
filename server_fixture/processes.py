"""The life of the server's processes: starting the workers, and making sure that none outlives the server.

Every process watches a descriptor whose other end only its parent holds. The kernel closes that end however the
parent dies, so the whole tree follows it even after a SIGKILL.
"""

import asyncio
import contextlib
import gc
import os
import signal
import socket
import ssl
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from .app import start_serving
from .faults import EnvError
from .options import PROG, Options
from .stats import Board
from .worker import Worker

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_STDIN = 0
# A signal that comes just before the main thread waits, or that another thread takes, is handled only when it wakes.
_WAKE_S = 0.5


def run(options: Options, listeners: list[socket.socket], tls: ssl.SSLContext | None, url: str) -> NoReturn:
    """Serve on the listeners, print the URL once every worker is ready, and end the process when stopped."""
    board = Board(options.workers)
    # Keeps the imported modules out of every later collection, and their pages shared between workers.
    gc.freeze()

    def work(index: int, lifeline: int | None, on_ready: Callable[[], object]) -> NoReturn:
        worker = Worker(options, board, index)
        _work(worker, listeners[index], tls, lifeline, on_ready)

    def announce() -> None:
        print(f"listening on {url}", flush=True)

    stdin = _STDIN if options.exit_with_stdin else None
    if options.workers == 1:
        work(0, stdin, announce)

    ours, theirs = socket.socketpair()
    pids = []
    for index in range(options.workers):
        if (pid := os.fork()) == 0:
            ours.close()
            work(index, theirs.fileno(), lambda: theirs.send(b"."))
        pids.append(pid)
    theirs.close()
    _supervise(pids, ours, stdin, announce)


def _work(
    worker: Worker,
    listener: socket.socket,
    tls: ssl.SSLContext | None,
    lifeline: int | None,
    on_ready: Callable[[], object],
) -> NoReturn:
    async def serve() -> None:
        async with await start_serving(worker, listener, tls):
            on_ready()
            while True:
                await asyncio.sleep(_WAKE_S)

    leave = _exit_when_stopped(worker.cleanup.close, lifeline)
    try:
        asyncio.run(serve())
    except EnvError as error:
        print(f"{PROG}: {error}", file=sys.stderr, flush=True)
        leave(2)
    except Exception:
        traceback.print_exc()
    leave(1)


def _supervise(pids: list[int], workers: socket.socket, lifeline: int | None, announce: Callable[[], None]) -> NoReturn:
    """Announce the server once each worker has sent a byte, and stop it if one dies: its counts would be wrong."""

    def stop_workers() -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        workers.shutdown(socket.SHUT_WR)
        for pid in pids:
            os.waitpid(pid, 0)

    def on_worker_exit(*_: object) -> None:
        if ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            # Ctrl-C reaches the whole process group, so a worker may finish its orderly exit first.
            orderly = ended.si_code == os.CLD_EXITED and ended.si_status == 0
            if not orderly:
                print(f"{PROG}: worker {ended.si_pid} died; stopping", file=sys.stderr, flush=True)
            leave(0 if orderly else 1)

    leave = _exit_when_stopped(stop_workers, lifeline)
    signal.signal(signal.SIGCHLD, on_worker_exit)
    on_worker_exit()
    if all(workers.recv(1) for _ in pids):
        announce()
    while True:
        time.sleep(_WAKE_S)


def _exit_when_stopped(cleanup: Callable[[], object], lifeline: int | None) -> Callable[[int], NoReturn]:
    """Exit on SIGINT, SIGTERM or the lifeline's end, and return the function that does it.

    This stays clear of the event loop, which ``--wait-mode blocking`` can hold for any length of time.
    """

    def leave(status: int) -> NoReturn:
        for number in _STOP_SIGNALS:
            signal.signal(number, lambda *_: None)
        try:
            cleanup()
        finally:
            os._exit(status)

    def watch(descriptor: int, main_thread: int) -> None:
        with contextlib.suppress(OSError):
            while os.read(descriptor, 4096):
                pass
        signal.pthread_kill(main_thread, signal.SIGTERM)

    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: leave(0))
    if lifeline is not None:
        threading.Thread(target=watch, args=(lifeline, threading.get_ident()), daemon=True).start()
    return leave
