"""OpenEnv's dialect of MCP: JSON-RPC with no handshake, by POST with a created session or on a WebSocket."""

from typing import Any

from envusers.core.errors import SetupError
from envusers.protocols import jsonrpc
from envusers.transport.channel import Channel
from envusers.transport.clock import CallClock
from envusers.transport.http import Connection
from envusers.transport.messages import json_of, malformed
from envusers.transport.target import Target


def refuse_unclean_aborts(target: Target) -> None:
    if (style := target.settings.abort_style) != "close":
        raise SetupError(
            f"--abort-style {style} would leave sessions on the server, since they outlive their connections here: "
            "use --abort-style close"
        )


class CreatedSession:
    """A session made by `POST /mcp`. It holds its slot until it is closed the same way."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.id: str | None = None

    def post(self, message: dict[str, Any]) -> dict[str, Any]:
        response = self.connection.request("POST", self.connection.target.address.route("/mcp"), message)
        return json_of(response.status, response.body())

    def create(self) -> str:
        result = jsonrpc.result_of(self.post(jsonrpc.request(0, "openenv/session/create", {})), 0)
        if not isinstance(created := result.get("session_id"), str):
            raise malformed("the server created no session", result)
        self.id = created
        return created

    def close(self) -> None:
        if self.id is not None:
            reply = self.post(jsonrpc.request(0, "openenv/session/close", {"session_id": self.id}))
            self.id = None
            jsonrpc.result_of(reply, 0)


class OpenEnvPostClient(jsonrpc.ToolClient):
    def __init__(self, target: Target, clock: CallClock) -> None:
        super().__init__(target, clock)
        self._session = CreatedSession(Connection(target, clock))

    def connect(self) -> None:
        self._session.create()

    def send_request(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        return self._session.post(self._next(method, {**params, "session_id": self._session.id}))

    def close(self) -> None:
        self._session.close()

    @property
    def outlives_connection(self) -> bool:
        return self._session.id is not None

    def drop(self, *, reset: bool = False) -> None:
        self._session.connection.drop(reset)


class OpenEnvSocketClient(jsonrpc.ToolClient):
    _channel: Channel | None = None

    def connect(self) -> None:
        self._channel = Channel(self.target, self.call_clock, self.target.address.route("/mcp"), jsonrpc.failure_of)

    def send_request(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        assert self._channel is not None
        return self._channel.request(self._next(method, params))

    def idle(self) -> None:
        assert self._channel is not None
        self._channel.idle()

    def close(self) -> None:
        if self._channel is not None:
            self._channel.close()

    def drop(self, *, reset: bool = False) -> None:
        if self._channel is not None:
            self._channel.drop(reset)
