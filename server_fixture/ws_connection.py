"""Serves one WebSocket connection.

It answers requests in order, sends pings as uvicorn does, and reports how the connection ended.
"""

import asyncio
import contextlib
import os
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from aiohttp import WSCloseCode, WSMsgType, web

from .faults import BROKEN_JSON, Disconnect, Hang, Malformed
from .http_server import HttpServer, drop
from .worker import Call

Answer = Callable[[Call, str | bytes], Awaitable[bytes]]
"""An Answer returns the reply to a text or binary message. It may raise CloseConnection or one of WIRE_FAULTS."""


class CloseConnection(Exception):
    """End the connection with close code 1000, after an optional last message."""

    def __init__(self, ending: str, message: bytes | None = None) -> None:
        self.ending = ending
        self.message = message


class WebSocketConnection:
    """Call ``accept`` first, then ``answer_requests`` or ``send``, and ``close`` last.

    The task that reads a request also answers it, which is cheapest when the answer is ready at once. If the answer has
    to wait, a new task takes over the reading, so that pongs and a lost client are noticed during a long call.
    """

    _answer: Answer
    _reader: asyncio.Task[None]

    def __init__(self, server: HttpServer, request: web.BaseRequest) -> None:
        self._worker = server.worker
        self._options = options = server.worker.options
        self._request = request
        self._connection_loss = server.connection_loss(request)
        self._loop = asyncio.get_running_loop()
        self.socket = web.WebSocketResponse(autoping=False, autoclose=False, max_msg_size=options.max_message)
        self._ending: asyncio.Future[str] = self._loop.create_future()
        self._tasks: set[asyncio.Task[None]] = set()
        self._backlog: deque[tuple[Call, str | bytes]] = deque()
        self._answering: asyncio.Task[None] | None = None
        self._hung = False
        self._delayed_reply: bytes | None = None
        self._awaited_pong: bytes | None = None
        self._ping_timer: asyncio.TimerHandle | None = None
        self._idle_timer: asyncio.TimerHandle | None = None
        self._starting: contextlib.ExitStack | None = None

    async def accept(self) -> bool:
        """Complete the handshake. Return False if the connection was lost or dropped."""
        try:
            with contextlib.ExitStack() as starting:
                starting.enter_context(self._worker.faults.starting())
                if self._options.connect_delay:
                    await asyncio.sleep(self._options.connect_delay)
                await self.socket.prepare(self._request)
                # The connection counts toward --accept-burst until it sends its first request.
                self._starting = starting.pop_all()
        except (Disconnect, ConnectionError):
            return False
        return True

    async def answer_requests(self, answer: Answer) -> str:
        """Answer requests until the connection ends. Return how it ended, as a key of ``ended`` in ``/stats``."""
        self._answer = answer
        self._start_reader()
        self._schedule_ping()
        self._start_idle_timer()
        ending = await self._ending
        if self._answering and self._options.keep_cancelled and not self._hung:
            await asyncio.wait([self._answering])
        for timer in (self._ping_timer, self._idle_timer):
            if timer:
                timer.cancel()
        if running := [task for task in self._tasks if task.cancel()]:
            await asyncio.wait(running)
        # These attributes form a reference cycle that includes the session. Deleting them frees it at once.
        del self._answer, self._reader
        return ending

    async def send(self, message: bytes) -> None:
        # A lost connection is ignored here, because the reading task notices it and reports it.
        try:
            await self.socket.send_frame(message, WSMsgType.TEXT)
        except ConnectionError:
            pass

    async def close(self) -> None:
        self._finish_starting()
        if self._ending.done() and self._ending.result() == "ping_timeout":
            await self.socket.close(code=WSCloseCode.INTERNAL_ERROR, message=b"keepalive ping timeout", drain=False)
        else:
            await self.socket.close(drain=False)
        # If the client never reads the remaining output, only an abort frees the descriptor.
        if (transport := self._request.transport) and transport.get_write_buffer_size():
            transport.abort()

    def _end(self, ending: str) -> None:
        if not self._ending.done():
            self._ending.set_result(ending)

    def _drop(self) -> None:
        self._end("server")
        drop(self._request)

    def _finish_starting(self) -> None:
        if self._starting:
            self._starting.close()
            self._starting = None

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _start_reader(self) -> None:
        if not self._ending.done():
            self._reader = self._spawn(self._read())

    async def _read(self) -> None:
        this_task = self._reader
        while not self._ending.done() and self._reader is this_task:
            kind, data, _ = await self.socket.receive()
            if kind is WSMsgType.TEXT or kind is WSMsgType.BINARY:
                self._backlog.append((Call(self._worker), data))
                if not self._answering:
                    self._answering = this_task
                    next_reader = self._loop.call_soon(self._start_reader)
                    await self._answer_backlog()
                    next_reader.cancel()
                    self._answering = None
            elif kind is WSMsgType.PING:
                await self._send_control(data, WSMsgType.PONG)
            elif kind is WSMsgType.PONG:
                if data == self._awaited_pong:
                    self._schedule_ping()
            elif kind is WSMsgType.CLOSE:
                self._end("close")
            elif self._connection_loss.done() and self.socket.close_code != WSCloseCode.MESSAGE_TOO_BIG:
                self._end(self._connection_loss.result())
            else:
                self._end("server")

    async def _answer_backlog(self) -> None:
        self._finish_starting()
        if self._idle_timer:
            self._idle_timer.cancel()
        while self._backlog and not self._ending.done():
            call, message = self._backlog.popleft()
            with call:
                reply = await self._reply_to(call, message)
            if reply:
                call.answered()
                await self.send(reply)
        self._start_idle_timer()

    async def _reply_to(self, call: Call, message: str | bytes) -> bytes | None:
        try:
            reply = await self._answer(call, message)
        except Malformed:
            reply = BROKEN_JSON
        except Hang:
            self._hung = True
            await asyncio.shield(self._ending)
            return None
        except Disconnect:
            self._drop()
            return None
        except CloseConnection as closing:
            if closing.message:
                await self.send(closing.message)
            self._end(closing.ending)
            return None
        except Exception:
            # Drop the connection, so that the client does not take a crash for a hang. asyncio prints the traceback.
            self._drop()
            raise
        rate = self._options.late_reply_rate
        if self._delayed_reply or (
            rate and call.is_turn and self._worker.faults.should_inject(rate, "field_faults.late_reply")
        ):
            previous, self._delayed_reply = self._delayed_reply, reply
            return previous
        return reply

    async def _send_control(self, payload: bytes, kind: WSMsgType) -> None:
        with contextlib.suppress(ConnectionError):
            await self.socket.send_frame(payload, kind)

    def _schedule_ping(self) -> None:
        self._awaited_pong = None
        if self._ping_timer:
            self._ping_timer.cancel()
        if self._options.ping_interval:
            self._ping_timer = self._loop.call_later(self._options.ping_interval, self._ping)

    def _ping(self) -> None:
        # The payload is random, so that a client can send the matching pong only after reading the ping.
        payload = os.urandom(4)
        self._spawn(self._send_control(payload, WSMsgType.PING))
        if self._options.ping_timeout:
            self._awaited_pong = payload
            self._ping_timer = self._loop.call_later(self._options.ping_timeout, self._end, "ping_timeout")
        else:
            self._schedule_ping()

    def _start_idle_timer(self) -> None:
        if self._options.idle_timeout and not self._ending.done():
            self._idle_timer = self._loop.call_later(self._options.idle_timeout, self._drop_idle)

    def _drop_idle(self) -> None:
        self._worker.counts.add("field_faults.idle_drop")
        self._drop()
