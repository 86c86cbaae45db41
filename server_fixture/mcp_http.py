"""Serves standard MCP over streamable HTTP.

It speaks both the older versions, which start a session with a handshake, and the stateless version.
"""

import asyncio
import contextlib

import orjson
from aiohttp import web

from . import jsonrpc
from .faults import EnvError
from .http_server import json_response
from .jsonrpc import RpcError
from .sessions import AtCapacity, Session, Sessions
from .shop_tools import listing
from .tools_env import ToolsEnv
from .validation import Json
from .worker import Call

_HANDSHAKE_VERSIONS = ("2025-03-26", "2025-06-18", "2025-11-25")
_STATELESS_VERSION = "2026-07-28"
_VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
_CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"
_HEADER_MISMATCH = -32020
_UNSUPPORTED_VERSION = -32022
_SERVER_INFO = {"name": "envusers", "version": "1.0.0"}
_CAPABILITIES: Json = {"tools": {}, "logging": {}}
_UNCACHED = {"cacheScope": "private", "ttlMs": 0}
_TOOL_LIST = [{**tool, "annotations": {"destructiveHint": False}} for tool in listing("inputSchema")]
_NOTIFICATION = {"jsonrpc": "2.0", "method": "notifications/message", "params": {"level": "info", "data": "working"}}


class McpEndpoint:
    """This serves ``/mcp``. Only the worker that created a session knows it, so other workers answer 404 for it."""

    def __init__(self, sessions: Sessions[ToolsEnv]) -> None:
        self._sessions = sessions
        self._worker = sessions.worker
        self._options = sessions.worker.options

    async def post(self, request: web.BaseRequest, call: Call) -> web.Response:
        message = None
        try:
            self._check_media_types(request)
            message = jsonrpc.decode(await request.read())
            method, params = jsonrpc.method_and_params(message)
            if self._is_stateless(request):
                if "id" not in message:
                    return web.Response(status=202)
                return self._respond(message, await self._answer_stateless(request, call, method, params))
            if method == "initialize":
                return await self._initialize(message, params)
            with self._sessions.using(self._session(request)) as env:
                if "id" not in message:
                    return web.Response(status=202)
                return self._respond(message, await self._answer(call, env, method, params))
        except RpcError as error:
            return json_response(error.reply(message), error.status)

    async def delete(self, request: web.BaseRequest, _: Call) -> web.Response:
        if self._options.mcp_era == "stateless":
            return web.Response(status=405)
        self._worker.counts.add("served.close")
        try:
            self._sessions.end(self._session(request), "close")
        except RpcError as error:
            return json_response(error.reply(), error.status)
        await self._worker.wait(self._options.done_delay)
        return web.Response()

    def _check_media_types(self, request: web.BaseRequest) -> None:
        needed = "text/event-stream" if self._options.mcp_reply == "sse" else "application/json"
        accepted = request.headers.get("Accept", "*/*")
        if needed not in accepted and "*/*" not in accepted:
            raise RpcError(jsonrpc.INVALID_REQUEST, f"Not Acceptable: the client must accept {needed}", status=406)
        if request.content_type != "application/json":
            raise RpcError(jsonrpc.INVALID_REQUEST, "Content-Type must be application/json", status=415)

    def _is_stateless(self, request: web.BaseRequest) -> bool:
        if self._options.mcp_era == "both":
            return request.headers.get("MCP-Protocol-Version", _HANDSHAKE_VERSIONS[0]) not in _HANDSHAKE_VERSIONS
        return self._options.mcp_era == "stateless"

    def _session(self, request: web.BaseRequest) -> Session[ToolsEnv]:
        if "Mcp-Session-Id" not in request.headers:
            raise RpcError(jsonrpc.INVALID_REQUEST, "Bad Request: Missing session ID", status=400)
        if session := self._sessions.find(request.headers["Mcp-Session-Id"]):
            return session
        raise RpcError(jsonrpc.INVALID_REQUEST, "Session not found", status=404)

    async def _initialize(self, message: Json, params: Json) -> web.Response:
        """Open a session. MCP has no reset, so the options for connecting and for resetting both apply here."""
        await asyncio.sleep(self._options.connect_delay)
        try:
            await self._worker.begin_reset()
            session = self._sessions.open_named()
        except EnvError as error:
            raise RpcError(jsonrpc.INTERNAL_ERROR, f"Session start failed: {error}", status=500) from None
        except AtCapacity as at_capacity:
            raise RpcError(jsonrpc.INTERNAL_ERROR, str(at_capacity), at_capacity.details, status=503) from None
        wanted = params.get("protocolVersion")
        version = wanted if wanted in _HANDSHAKE_VERSIONS else _HANDSHAKE_VERSIONS[-1]
        result = {"protocolVersion": version, "capabilities": _CAPABILITIES, "serverInfo": _SERVER_INFO}
        response = self._respond(message, result)
        response.headers["Mcp-Session-Id"] = str(session.id)
        return response

    async def _answer_stateless(self, request: web.BaseRequest, call: Call, method: str, params: Json) -> Json:
        _check_stateless_request(request, method, params)
        if method == "server/discover":
            result = {"supportedVersions": [_STATELESS_VERSION], "capabilities": _CAPABILITIES}
        else:
            with contextlib.closing(self._sessions.make_env(False)) as env:
                result = await self._answer(call, env, method, params)
        return {**result, "resultType": "complete", **({} if method == "tools/call" else _UNCACHED)}

    async def _answer(self, call: Call, env: ToolsEnv, method: str, params: Json) -> Json:
        match method:
            case "ping" | "logging/setLevel":
                return {}
            case "tools/list":
                return self._page(params.get("cursor") or "0")
            case "tools/call":
                outcome = await env.call_tool(call, *jsonrpc.tool_and_arguments(params), start=True)
                return {"content": jsonrpc.text_content(outcome.text, self._worker.padding), "isError": not outcome.ok}
        raise RpcError(jsonrpc.METHOD_NOT_FOUND, f"Method not found: {method}")

    def _page(self, cursor: object) -> Json:
        self._worker.counts.add("served.list_tools")
        if cursor not in [str(index) for index in range(len(_TOOL_LIST))]:
            raise RpcError(jsonrpc.INVALID_PARAMS, f"Invalid cursor: {cursor!r}")
        start = int(str(cursor))
        end = start + (self._options.page_size or len(_TOOL_LIST))
        page: Json = {"tools": _TOOL_LIST[start:end]}
        if end < len(_TOOL_LIST):
            page["nextCursor"] = str(end)
        return page

    def _respond(self, request: Json, result: Json) -> web.Response:
        reply = jsonrpc.success(request, result)
        if self._options.mcp_reply == "json":
            return json_response(reply)
        events = (b"event: message\r\ndata: %b\r\n\r\n" % orjson.dumps(event) for event in (_NOTIFICATION, reply))
        response = web.Response(body=b"".join(events), content_type="text/event-stream")
        response.enable_chunked_encoding()
        return response


def _check_stateless_request(request: web.BaseRequest, method: str, params: Json) -> None:
    if method == "initialize":
        raise _unsupported(params.get("protocolVersion"))
    meta = params.get("_meta")
    if not (isinstance(meta, dict) and _VERSION_KEY in meta and _CAPABILITIES_KEY in meta):
        problem = f"params._meta must hold {_VERSION_KEY} and {_CAPABILITIES_KEY}"
        raise RpcError(jsonrpc.INVALID_PARAMS, problem, status=400)
    mirrored = {"MCP-Protocol-Version": meta[_VERSION_KEY], "Mcp-Method": method}
    if method == "tools/call":
        mirrored["Mcp-Name"] = params.get("name")
    for header, value in mirrored.items():
        if request.headers.get(header) != value:
            raise RpcError(_HEADER_MISMATCH, f"The {header} header does not match the request", status=400)
    if meta[_VERSION_KEY] != _STATELESS_VERSION:
        raise _unsupported(meta[_VERSION_KEY])


def _unsupported(version: object) -> RpcError:
    versions = {"supported": [_STATELESS_VERSION], "requested": version}
    return RpcError(_UNSUPPORTED_VERSION, "Unsupported protocol version", versions, status=400)
