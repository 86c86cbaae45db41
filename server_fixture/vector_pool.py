"""Manages a pool of env processes, whose ids count up from 0."""

import asyncio
import contextlib
import subprocess
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from .children import ChildConnection, spawn
from .faults import EnvError, HttpError
from .worker import Worker

_PROBE_TIMEOUT_S = 60


@dataclass
class EnvProcess:
    process: subprocess.Popen[bytes]
    connection: ChildConnection


class VectorPool:
    def __init__(self, worker: Worker) -> None:
        self.envs: list[EnvProcess] = []
        self.replaced = 0
        self._worker = worker
        self._busy: set[int] = set()
        self._resizing = asyncio.Lock()
        self._processes: set[subprocess.Popen[bytes]] = set()
        worker.cleanup.callback(self._kill_all)

    async def resize(self, count: int) -> None:
        """Add envs to the end of the pool, or remove envs from the end. New envs are added once all of them answer.

        Raises HttpError if an env to remove is busy. Raises EnvError if a new env does not start, and the pool is then
        unchanged.
        """
        async with self._resizing:
            self._refuse_if_busy([env_id for env_id in self._busy if env_id >= count])
            before = len(self.envs)
            while len(self.envs) > count:
                self._remove(self.envs.pop())
            self.envs.extend(await self._start_and_probe(range(before, count)))
            self._worker.counts.add_sessions(count - before)

    @contextlib.asynccontextmanager
    async def batch(self, env_ids: list[int]) -> AsyncIterator[None]:
        """Reserve the envs for the block and apply ``--batch-timeout`` to it. Replace envs that die or time out in it.

        Raises HttpError on entry if an env is unknown or busy, and EnvError on exit if the batch failed.
        """
        for env_id in env_ids:
            if not 0 <= env_id < len(self.envs):
                raise HttpError(400, f"env_id {env_id} is out of range: the pool has {len(self.envs)} envs")
        self._refuse_if_busy(env_ids)
        self._busy.update(env_ids)
        timeout_s = self._worker.options.batch_timeout
        try:
            async with asyncio.timeout(timeout_s or None):
                yield
        except TimeoutError:
            stuck = [env_id for env_id in env_ids if self.envs[env_id].connection.queue_depth]
            raise EnvError(f"the batch timed out after {timeout_s:g} s{await self._replace(stuck)}") from None
        except EnvError as error:
            dead = [env_id for env_id in env_ids if not self.envs[env_id].connection.alive]
            raise EnvError(f"{error}{await self._replace(dead)}") from None
        finally:
            self._busy.difference_update(env_ids)

    async def dispatch(self, command: str, arguments: dict[int, str]) -> list[Any]:
        """Send each env its argument, all at once, and return the answers in the same order. Raises EnvError."""
        return await _ask_all([(self.envs[env_id], command, value) for env_id, value in arguments.items()])

    def _refuse_if_busy(self, env_ids: list[int]) -> None:
        if busy := sorted(self._busy.intersection(env_ids)):
            raise HttpError(409, f"envs {busy} are busy with another batch")

    async def _start_and_probe(self, env_ids: range) -> list[EnvProcess]:
        added = []
        try:
            for env_id in env_ids:
                added.append(await self._start(env_id))
            async with asyncio.timeout(_PROBE_TIMEOUT_S):
                await _ask_all([(env, "probe", "") for env in added])
        except BaseException as error:
            for env in added:
                self._remove(env)
            if isinstance(error, OSError):
                raise EnvError(f"an env did not start: {error!r}") from None
            raise
        return added

    async def _start(self, env_id: int) -> EnvProcess:
        options = self._worker.options
        process, connected = spawn("vector_env", env_id, options.seed, options.episode_steps, options.session_memory)
        self._processes.add(process)
        return EnvProcess(process, await ChildConnection.from_socket(connected))

    async def _replace(self, env_ids: list[int]) -> str:
        """Restart these envs, and return the words to add to the error message."""
        for env_id in env_ids:
            self._remove(self.envs[env_id])
            self.envs[env_id] = await self._start(env_id)
            self.replaced += 1
        return f"; replaced envs {env_ids}" if env_ids else ""

    def _remove(self, env: EnvProcess) -> None:
        env.connection.close()
        env.process.kill()
        env.process.wait()
        self._processes.discard(env.process)

    def _kill_all(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            # This runs in a signal handler, which may have interrupted another wait for the same process. That wait
            # holds a lock, so this one would block forever without a timeout.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(timeout=1)


async def _ask_all(requests: list[tuple[EnvProcess, str, str]]) -> list[Any]:
    """Return the answers of all envs. Wait for all even if one fails, so that none is busy after the batch."""
    asked = (env.connection.ask(command, argument) for env, command, argument in requests)
    answers = await asyncio.gather(*asked, return_exceptions=True)
    for answer in answers:
        if isinstance(answer, BaseException):
            raise answer
    return answers
