"""Serves OpenEnv's WebSocket routes: ``/ws`` for messages with a ``type``, and ``/mcp`` for JSON-RPC."""

import functools
from collections.abc import Awaitable, Callable

import orjson
from aiohttp import web

from . import jsonrpc
from .env import SteppedEnv
from .faults import WIRE_FAULTS
from .http_server import HttpServer, drop
from .jsonrpc import RpcError
from .openenv_rpc import OpenEnvRpc, capacity_error
from .sessions import AtCapacity, Session, Sessions
from .validation import Invalid, Json, field, forbid_extras, parse
from .worker import Call
from .ws_connection import CloseConnection, WebSocketConnection

_BARE = frozenset({"type"})
_WITH_DATA = frozenset({"type", "data"})
_Answer = Callable[[Session[SteppedEnv], Call, str | bytes], Awaitable[bytes]]


class OpenEnvSockets:
    def __init__(self, server: HttpServer, sessions: Sessions[SteppedEnv], rpc: OpenEnvRpc) -> None:
        self._server = server
        self._worker = server.worker
        self._sessions = sessions
        self._rpc = rpc

    async def serve_envelopes(self, request: web.BaseRequest) -> web.StreamResponse:
        """Serve ``/ws`` with a new session or, given ``?session_id=``, with one that was created over JSON-RPC."""
        connection = WebSocketConnection(self._server, request)
        if not await connection.accept():
            return drop(request)
        if request.query_string and "session_id" in request.query:
            await self._attach(connection, request.query["session_id"])
        elif at_capacity := await self._serve_new_session(connection, self._answer_envelope):
            await connection.send(_error("CAPACITY_REACHED", str(at_capacity), **at_capacity.details))
        await connection.close()
        return connection.socket

    async def serve_rpc(self, request: web.BaseRequest) -> web.StreamResponse:
        connection = WebSocketConnection(self._server, request)
        if not await connection.accept():
            return drop(request)
        if at_capacity := await self._serve_new_session(connection, self._answer_rpc):
            await connection.send(orjson.dumps(capacity_error(at_capacity).reply()))
        await connection.close()
        return connection.socket

    async def _serve_new_session(self, connection: WebSocketConnection, answer: _Answer) -> AtCapacity | None:
        """Open a session and serve it until the connection ends. If the server is full, return that error instead."""
        try:
            session = self._sessions.open()
        except AtCapacity as at_capacity:
            return at_capacity
        self._sessions.end(session, await connection.answer_requests(functools.partial(answer, session)))
        return None

    async def _attach(self, connection: WebSocketConnection, session_id: str) -> None:
        session = self._sessions.find(session_id)
        if session is None:
            await connection.send(_error("SESSION_ERROR", f"Unknown session_id: {session_id}"))
            return
        with self._sessions.using(session):
            await connection.answer_requests(functools.partial(self._answer_envelope, session))

    async def _answer_envelope(self, session: Session[SteppedEnv], call: Call, text: str | bytes) -> bytes:
        if not isinstance(text, str):
            raise CloseConnection("server", _error("SESSION_ERROR", "Expected a text frame"))
        try:
            message = parse(text)
        except ValueError as error:
            return _error("INVALID_JSON", f"Invalid JSON: {error}")
        if not isinstance(message, dict):
            raise CloseConnection("server", _error("SESSION_ERROR", "Expected a JSON object"))
        try:
            return await self._dispatch(session, call, message)
        except (CloseConnection, *WIRE_FAULTS):
            raise
        except Invalid as invalid:
            return _error("VALIDATION_ERROR", "Invalid message", errors=invalid.errors)
        except Exception as error:
            return _error("EXECUTION_ERROR", str(error))

    async def _dispatch(self, session: Session[SteppedEnv], call: Call, message: Json) -> bytes:
        env = session.env
        match message.get("type"):
            case "step":
                forbid_extras(message, _WITH_DATA)
                kind, data = "observation", await env.step(call, field(message, "data", "object"))
            case "reset":
                forbid_extras(message, _WITH_DATA)
                kind, data = "observation", await env.reset(field(message, "data", "object", {}))
            case "state":
                forbid_extras(message, _BARE)
                kind, data = "state", env.state()
            case "mcp":
                forbid_extras(message, _WITH_DATA)
                kind, data = "mcp", await self._rpc.answer(call, field(message, "data", "object"), env)
            case "close":
                forbid_extras(message, _BARE)
                await self._tear_down(session)
                raise CloseConnection("close")
            case other:
                return _error("UNKNOWN_TYPE", f"Unknown message type: {other!r}")
        return orjson.dumps({"type": kind, "data": data})

    async def _tear_down(self, session: Session[SteppedEnv]) -> None:
        self._worker.counts.add("served.close")
        if session.id:
            return
        # The slot is freed first, then the teardown delay passes, and the close frame is sent last.
        self._sessions.end(session, "close")
        if not session.env.has_done_tool:
            await self._worker.wait(self._worker.options.done_delay)

    async def _answer_rpc(self, session: Session[SteppedEnv], call: Call, text: str | bytes) -> bytes:
        try:
            request = jsonrpc.decode(text)
        except RpcError as error:
            return orjson.dumps(error.reply())
        reply = orjson.dumps(await self._rpc.answer(call, request, session.env))
        if not isinstance(request, dict):
            raise CloseConnection("server", reply)
        return reply


def _error(code: str, message: str, **details: object) -> bytes:
    return orjson.dumps({"type": "error", "data": {"message": message, "code": code, **details}})
