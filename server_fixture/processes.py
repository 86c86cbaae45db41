"""Starts the worker processes and makes sure that they exit when the server does.

Every process watches a descriptor whose other end only its parent holds. The kernel closes that end when the parent
exits for any reason, so all processes exit even after the server gets a SIGKILL.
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
from .stats import SharedCounts
from .worker import Worker

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_STDIN = 0
# Python handles signals only while the main thread runs. A signal does not wake that thread if it arrives just before a
# wait or goes to another thread, so the thread wakes by itself at this interval.
_WAKE_S = 0.5


def run(options: Options, listeners: list[socket.socket], tls: ssl.SSLContext | None, url: str) -> NoReturn:
    """Serve on the listeners, print the URL once every worker is ready, and end the process when stopped."""
    shared_counts = SharedCounts(options.workers)
    # Freezing keeps the imported modules out of later garbage collections, so the workers go on sharing their pages.
    gc.freeze()

    def work(index: int, parent_descriptor: int | None, on_ready: Callable[[], object]) -> NoReturn:
        worker = Worker(options, shared_counts, index)
        _work(worker, listeners[index], tls, parent_descriptor, on_ready)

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
    parent_descriptor: int | None,
    on_ready: Callable[[], object],
) -> NoReturn:
    async def serve() -> None:
        async with await start_serving(worker, listener, tls):
            on_ready()
            while True:
                await asyncio.sleep(_WAKE_S)

    exit_process = _exit_when_stopped(worker.cleanup.close, parent_descriptor)
    try:
        asyncio.run(serve())
    except EnvError as error:
        print(f"{PROG}: {error}", file=sys.stderr, flush=True)
        exit_process(2)
    except Exception:
        traceback.print_exc()
    exit_process(1)


def _supervise(
    pids: list[int], workers: socket.socket, parent_descriptor: int | None, announce: Callable[[], None]
) -> NoReturn:
    """Print the URL once every worker has reported that it is ready.

    If a worker dies, stop the whole server, because its counts would be wrong from then on.
    """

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
            exit_process(0 if orderly else 1)

    exit_process = _exit_when_stopped(stop_workers, parent_descriptor)
    signal.signal(signal.SIGCHLD, on_worker_exit)
    on_worker_exit()
    if all(workers.recv(1) for _ in pids):
        announce()
    while True:
        time.sleep(_WAKE_S)


def _exit_when_stopped(cleanup: Callable[[], object], parent_descriptor: int | None) -> Callable[[int], NoReturn]:
    """Arrange to exit on SIGINT, on SIGTERM or when ``parent_descriptor`` closes. Return the function that exits.

    This does not use the event loop, because ``--wait-mode blocking`` can block the loop for any length of time.
    """

    def exit_process(status: int) -> NoReturn:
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
        signal.signal(number, lambda *_: exit_process(0))
    if parent_descriptor is not None:
        threading.Thread(target=watch, args=(parent_descriptor, threading.get_ident()), daemon=True).start()
    return exit_process
