"""Runs a session's shop or shell, in the server or in a child process. As a fault, sessions share one."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from typing import Protocol

from .children import ChildConnection, spawn
from .faults import EnvError
from .programs import PROGRAMS, Program
from .validation import Json
from .worker import Worker

CHILD_TIMEOUT_S = 30


class Sandbox(Protocol):
    async def run(self, name: str, arguments: Json) -> tuple[int, str]:
        """Call the program's ``run``. Raises EnvError if its process has exited, and TimeoutError if it is silent."""

    def close(self) -> None: ...


OpenSandbox = Callable[[], Awaitable[Sandbox]]


def sandbox_opener(worker: Worker, program: str) -> OpenSandbox:
    """Return the function that gives a session its sandbox. ``program`` is a key of PROGRAMS."""
    if worker.options.isolation == "process":
        return _ForkServer(worker, program).open
    if worker.options.shared_state:
        return _InProcess(program).open
    return lambda: _InProcess(program).open()


class _InProcess:
    """This is a program in the server's process. It is closed when the last session that opened it closes it."""

    _program: Program

    def __init__(self, program: str) -> None:
        self._start_program = PROGRAMS[program]
        self._holders = 0

    async def open(self) -> Sandbox:
        if not self._holders:
            self._program = self._start_program()
        self._holders += 1
        return self

    async def run(self, name: str, arguments: Json) -> tuple[int, str]:
        return self._program.run(name, arguments)

    def close(self) -> None:
        self._holders -= 1
        if not self._holders:
            self._program.close()


class _InChild:
    def __init__(self, connection: ChildConnection) -> None:
        self._connection = connection

    async def run(self, name: str, arguments: Json) -> tuple[int, str]:
        async with asyncio.timeout(CHILD_TIMEOUT_S):
            status, text = await self._connection.ask(name, arguments)
        return status, text

    def close(self) -> None:
        self._connection.close()


class _ForkServer:
    def __init__(self, worker: Worker, program: str) -> None:
        self._options = worker.options
        self._program = program
        # This limits the descriptors that wait for the fork server, so that sending one never blocks the event loop.
        self._starting = asyncio.Semaphore(32)
        self._start()
        worker.cleanup.callback(self._stop)

    async def open(self) -> Sandbox:
        async with self._starting:
            try:
                sandbox = _InChild(await ChildConnection.from_socket(self._fork()))
            except OSError as error:
                raise EnvError(str(error)) from None
            try:
                # The child answers only after it has started and allocated its memory.
                await sandbox.run(PROGRAMS[self._program].harmless_call, {})
            except BaseException:
                sandbox.close()
                raise
        return sandbox

    def _fork(self) -> socket.socket:
        if self._process.poll() is not None:
            self._stop()
            self._start()
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
        return ours

    def _start(self) -> None:
        options = self._options
        arguments = (self._program, options.session_memory, options.episode_cpu, options.zombies)
        self._process, self._control = spawn("fork_server", *arguments)

    def _stop(self) -> None:
        self._control.close()
        self._process.wait()
