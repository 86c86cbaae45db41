"""OpenEnv's two WebSocket routes: ``/ws`` with its typed envelope, and ``/mcp`` with bare JSON-RPC."""

import functools
from collections.abc import Awaitable, Callable

import orjson
from aiohttp import web

from . import jsonrpc
from .channel import Channel, Farewell
from .faults import WIRE_FAULTS
from .http_server import HttpServer, drop
from .jsonrpc import RpcError
from .openenv_rpc import OpenEnvRpc, capacity_error
from .sessions import AtCapacity, Session, Sessions
from .validation import Invalid, Json, field, forbid_extras, parse
from .worker import Call

_BARE = frozenset({"type"})
_WITH_DATA = frozenset({"type", "data"})
_Answer = Callable[[Session, Call, str | bytes], Awaitable[bytes]]


class OpenEnvSockets:
    def __init__(self, server: HttpServer, sessions: Sessions, rpc: OpenEnvRpc) -> None:
        self._server = server
        self._worker = server.worker
        self._sessions = sessions
        self._rpc = rpc

    async def serve_envelopes(self, request: web.BaseRequest) -> web.StreamResponse:
        """``/ws``: a session of its own, or with ``?session_id=`` one that was created over JSON-RPC."""
        channel = Channel(self._server, request)
        if not await channel.accept():
            return drop(request)
        if request.query_string and "session_id" in request.query:
            await self._attach(channel, request.query["session_id"])
        elif full := await self._host(channel, self._answer_envelope):
            await channel.say(_error("CAPACITY_REACHED", str(full), **full.details))
        await channel.close()
        return channel.socket

    async def serve_rpc(self, request: web.BaseRequest) -> web.StreamResponse:
        channel = Channel(self._server, request)
        if not await channel.accept():
            return drop(request)
        if full := await self._host(channel, self._answer_rpc):
            await channel.say(orjson.dumps(capacity_error(full).reply()))
        await channel.close()
        return channel.socket

    async def _host(self, channel: Channel, answer: _Answer) -> AtCapacity | None:
        """Run a session for the life of the channel, or return why none was admitted."""
        try:
            session = self._sessions.open()
        except AtCapacity as full:
            return full
        self._sessions.end(session, await channel.converse(functools.partial(answer, session)))
        return None

    async def _attach(self, channel: Channel, session_id: str) -> None:
        session = self._sessions.find(session_id)
        if session is None:
            await channel.say(_error("SESSION_ERROR", f"Unknown session_id: {session_id}"))
            return
        with self._sessions.using(session):
            await channel.converse(functools.partial(self._answer_envelope, session))

    async def _answer_envelope(self, session: Session, call: Call, text: str | bytes) -> bytes:
        if not isinstance(text, str):
            raise Farewell("server", _error("SESSION_ERROR", "Expected a text frame"))
        try:
            message = parse(text)
        except ValueError as error:
            return _error("INVALID_JSON", f"Invalid JSON: {error}")
        if not isinstance(message, dict):
            raise Farewell("server", _error("SESSION_ERROR", "Expected a JSON object"))
        try:
            return await self._dispatch(session, call, message)
        except (Farewell, *WIRE_FAULTS):
            raise
        except Invalid as invalid:
            return _error("VALIDATION_ERROR", "Invalid message", errors=invalid.errors)
        except Exception as error:
            return _error("EXECUTION_ERROR", str(error))

    async def _dispatch(self, session: Session, call: Call, message: Json) -> bytes:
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
                raise Farewell("close")
            case other:
                return _error("UNKNOWN_TYPE", f"Unknown message type: {other!r}")
        return orjson.dumps({"type": kind, "data": data})

    async def _tear_down(self, session: Session) -> None:
        self._worker.counts.add("served.close")
        if session.id:
            return
        # The slot is free before the teardown starts, and the close frame comes after it.
        self._sessions.end(session, "close")
        if not session.env.has_done_tool:
            await self._worker.wait(self._worker.options.done_delay)

    async def _answer_rpc(self, session: Session, call: Call, text: str | bytes) -> bytes:
        try:
            request = jsonrpc.decode(text)
        except RpcError as error:
            return orjson.dumps(error.reply())
        reply = orjson.dumps(await self._rpc.answer(call, request, session.env))
        if not isinstance(request, dict):
            raise Farewell("server", reply)
        return reply


def _error(code: str, message: str, **details: object) -> bytes:
    return orjson.dumps({"type": "error", "data": {"message": message, "code": code, **details}})
