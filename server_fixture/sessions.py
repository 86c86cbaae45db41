"""Opens and ends sessions. As in OpenEnv, each worker has one session limit for all of its routes."""

import asyncio
import contextlib
import gc
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from .env import Env
from .leaks import ending_names
from .worker import Worker

_COLLECTION_DELAY_S = 0.05
_Env = TypeVar("_Env", bound=Env, covariant=True)


class AtCapacity(Exception):
    def __init__(self, limit: int) -> None:
        super().__init__(f"Server at capacity: {limit}/{limit} sessions active")
        self.details = {"active_sessions": limit, "max_sessions": limit}


@dataclass(slots=True)
class Session(Generic[_Env]):
    env: _Env
    id: str | None = None
    """This is set if requests name the session by id. Such a session stays open when a connection closes."""
    holders: int = 0
    """This is the number of requests and WebSockets that are using a named session now."""
    closing: bool = False
    ended: bool = False
    expiry: asyncio.TimerHandle | None = None


class Sessions(Generic[_Env]):
    def __init__(self, worker: Worker, make_env: Callable[[bool], _Env], idle_ending: str = "server") -> None:
        """Sessions that ``--idle-timeout`` ends are counted under ``idle_ending``, a key of ``ended`` in ``/stats``."""
        self._idle_ending = idle_ending
        self.worker = worker
        self.make_env = make_env
        """This builds an env. Its argument says whether the env is stateless."""
        self._named: dict[str, Session[_Env]] = {}
        self._slots_taken = 0
        self._collection: asyncio.TimerHandle | None = None
        worker.on_drop_all.append(self._end_all_named)

    def open(self) -> Session[_Env]:
        """Open a session, which takes one slot. Raises AtCapacity."""
        worker = self.worker
        if self._slots_taken == worker.options.max_sessions:
            worker.counts.add("sessions_refused")
            raise AtCapacity(self._slots_taken)
        session = Session(self.make_env(False))
        if self._collection:
            self._collection.cancel()
        self._slots_taken += 1
        worker.live_sessions += 1
        worker.counts.add("sessions_opened")
        worker.counts.add_sessions(1)
        return session

    def open_named(self, session_id: str | None = None) -> Session[_Env]:
        """Open a session that ``find`` can look up, under a random id unless one is given. Raises AtCapacity."""
        session = self.open()
        session.id = os.urandom(16).hex() if session_id is None else session_id
        self._named[session.id] = session
        self._start_idle_timer(session)
        return session

    def find(self, session_id: object) -> Session[_Env] | None:
        return self._named.get(session_id) if isinstance(session_id, str) else None

    def all_named(self) -> list[Session[_Env]]:
        return list(self._named.values())

    @contextlib.contextmanager
    def using(self, session: Session[_Env]) -> Iterator[_Env]:
        """Keep a named session from expiring, and put off a requested close, until the block ends."""
        session.holders += 1
        if session.expiry:
            session.expiry.cancel()
        try:
            yield session.env
        finally:
            session.holders -= 1
            if session.closing and not session.holders:
                self.end(session, "close")
            else:
                self._start_idle_timer(session)

    async def close(self, session: Session[Env]) -> None:
        """End a named session at its client's request. With ``--keep-cancelled``, a running call puts the end off."""
        if session.holders and self.worker.options.keep_cancelled:
            session.closing = True
        else:
            self.end(session, "close")
        await self.worker.wait(self.worker.options.done_delay)

    def end(self, session: Session[Env], ending: str) -> None:
        """Free the session. ``ending`` is a key of ``ended`` in ``/stats``; only the first call counts."""
        if session.ended:
            return
        session.ended = True
        if session.id is not None:
            del self._named[session.id]
        if session.expiry:
            session.expiry.cancel()
        session.env.close()
        worker = self.worker
        worker.live_sessions -= 1
        mid_call = session.env.unfinished_turns > 0
        endings = ending_names(ending, mid_call)
        worker.leaks.leak_after(endings)
        worker.counts.add("ended_mid_call", mid_call)
        worker.counts.add(f"ended.{ending}")
        if not worker.leaks.keeps_slot(endings):
            self._slots_taken -= 1
            worker.counts.add_sessions(-1)
        if not worker.live_sessions:
            # Closed connections leave reference cycles behind. If they were not collected whenever the server is empty,
            # they would look like a slow memory leak.
            self._collection = asyncio.get_running_loop().call_later(_COLLECTION_DELAY_S, gc.collect)

    def _end_all_named(self) -> None:
        for session in self.all_named():
            self.end(session, "server")

    def _start_idle_timer(self, session: Session[Env]) -> None:
        timeout_s = self.worker.options.idle_timeout
        if timeout_s and not session.holders and not session.ended:
            session.expiry = asyncio.get_running_loop().call_later(timeout_s, self._expire, session)

    def _expire(self, session: Session[Env]) -> None:
        self.worker.counts.add("field_faults.idle_drop")
        self.end(session, self._idle_ending)
