"""OpenEnv's `/ws`: one connection is one session."""

from typing import Any
from urllib.parse import quote

from envusers.core.errors import EnvFailure
from envusers.core.failures import status_in
from envusers.core.official_client import OfficialClient
from envusers.core.text import as_label, one_line
from envusers.protocols import jsonrpc
from envusers.protocols.client import Client
from envusers.protocols.descriptor import ENDINGS, Protocol, Traits, with_lasting_sessions
from envusers.protocols.detect import Detector, was_understood
from envusers.protocols.openenv.rpc import CreatedSession, refuse_unclean_aborts
from envusers.protocols.openenv_replies import (
    inspect_schema,
    read_listing,
    read_reset,
    read_step,
    refusal,
    step_error,
)
from envusers.protocols.replies import Reply, ReportedError, read_tools
from envusers.transport.channel import Channel
from envusers.transport.http import Connection
from envusers.transport.messages import malformed
from envusers.transport.target import Target
from envusers.workload.tools import Tool

_CLOSE = {"type": "close"}


class OpenEnvClient(Client):
    request_type = "WS"
    keeps_deadline = True

    _channel: Channel | None = None
    _created: CreatedSession | None = None

    @classmethod
    def inspect(cls, target: Target) -> dict[str, Any]:
        if target.settings.attach_session:
            refuse_unclean_aborts(target)
        return inspect_schema(target)

    def connect(self) -> None:
        query, cookies = "", None
        if self.target.settings.attach_session:
            self._created = CreatedSession(Connection(self.target, self.call_clock))
            query = "session_id=" + quote(self._created.create(), safe="", errors="replace")
            # The official client does not carry cookies over, so a load balancer may send it to another replica.
            cookies = None if self.target.imitated else self._created.connection.cookies
        self._channel = Channel(
            self.target, self.call_clock, self.target.address.route("/ws", query), _unasked, cookies
        )

    def example_reset_data(self) -> dict[str, Any] | None:
        """Agent World Model resets only with a scenario, so this returns the first one that it lists."""
        try:
            observation = self.call_tool("__list_scenarios__", {}).observation
        except ReportedError:
            return None
        match observation:
            case {"scenarios": [{"name": str(name)}, *_]} if name == one_line(name, 200):
                return {"scenario": name, "task_idx": 0}
        return None

    def _request(self, message: dict[str, Any], expected: str = "observation") -> tuple[Any, bool]:
        """Return the reply's data, and whether the reply is an error."""
        assert self._channel is not None
        reply = self._channel.request(message)
        kind, data = reply.get("type"), reply.get("data")
        if (kind != expected and kind != "error") or not isinstance(data, dict):
            raise malformed("the reply is not of the expected type", reply)
        return data, kind == "error"

    def reset(self, data: dict[str, Any]) -> Reply:
        answer, refused = self._request({"type": "reset", "data": data})
        if refused:
            raise refusal(answer)
        reply = read_reset(answer)
        self.has_done_tool = reply.observation.get("reward_type") == "reset_ok"
        # OpenEnv's benchmark env says which process it runs in.
        if (host := reply.observation.get("host_url")) and "pid" in reply.observation and not self.call_clock.replicas:
            self.call_clock.replicas = (as_label(f"{host} pid {reply.observation['pid']}"),)
        return reply

    def list_tools(self) -> list[Tool] | None:
        has_tools = self.target.facts.get("has_tools")
        if has_tools is False:
            return None
        answer, refused = self._request({"type": "step", "data": {"type": "list_tools"}})
        if not refused:
            return read_listing(answer)
        if answer.get("code") != "VALIDATION_ERROR":
            raise refusal(answer)
        if not has_tools:
            return []
        # OpenEnv 0.2 lists tools only through JSON-RPC.
        answer, refused = self._request({"type": "mcp", "data": jsonrpc.request(1, "tools/list", {})}, "mcp")
        return [] if refused or "error" in answer else read_tools(jsonrpc.result_of(answer, 1).get("tools"))

    def step(self, action: dict[str, Any]) -> Reply:
        answer, refused = self._request({"type": "step", "data": action})
        if not refused:
            return read_step(answer, of_tool="tool_name" in action)
        raise step_error(answer, action, self.target.facts.get("action_schema"))

    def call_tool(self, name: str, arguments: dict[str, Any]) -> Reply:
        reply = self.step({"type": "call_tool", "tool_name": name, "arguments": arguments})
        if reply.observation.get("tool_name") not in (name, None, ""):
            raise malformed("the reply answers another tool's call", reply.observation)
        return reply

    def state(self) -> Reply:
        answer, refused = self._request({"type": "state"}, "state")
        if refused:
            raise refusal(answer)
        return Reply(answer)

    def idle(self) -> None:
        assert self._channel is not None
        self._channel.idle()

    def close(self) -> None:
        if self._channel is not None:
            self._channel.close(_CLOSE)
        if self._created is not None:
            self._created.close()

    def drop(self, *, reset: bool = False) -> None:
        if self._channel is not None:
            self._channel.drop(reset)
            self._channel = None
        if self._created is not None:
            self._created.connection.drop()

    @property
    def outlives_connection(self) -> bool:
        return self._created is not None and self._created.id is not None


def _unasked(message: dict[str, Any]) -> EnvFailure | None:
    return refusal(message.get("data")) if message.get("type") == "error" else None


def has_http_routes(detector: Detector) -> bool:
    return "action" in detector.get_json("/schema") or "step_count" in detector.get_json("/state")


def may_lack_websocket(detector: Detector) -> bool:
    """No document lists a WebSocket. But OpenEnv got it before `/mcp`, so only a server without that is in doubt."""
    if not has_http_routes(detector):
        return False
    paths = detector.get_json("/openapi.json").get("paths")
    return isinstance(paths, dict) and "/step" in paths and "/mcp" not in paths


def _detect(detector: Detector) -> bool:
    has_schema = "action" in detector.get_json("/schema")
    if not (detector.opens_sessions or may_lack_websocket(detector)):
        return has_schema
    failure = detector.try_session(
        "WebSocket /ws", OpenEnvClient, lambda client: client.state(), "answers OpenEnv's state message"
    )
    if failure is None or was_understood(failure):
        return True
    status = status_in(failure.code)
    no_such_route = status is not None and (200 <= status <= 400 or status in (403, 404, 405, 426))
    # A server whose WebSocket exists but is broken must not be detected as one that has only HTTP.
    return has_schema and not no_such_route


def _traits(target: Target) -> Traits:
    traits = Traits(has_state=True, takes_seed=True, on_one_socket=True, endings=ENDINGS)
    return with_lasting_sessions(traits) if target.settings.attach_session else traits


OPENENV = Protocol(
    "openenv",
    "OpenEnv over WebSocket",
    OpenEnvClient,
    "envusers.locustfiles.episodes",
    _detect,
    _traits,
    user="OpenEnvUser",
    official_client=OfficialClient(
        "OpenEnv's EnvClient",
        connect_s=10,
        connect_setting="connect_timeout_s",
        reply_s=60,
        reply_setting="message_timeout_s",
        ping_s=20,
        pong_s=20,
        ping_setting="websocket_ping_timeout_s",
        options={"ws_engine": "websockets", "ws_compression": True},
    ),
    bundled_server=lambda episodes: ["--env", "tools"],
)
