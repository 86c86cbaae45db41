"""Standard MCP, in its versions that have a handshake and sessions, and in the later stateless one."""

import base64
import functools
import re
from dataclasses import replace
from typing import Any

import orjson

from envusers.core.errors import EnvFailure
from envusers.core.failures import known_failure
from envusers.core.official_client import OfficialClient
from envusers.protocols import jsonrpc
from envusers.protocols.client import Client
from envusers.protocols.descriptor import ENDINGS, Protocol, Traits, with_lasting_sessions
from envusers.protocols.detect import Detector, was_understood
from envusers.protocols.lone_session import lone_client
from envusers.protocols.mcp_http import CLIENT_INFO, INITIALIZE, INITIALIZED, StreamableClient, endpoint_path
from envusers.protocols.mcp_sse import SseClient
from envusers.protocols.openenv.rpc import OpenEnvPostClient, OpenEnvSocketClient, refuse_unclean_aborts
from envusers.transport.clock import CallClock
from envusers.transport.messages import malformed
from envusers.transport.target import Target
from envusers.workload.tools import Tool

_STATELESS_VERSION = "2026-07-28"
_MISSING_CAPABILITY = -32021
_FIRST_POLL_S = 0.02


def _meta(capabilities: dict[str, Any]) -> orjson.Fragment:
    """Every stateless request carries this, so it is encoded only once."""
    fields = {"protocolVersion": _STATELESS_VERSION, "clientCapabilities": capabilities, "clientInfo": CLIENT_INFO}
    return orjson.Fragment(orjson.dumps({f"io.modelcontextprotocol/{key}": value for key, value in fields.items()}))


_META = _meta({})
_META_WITH_TASKS = _meta({"extensions": {"io.modelcontextprotocol/tasks": {}}})
_PLAIN = re.compile(r"[\x21-\x7e]([\x20-\x7e]*[\x21-\x7e])?")
_TOKEN = re.compile(r"[\w.-]+", re.ASCII)


class HandshakeClient(StreamableClient):
    def connect(self) -> None:
        response = self._request("POST", self._next("initialize", INITIALIZE), self._headers)
        if response.status == 200 and _PLAIN.fullmatch(session := response.header("mcp-session-id")):
            self._headers["Mcp-Session-Id"] = session
        agreed = jsonrpc.result_of(self._read(response), self._number).get("protocolVersion")
        if not isinstance(agreed, str) or not _TOKEN.fullmatch(agreed):
            raise malformed("initialize named no protocol version", agreed)
        self._headers["MCP-Protocol-Version"] = agreed
        response = self._request("POST", INITIALIZED, self._headers)
        if response.status < 300:
            response.body()
        else:
            raise jsonrpc.failure_of(self._read(response)) or malformed("the server refused to finish the handshake")

    def send_request(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        return self._read(self._request("POST", self._next(method, params), self._headers))

    def close(self) -> None:
        if "Mcp-Session-Id" in self._headers:
            response = self._request("DELETE", None, self._headers)
            # 405 is how a server says that clients may not end its sessions.
            if response.status < 300 or response.status == 405:
                response.body()
                del self._headers["Mcp-Session-Id"]
            else:
                raise jsonrpc.failure_of(self._read(response)) or malformed("the server refused to end the session")

    @property
    def outlives_connection(self) -> bool:
        return "Mcp-Session-Id" in self._headers


class StatelessClient(StreamableClient):
    hides_crashes = True

    _mirrored: dict[str, dict[tuple[str, ...], str]] = {}
    """For each tool, the arguments that are also sent as headers."""

    def connect(self) -> None:
        self._connection.open()

    def discover(self) -> dict[str, Any]:
        return self.send_request("server/discover", {})

    def list_tools(self) -> list[Tool]:
        tools = super().list_tools()
        self._mirrored = {tool.name: mirrored for tool in tools if (mirrored := _mirrored_arguments(tool))}
        return tools

    def send_call(self, params: dict[str, Any]) -> dict[str, Any]:
        """No list says which tools run only as tasks. The server refuses the first plain call of such a tool."""
        if params["name"] not in self._task_tools:
            message = self.send_request("tools/call", params)
            if not (isinstance(error := message.get("error"), dict) and error.get("code") == _MISSING_CAPABILITY):
                return message
            self._task_tools |= {params["name"]}
        match message := self.send_request("tools/call", params, _META_WITH_TASKS):
            case {"result": {"resultType": "task", "taskId": str(task_id)}}:
                return self._wait_for_task(task_id)
        return message

    def _wait_for_task(self, task_id: str) -> dict[str, Any]:
        """Poll at growing intervals, up to the one that the server asks for, and return the call's response."""
        wait_s = _FIRST_POLL_S
        while True:
            self.call_clock.wait_for_server(wait_s)
            task = jsonrpc.result_of(
                self.send_request("tasks/get", {"taskId": task_id}, _META_WITH_TASKS), self._number
            )
            if (status := task.get("status")) in ("completed", "failed"):
                return {"id": self._number, "result": task.get("result"), "error": task.get("error")}
            if status == "input_required":
                raise known_failure("input_required", task.get("inputRequests"))
            if status != "working":
                raise EnvFailure("server_error", "the task ended with no result", task)
            asked_ms = task.get("pollIntervalMs")
            wait_s = max(_FIRST_POLL_S, min(wait_s * 1.5, asked_ms / 1000 if isinstance(asked_ms, int) else 1.0))

    def send_request(self, method: str, params: dict[str, Any], meta: object = _META) -> dict[str, Any]:
        headers = {**self._headers, "MCP-Protocol-Version": _STATELESS_VERSION, "Mcp-Method": method}
        if method == "tools/call":
            headers["Mcp-Name"] = _header_value(params["name"])
            for path, header in self._mirrored.get(params["name"], {}).items():
                value = params["arguments"]
                for name in path:
                    value = value.get(name) if isinstance(value, dict) else None
                if isinstance(value, str | int | float):
                    headers[f"Mcp-Param-{header}"] = _header_value(value)
        elif method == "tasks/get":
            headers["Mcp-Name"] = _header_value(params["taskId"])
        return self._read(self._request("POST", self._next(method, {**params, "_meta": meta}), headers))


_DIALECTS: dict[str, type[Client]] = {
    "handshake": HandshakeClient,
    "stateless": StatelessClient,
    "sse": SseClient,
    "openenv": OpenEnvPostClient,
    "openenv-ws": OpenEnvSocketClient,
}


class McpClient(Client):
    """Calling this class returns a client of the dialect that `inspect` has found."""

    request_type = "MCP"
    keeps_deadline = True

    def __new__(cls, target: Target, clock: CallClock) -> Any:
        return _DIALECTS[target.facts["dialect"]](target, clock)

    @classmethod
    def inspect(cls, target: Target) -> dict[str, Any]:
        settings = target.settings
        timeout_s = min(10.0, settings.connect_timeout, settings.client_timeout)
        target.facts.pop("mcp_path", None)
        _find_path(target, timeout_s)
        chosen = _find_dialect(target, timeout_s)
        if chosen in ("handshake", "openenv"):
            refuse_unclean_aborts(target)
        how = "detected" if settings.mcp_dialect == "auto" else "as asked"
        note = f"MCP dialect: {chosen} ({how}). MCP has no reset and no reward."
        facts: dict[str, Any] = {"dialect": chosen, "mcp_path": endpoint_path(target), "notes": [note]}
        if chosen == "sse":
            facts["hides_crashes"] = _knows_stateless_version(target, timeout_s)
        return facts


def _discover(target: Target, timeout_s: float) -> dict[str, Any]:
    """Return the JSON-RPC answer to `server/discover`, which may be an error, or {} if there is none."""
    try:
        with lone_client(StatelessClient, target, timeout_s) as session:
            return session.call(session.client.discover)
    except EnvFailure:
        return {}


def _find_path(target: Target, timeout_s: float) -> None:
    """Keep a slash at the end of the host if MCP is served there. Otherwise drop it, so that `host/` means `/mcp`."""
    if target.address.ends_with_slash:
        target.facts["mcp_path"] = target.address.typed_path
        if "jsonrpc" not in _discover(target, timeout_s):
            del target.facts["mcp_path"]


def _find_stream(target: Target, timeout_s: float) -> bool:
    """Whether the server has the older transport. This opens a session, so it is asked last."""
    target.facts["mcp_path"] = target.address.path or "/sse"
    try:
        with lone_client(SseClient, target, timeout_s) as session:
            session.call(session.client.open_stream)
    except EnvFailure:
        del target.facts["mcp_path"]
        return False
    return True


def _knows_stateless_version(target: Target, timeout_s: float) -> bool:
    """Ask `server/discover` on a stream of its own. Only that tells the MCP SDK 2 from SDK 1 on the older transport."""
    try:
        with lone_client(SseClient, target, timeout_s) as session:
            session.call(session.client.open_stream)
            reply = session.call(lambda: session.client.send_request("server/discover", {"_meta": _META}))
    except EnvFailure:
        return False
    match reply:
        case {"result": {"supportedVersions": [*versions]}}:
            return _STATELESS_VERSION in versions
    return False


def _find_dialect(target: Target, timeout_s: float) -> str:
    """Ask `server/discover`, unless a dialect was given. If that fails, the episodes will fail too and be counted."""
    if (asked := target.settings.mcp_dialect) == "sse":
        target.facts["mcp_path"] = target.address.path or "/sse"
    if asked != "auto":
        return asked
    if "jsonrpc" not in (reply := _discover(target, timeout_s)) and _find_stream(target, timeout_s):
        return "sse"
    result, error = reply.get("result"), reply.get("error")
    if isinstance(result, dict) and isinstance(versions := result.get("supportedVersions"), list):
        return "stateless" if _STATELESS_VERSION in versions else "handshake"
    if isinstance(error, dict) and error.get("code") == -32601:
        schemas = target.get_json("/schema", 5.0)
        if isinstance(schemas, dict) and "action" in schemas:
            return "openenv"
    return "handshake"


def _mirrored_arguments(tool: Tool) -> dict[tuple[str, ...], str]:
    """Return the header name of each argument that `x-mcp-header` marks, by the path of property names to it."""
    headers: dict[tuple[str, ...], str] = {}
    unvisited: list[tuple[tuple[str, ...], object]] = [((), tool.input_schema)]
    while unvisited:
        path, schema = unvisited.pop()
        if not isinstance(schema, dict):
            continue
        if path and isinstance(header := schema.get("x-mcp-header"), str) and _TOKEN.fullmatch(header):
            headers[path] = header
        if isinstance(properties := schema.get("properties"), dict):
            unvisited += [((*path, name), inner) for name, inner in properties.items()]
    return headers


@functools.lru_cache(maxsize=256, typed=True)
def _header_value(value: str | float) -> str:
    """Encode text that is not valid in a header as base64, as the protocol prescribes."""
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if _PLAIN.fullmatch(text) and not text.startswith("=?base64?"):
        return text
    return f"=?base64?{base64.b64encode(text.encode(errors='replace')).decode()}?="


def _detect(detector: Detector) -> bool:
    target = detector.target
    _find_path(target, detector.timeout_s)
    if not detector.opens_sessions:
        return "jsonrpc" in _discover(target, detector.timeout_s) or _find_stream(target, detector.timeout_s)
    dialect = target.facts["dialect"] = _find_dialect(target, detector.timeout_s)
    request, success = f"POST {endpoint_path(target)}", f"lists tools in MCP's {dialect} dialect"
    return was_understood(detector.try_session(request, McpClient, lambda client: client.list_tools(), success))


def _traits(target: Target) -> Traits:
    dialect = target.facts["dialect"]
    traits = Traits(dialect, dialect != "stateless", on_one_socket=dialect == "openenv-ws", endings=ENDINGS)
    if dialect == "sse":
        # Requests are posted on one connection, and the stream holds another.
        return replace(traits, extra_connections=1)
    return with_lasting_sessions(traits) if dialect in ("handshake", "openenv") else traits


MCP = Protocol(
    "mcp",
    "MCP",
    McpClient,
    "envusers.locustfiles.mcp_tools",
    _detect,
    _traits,
    user="McpUser",
    official_client=OfficialClient(
        "the MCP SDK's client",
        connect_s=30,
        connect_setting="the connect timeout of its httpx client",
        reply_s=300,
        reply_setting="the read timeout of its httpx client",
        idle_reuse_s=5,
    ),
    endpoint="/mcp",
    gives_rewards=False,
    bundled_server=lambda episodes: ["--env", "mcp"],
)
