"""A pool of env processes, addressed by id from 0."""

import asyncio
import contextlib
import subprocess
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from .children import Link, spawn
from .faults import EnvError
from .worker import Worker

_PROBE_TIMEOUT_S = 60


class Refused(Exception):
    """A request that was turned down before any env was touched."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status = status


@dataclass
class Member:
    process: subprocess.Popen[bytes]
    link: Link


class VectorPool:
    def __init__(self, worker: Worker) -> None:
        self.members: list[Member] = []
        self.replaced = 0
        self._worker = worker
        self._busy: set[int] = set()
        self._resizing = asyncio.Lock()
        self._processes: set[subprocess.Popen[bytes]] = set()
        worker.cleanup.callback(self._kill_all)

    async def resize(self, count: int) -> None:
        """Add envs at the end, or remove them from it. New ones join once all have answered a probe.

        Raises Refused if an env to remove is busy, and EnvError, leaving the pool as it was, if one does not start.
        """
        async with self._resizing:
            self._refuse_busy([env_id for env_id in self._busy if env_id >= count])
            before = len(self.members)
            while len(self.members) > count:
                self._remove(self.members.pop())
            self.members.extend(await self._start_probed(range(before, count)))
            self._worker.counts.add_sessions(count - before)

    @contextlib.asynccontextmanager
    async def batch(self, env_ids: list[int]) -> AsyncIterator[None]:
        """Reserve the envs and apply one deadline to the block. Envs that died or got stuck in it are replaced.

        Raises Refused before the block, and EnvError after it.
        """
        for env_id in env_ids:
            if not 0 <= env_id < len(self.members):
                raise Refused(400, f"env_id {env_id} is out of range: the pool has {len(self.members)} envs")
        self._refuse_busy(env_ids)
        self._busy.update(env_ids)
        timeout_s = self._worker.options.batch_timeout
        try:
            async with asyncio.timeout(timeout_s or None):
                yield
        except TimeoutError:
            stuck = [env_id for env_id in env_ids if self.members[env_id].link.queue_depth]
            raise EnvError(f"the batch timed out after {timeout_s:g} s{await self._replace(stuck)}") from None
        except EnvError as error:
            dead = [env_id for env_id in env_ids if not self.members[env_id].link.alive]
            raise EnvError(f"{error}{await self._replace(dead)}") from None
        finally:
            self._busy.difference_update(env_ids)

    async def dispatch(self, command: str, arguments: dict[int, str]) -> list[Any]:
        """Send each env its argument, all at once, and return the answers in the same order. Raises EnvError."""
        return await _all_answers([(self.members[env_id], command, value) for env_id, value in arguments.items()])

    def _refuse_busy(self, env_ids: list[int]) -> None:
        if busy := sorted(self._busy.intersection(env_ids)):
            raise Refused(409, f"envs {busy} are busy with another batch")

    async def _start_probed(self, env_ids: range) -> list[Member]:
        added = []
        try:
            for env_id in env_ids:
                added.append(await self._start(env_id))
            async with asyncio.timeout(_PROBE_TIMEOUT_S):
                await _all_answers([(member, "probe", "") for member in added])
        except BaseException as error:
            for member in added:
                self._remove(member)
            if isinstance(error, OSError):
                raise EnvError(f"an env did not start: {error!r}") from None
            raise
        return added

    async def _start(self, env_id: int) -> Member:
        options = self._worker.options
        process, connected = spawn("vector_env", env_id, options.seed, options.episode_steps, options.session_memory)
        self._processes.add(process)
        return Member(process, await Link.over(connected))

    async def _replace(self, env_ids: list[int]) -> str:
        """Return a clause that reports what was done."""
        for env_id in env_ids:
            self._remove(self.members[env_id])
            self.members[env_id] = await self._start(env_id)
            self.replaced += 1
        return f"; replaced envs {env_ids}" if env_ids else ""

    def _remove(self, member: Member) -> None:
        member.link.close()
        member.process.kill()
        member.process.wait()
        self._processes.discard(member.process)

    def _kill_all(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            # With a timeout, because this can interrupt a wait that holds the process object's lock.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(timeout=1)


async def _all_answers(requests: list[tuple[Member, str, str]]) -> list[Any]:
    """Wait for every env even if one fails, so that none is still working when the batch is answered."""
    asked = (member.link.ask(command, argument) for member, command, argument in requests)
    answers = await asyncio.gather(*asked, return_exceptions=True)
    for answer in answers:
        if isinstance(answer, BaseException):
            raise answer
    return answers
