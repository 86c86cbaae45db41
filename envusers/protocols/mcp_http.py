"""MCP's streamable HTTP transport. A request is a POST, and its response comes as JSON or in a stream of events."""

from typing import Any
from urllib.parse import quote, urljoin

from envusers.core.errors import EnvFailure, SetupError
from envusers.core.failures import known_failure
from envusers.core.versions import version
from envusers.protocols import jsonrpc
from envusers.protocols.replies import Reply
from envusers.transport.address import URL_SAFE, parse_address
from envusers.transport.clock import LARGE_REPLY, CallClock
from envusers.transport.http import Connection, Response
from envusers.transport.messages import decode, json_of, malformed
from envusers.transport.target import Target
from envusers.workload.tools import Tool
from envusers.workload.validity import output_validator

_MOST_REDIRECTS = 5
_MOST_EMPTY_RESUMES = 2
_DEFAULT_RETRY_MS = 1000
_METHOD_NOT_FOUND = -32601
CLIENT_INFO = {"name": "envusers", "version": version("envusers")}
INITIALIZE = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": CLIENT_INFO}
INITIALIZED = {"jsonrpc": "2.0", "method": "notifications/initialized"}


def answer_to(request: dict[str, Any]) -> dict[str, Any]:
    """Answer the server's ping, and refuse any other request of the server."""
    refusal = {"code": _METHOD_NOT_FOUND, "message": "This client answers only pings."}
    outcome: dict[str, Any] = {"result": {}} if request["method"] == "ping" else {"error": refusal}
    return {"jsonrpc": "2.0", "id": request["id"], **outcome}


def endpoint_path(target: Target) -> str:
    path: str = target.facts.get("mcp_path") or target.address.path or "/mcp"
    return path


class StreamableClient(jsonrpc.ToolClient):
    """This behaves as the client of the MCP Python SDK does, but never sends a request again after a failure."""

    has_episodes = False
    _validators: dict[str, Any] = {}
    """For each tool that declares an `outputSchema`, the validator of its results."""
    _task_tools: frozenset[str] = frozenset()

    def __init__(self, target: Target, clock: CallClock) -> None:
        super().__init__(target, clock)
        self._connection = Connection(target, clock)
        self._resource = target.address.with_query(endpoint_path(target))
        self._headers = {"Accept": "application/json, text/event-stream"}

    def list_tools(self) -> list[Tool]:
        tools = super().list_tools()
        self._validators = {tool.name: check for tool in tools if (check := output_validator(tool.output_schema))}
        self._task_tools = frozenset(tool.name for tool in tools if tool.needs_task)
        return tools

    def send_call(self, params: dict[str, Any]) -> dict[str, Any]:
        """For a tool that runs only as a task, `tasks/result` waits until the task has ended."""
        if params["name"] not in self._task_tools:
            return self.send_request("tools/call", params)
        match message := self.send_request("tools/call", {**params, "task": {}}):
            case {"result": {"task": {"taskId": str(task_id)}}}:
                return self.send_request("tasks/result", {"taskId": task_id})
        return message

    def call_tool(self, name: str, arguments: dict[str, Any]) -> Reply:
        reply = super().call_tool(name, arguments)
        if (validator := self._validators.get(name)) is not None:
            if (content := reply.observation.get("structuredContent")) is None:
                raise known_failure("breaks_output_schema", f"{name} gave no structuredContent")
            if not validator.is_valid(content):
                raise known_failure("breaks_output_schema", f"{name}: {next(validator.iter_errors(content)).message}")
        return reply

    def _request(
        self, method: str, message: object, headers: dict[str, str], connection: Connection | None = None
    ) -> Response:
        """Send a request to the endpoint, and follow redirects that keep the method and stay on this server."""
        connection, resource = connection or self._connection, self._resource
        response = connection.request(method, resource, message, headers)
        for _ in range(_MOST_REDIRECTS):
            if response.status not in (307, 308):
                break
            if not (resource := self._on_this_server(response.header("location"), resource)):
                break
            response.body()
            response = connection.request(method, resource, message, headers)
        return response

    def _on_this_server(self, location: str, resource: str) -> str:
        """Resolve a location that the server gave. Returns "" for another origin, which must get no credentials."""
        here = self.target.address
        # A server builds the location from the Host header, which the user may have set.
        origins = (here.origin, f"http{'s' * here.tls}://{self._connection.host}")
        try:
            there = parse_address(urljoin(here.origin + resource, quote(location, URL_SAFE + "[]#")))
            is_here = location and there.origin in [parse_address(origin).origin for origin in origins]
        except (SetupError, ValueError):
            return ""
        return there.with_query(there.typed_path or "/") if is_here else ""

    def _read(self, response: Response) -> dict[str, Any]:
        """Return the response to our request, from a JSON body or from among the messages of an event stream."""
        if response.is_stream:
            return self._read_stream(response)
        body = response.body()
        if response.status == 404 and "Mcp-Session-Id" in self._headers:
            del self._headers["Mcp-Session-Id"]
            raise known_failure("unknown_session", body)
        if response.status == 400 and b'"jsonrpc"' in body and "error" in (message := decode(body)):
            return message
        return json_of(response.status, body)

    def _read_stream(self, response: Response) -> dict[str, Any]:
        """A server that numbers its events may end the stream early. The client then asks for the rest with a GET."""
        last_id, retry_ms, empty_resumes, resumed = "", _DEFAULT_RETRY_MS, 0, False
        while True:
            empty_resumes += 1
            for event in response.events():
                empty_resumes, last_id = 0, event.id or last_id
                if event.retry_ms is not None:
                    retry_ms = event.retry_ms
                if event.name != "message" or not event.data or event.data.isspace():
                    continue
                if len(event.data) >= LARGE_REPLY:
                    self.call_clock.wait_to_parse()
                # Notifications and the server's own requests have a method. A response has none.
                if "method" not in (message := decode(event.data)):
                    # A server may keep a resumed stream open, so its end is not awaited.
                    self._connection.drop() if resumed else response.finish()
                    return message
                if "id" in message:
                    self._answer(message)
            if not last_id or empty_resumes >= _MOST_EMPTY_RESUMES:
                raise EnvFailure("disconnected", "the event stream ended before the result")
            self.call_clock.wait_for_server(retry_ms / 1000)
            response, resumed = self._request("GET", None, {**self._headers, "Last-Event-ID": last_id}), True
            if not response.is_stream:
                return self._read(response)

    def _answer(self, request: dict[str, Any]) -> None:
        """This needs a second connection, since the first is in use."""
        connection = Connection(self.target, self.call_clock)
        connection.cookies = self._connection.cookies
        try:
            response = self._request("POST", answer_to(request), self._headers, connection)
            if response.status >= 300:
                raise jsonrpc.failure_of(self._read(response)) or malformed("the server refused our answer")
            response.body()
        finally:
            connection.drop()

    def drop(self, *, reset: bool = False) -> None:
        self._connection.drop(reset)
