"""Serves OpenEnv's JSON-RPC dialect, which has MCP's tool methods, session methods and no handshake."""

import contextlib
from typing import Any

import orjson
from aiohttp import web

from . import jsonrpc
from .env import SteppedEnv
from .http_server import json_response
from .jsonrpc import RpcError
from .sessions import AtCapacity, Session, Sessions
from .shop_tools import listing
from .tools_env import ToolsEnv
from .validation import Json
from .worker import Call

_TOOL_LIST = listing("inputSchema")


def capacity_error(at_capacity: AtCapacity) -> RpcError:
    return RpcError(jsonrpc.SERVER_ERROR, str(at_capacity), at_capacity.details)


class OpenEnvRpc:
    def __init__(self, sessions: Sessions[SteppedEnv]) -> None:
        self._sessions = sessions
        self._worker = sessions.worker

    async def post(self, request: web.BaseRequest, call: Call) -> web.Response:
        try:
            message = jsonrpc.decode(await request.read())
        except RpcError as error:
            return json_response(error.reply())
        return json_response(await self.answer(call, message, None))

    async def answer(self, call: Call, request: Any, env: SteppedEnv | None) -> Json:
        """Return the reply to one request. ``env`` belongs to the WebSocket's session, and is None over HTTP."""
        try:
            method, params = jsonrpc.method_and_params(request)
            match method:
                case "openenv/session/create":
                    result = await self._create()
                case "openenv/session/close":
                    result = await self._close(params)
                case "tools/list" | "tools/call":
                    with self._env_for(params, env) as chosen:
                        result = await self._use_tools(call, chosen, method, params)
                case _:
                    raise RpcError(jsonrpc.METHOD_NOT_FOUND, f"Method not found: {method}")
        except RpcError as error:
            return error.reply(request)
        return jsonrpc.success(request, result)

    async def _create(self) -> Json:
        await self._worker.wait_for_connect()
        try:
            return {"session_id": self._sessions.open_named().id}
        except AtCapacity as at_capacity:
            raise capacity_error(at_capacity) from None

    async def _close(self, params: Json) -> Json:
        self._worker.counts.add("served.close")
        session = self._find(params)
        if session.holders:
            session.closing = True
            return {"session_id": session.id, "closed": False, "closing": True}
        self._sessions.end(session, "close")
        await self._worker.wait(self._worker.options.done_delay)
        return {"session_id": session.id, "closed": True}

    def _find(self, params: Json) -> Session[SteppedEnv]:
        session_id = params.get("session_id")
        if session := self._sessions.find(session_id):
            return session
        raise RpcError(jsonrpc.INVALID_PARAMS, f"Unknown session_id: {session_id}")

    def _env_for(self, params: Json, own: SteppedEnv | None) -> contextlib.AbstractContextManager[SteppedEnv]:
        if own:
            return contextlib.nullcontext(own)
        if params.get("session_id") is not None:
            return self._sessions.using(self._find(params))
        return contextlib.closing(self._sessions.make_env(False))

    async def _use_tools(self, call: Call, env: SteppedEnv, method: str, params: Json) -> Json:
        if method == "tools/list":
            self._worker.counts.add("served.list_tools")
        if not isinstance(env, ToolsEnv):
            raise RpcError(jsonrpc.INTERNAL_ERROR, "Environment does not support MCP")
        if method == "tools/list":
            return {"tools": _TOOL_LIST}
        outcome = await env.call_tool(call, *jsonrpc.tool_and_arguments(params), start=True)
        if not outcome.ok:
            raise RpcError(jsonrpc.INTERNAL_ERROR, outcome.text)
        data = orjson.Fragment(outcome.text)
        content = jsonrpc.text_content(outcome.text, self._worker.padding)
        return {"content": content, "structured_content": {"result": data}, "data": data, "is_error": False}
