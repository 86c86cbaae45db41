"""A process that plays the env. Each session is a connection on which requests and replies are lines of JSON."""

import asyncio
import contextlib
import copy
import faulthandler
import json
import linecache
import os
import random
import socket
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import monotonic
from typing import Any

from . import Config, watch
from .adapters import adapter_for
from .adapters.base import Adapter, BadEnv, Reported, Turn
from .places import describe_error
from .runner import HostRequest, Runner
from .values import plain

NUMBER_BYTES = 4
_LONGEST_REQUEST = 2**30
_CLOSE_TIMEOUT_S = 30.0


def load(config: Config) -> Adapter | str:
    """Import the env. Returns the reason if that fails."""
    watch.install_spies()
    try:
        return adapter_for(config["spec"], config["kwargs"])
    except BaseException as error:
        return _why_not_loaded(error)


def _why_not_loaded(error: BaseException) -> str:
    if isinstance(error, BadEnv):
        return str(error)
    traceback.print_exception(error)
    if isinstance(error, ModuleNotFoundError):
        return f"{describe_error(error)}; install it for {sys.executable}, or name another Python with --env-python"
    return f"loading it raised {describe_error(error)}"


class _Worker:
    def __init__(self, config: Config, loaded: Adapter | str, control: socket.socket, crash_file: int) -> None:
        self.config, self.loaded, self.control, self._crash_file = config, loaded, control, crash_file
        self.sessions: set[asyncio.Task[None]] = set()
        self.shared: watch.SharedValues | None = None
        self.printed_errors: set[object] = set()
        self.starting = 0
        """How many sessions are making or resetting their env now."""
        self.last_start_ended = 0.0
        self.facts: dict[str, Any] | None = None

    async def serve(self) -> None:
        config = self.config
        if config["runner"] is None:
            await self.describe()
        defaults = self.loaded if isinstance(self.loaded, Adapter) else Adapter
        self.threads = config["workers"] or defaults.threads
        self.runner = Runner(config["runner"] or defaults.runner, self.threads)
        shares_a_loop = self.runner.name == "asyncio" or (self.runner.name == "threads" and defaults.is_async)
        self.watch = watch.Watch(shares_a_loop, self._crash_file)
        self.watch.start()
        asyncio.get_running_loop().add_reader(self.control, self._take_session)
        await asyncio.Event().wait()

    async def describe(self) -> dict[str, Any]:
        if self.facts is None and isinstance(self.loaded, Adapter):
            self.loaded.call = partial(self._call_untimed, self.loaded)
            try:
                self.facts = await self.loaded.describe()
            except BaseException as error:
                self.loaded = _why_not_loaded(error)
        return self.facts or {}

    @staticmethod
    async def _call_untimed(adapter: Adapter, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        call = partial(function, *args, **keywords)
        return await Runner("serial", None).call(HostRequest(0.0, 0.0), None, adapter.is_async, call)

    def _take_session(self) -> None:
        number, descriptors, _, _ = socket.recv_fds(self.control, NUMBER_BYTES, 1)
        if not descriptors:
            os._exit(0)
        os.set_inheritable(descriptors[0], False)
        task = asyncio.create_task(_Session(self, number).serve(socket.socket(fileno=descriptors[0])))
        self.sessions.add(task)
        task.add_done_callback(self.sessions.discard)


class _Session:
    def __init__(self, worker: _Worker, number: bytes) -> None:
        self._worker, self._number = worker, number
        self._env: Adapter | None = None
        self._pool = worker.runner.pool
        if self._pool is None and worker.runner.name == "threads":
            self._pool = ThreadPoolExecutor(1, "env")
        self._rng = random.Random()
        self._seeded_at = ""

    async def serve(self, connection: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=connection, limit=_LONGEST_REQUEST)
        # asyncio would allocate 256 kB for each read, which costs more than a step of a small env.
        writer.transport.max_size = 2**14  # type: ignore[attr-defined]
        last_reply = b""
        try:
            while (line := await reader.readline()).endswith(b"\n"):
                operation, arguments, sent, timeout_s = json.loads(line)
                reply = (
                    json.dumps(await self._answer(operation, arguments, HostRequest(sent, timeout_s))).encode() + b"\n"
                )
                if operation == "close":
                    last_reply = reply
                    break
                writer.write(reply)
        except OSError:
            pass
        finally:
            if self._env is not None:
                await self._answer("close", [], HostRequest(monotonic(), _CLOSE_TIMEOUT_S))
            if self._pool is not None and self._pool is not self._worker.runner.pool:
                self._pool.shutdown(wait=False)
            # The supervisor must know that this worker is free before the client asks for its next session.
            self._worker.control.sendall(self._number)
            writer.write(last_reply)
            writer.close()

    async def _answer(self, operation: str, arguments: list[Any], request: HostRequest) -> dict[str, Any]:
        worker, self._request = self._worker, request
        worker.watch.begin(request, sets_deadline=operation not in ("describe", "open", "close"))
        worker.starting += (starts := operation in ("open", "reset"))
        try:
            reply: dict[str, Any] = await getattr(self, f"_{operation}")(*arguments)
        except BaseException as error:
            reply = self._failure(error) if request.stuck_at is None else self._give_up(request.stuck_at)
        worker.watch.end(request)
        if starts:
            worker.starting, worker.last_start_ended = worker.starting - 1, monotonic()
        busy = worker.runner.busy
        wait_s = max(0.0, busy.until(monotonic()) - busy.until(request.sent) - request.busy_s)
        if request.cpu_s:
            watch.note_contention(request, wait_s)
        reply["times"] = request.env_s, wait_s
        while watch.sightings:
            reply.setdefault("sightings", []).append(watch.sightings.popleft())
        return reply

    def _give_up(self, place: str) -> dict[str, Any]:
        if self._request.thread is not None:
            self._env = None  # The call is still running, so the env must not be closed beside it.
        return {"failure": "reply_timeout", "words": f"{self._request.timeout_s:g} s" + (place and f", at {place}")}

    def _failure(self, error: BaseException) -> dict[str, Any]:
        if isinstance(error, BadEnv):
            return {"failure": "env_misfit", "words": str(error)}
        if isinstance(error, Reported):
            return {"failure": "env_raised", "words": str(error)}
        if isinstance(error.__cause__, StopIteration):
            error = error.__cause__  # Python replaces this exception when it passes through a coroutine.
        *_, (frame, line) = traceback.walk_tb(error.__traceback__)
        if (key := (type(error), frame.f_code, line)) not in self._worker.printed_errors:
            self._worker.printed_errors.add(key)
            traceback.print_exception(error)
        is_written_out = linecache.getline(frame.f_code.co_filename, line).lstrip().startswith(("raise", "assert"))
        return {
            "failure": "env_raised",
            "words": describe_error(error),
            "type": type(error).__name__,
            # A refusal is an error that the function itself raises about its arguments.
            "refusal": str(error) if is_written_out and type(error) in (ValueError, AssertionError) else None,
        }

    def _call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        sees_loop = self._env is not None and self._env.is_async
        return self._worker.runner.call(self._request, self._pool, sees_loop, partial(function, *arguments, **keywords))

    @property
    def env(self) -> Adapter:
        assert self._env is not None
        return self._env

    async def _describe(self) -> dict[str, Any]:
        worker = self._worker
        facts = await worker.describe()
        if isinstance(worker.loaded, str):
            raise BadEnv(worker.loaded)
        workers = {"threads": worker.threads, "processes": worker.config["workers"]}.get(worker.runner.name)
        return {"facts": {**facts, "runner": worker.runner.name, "workers": workers}}

    async def _open(self) -> dict[str, Any]:
        if isinstance(loaded := self._worker.loaded, str):
            raise BadEnv(loaded)
        self._env = env = copy.copy(loaded)
        env.call = self._call
        await env.open()
        watch.install_spies()
        self._worker.shared = self._worker.shared or watch.SharedValues(env.env)
        return {}

    async def _reset(self, row: dict[str, Any]) -> dict[str, Any]:
        self._rng.seed(repr(row))
        turn = await self.env.reset(row)
        self._seeded_at = watch.last_seeding[0] if watch.last_seeding[1] > self._request.sent else ""
        return {**self._reply(turn), "tools": self.env.tools}

    async def _step(self, action: Any) -> dict[str, Any]:
        return await self._play(self.env.step(action))

    async def _call_tool(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        return await self._play(self.env.call_tool(name, arguments))

    async def _verify(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return await self._play(self.env.score(arguments))

    async def _play(self, call: Any) -> dict[str, Any]:
        if not self._seeded_at or len(self._worker.sessions) < 2:
            return self._reply(await call)
        before, turn = watch.random_state(), await call
        # The start of another session changes the state too, and an env that seeds at every step does no harm.
        others_at = max(watch.last_seeding[1], self._worker.last_start_ended)
        if watch.random_state() != before and not self._worker.starting and others_at < self._request.sent:
            watch.sightings.append(("env_shares_random", self._seeded_at, 0.0))
            self._seeded_at = ""
        return self._reply(turn)

    def _reply(self, turn: Turn) -> dict[str, Any]:
        observation = plain(turn.observation)
        observation = observation if isinstance(observation, dict) else {"observation": observation}
        if info := plain(turn.info):
            observation.setdefault("info", info)
        move = None if turn.done else plain(self.env.suggest(self._rng), whole=True)
        return {"observation": observation, "reward": plain(turn.reward), "done": bool(turn.done), "move": move}

    async def _close(self) -> dict[str, Any]:
        try:
            if self._env is not None:
                await self._env.close()
        finally:
            self._env = None
            if self._worker.shared is not None:
                self._worker.shared.look()
        return {}


def main(config: Config, loaded: Adapter | str | None, control: socket.socket, crash_file: int) -> None:
    faulthandler.enable(crash_file)
    exit_now, pid = os._exit, os.getpid()

    def exit_with_stack(code: int) -> Any:
        with contextlib.suppress(Exception):
            if os.getpid() == pid:
                sys.stdout.flush()
                faulthandler.dump_traceback(crash_file, all_threads=False)
        exit_now(code)

    os._exit = exit_with_stack  # type: ignore[assignment]
    asyncio.run(_Worker(config, loaded or load(config), control, crash_file).serve())
