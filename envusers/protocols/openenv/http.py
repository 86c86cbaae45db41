"""OpenEnv's stateless routes: `/reset`, `/step` and `/state`."""

from typing import Any

from envusers.core.errors import EnvFailure
from envusers.protocols.descriptor import ENDINGS, Protocol, Traits
from envusers.protocols.detect import Detector
from envusers.protocols.http_client import HttpClient
from envusers.protocols.openenv.websocket import has_http_routes, may_lack_websocket
from envusers.protocols.openenv_replies import inspect_schema, read_listing, read_reset, read_step, validation_error
from envusers.protocols.replies import Reply, ReportedError
from envusers.transport.messages import decode, unexpected_status
from envusers.transport.target import Target
from envusers.workload.tools import Tool

_STATELESS = (
    "OpenEnv over HTTP is stateless: each request builds a new env and uses it once. Turns share no state, "
    "rewards do not add up to a real episode's, and the server's session limit does not apply."
)
_EXPLAINED = {
    400: EnvFailure("protocol", "HTTP 400: the server refuses stateless HTTP, as Agent World Model does; use /ws"),
    404: EnvFailure("protocol", "HTTP 404: the route is off, as with OPENENV_MODE=production, or the path is wrong"),
    422: EnvFailure("server_error", "HTTP 422: the server refused the request's fields"),
    500: EnvFailure(
        "server_error", "HTTP 500: the env raised an exception, as any env that needs a reset does over HTTP"
    ),
}


class OpenEnvHttpClient(HttpClient):
    @classmethod
    def inspect(cls, target: Target) -> dict[str, Any]:
        return {**inspect_schema(target), "notes": [_STATELESS]}

    def reset(self, data: dict[str, Any]) -> Reply:
        return read_reset(_explained(*self.exchange("POST", "/reset", data)))

    def list_tools(self) -> list[Tool] | None:
        if self.target.facts.get("has_tools") is False:
            return None
        status, body = self.exchange("POST", "/step", {"action": {"type": "list_tools"}})
        return [] if status == 422 else read_listing(_explained(status, body))

    def step(self, action: dict[str, Any]) -> Reply:
        status, body = self.exchange("POST", "/step", {"action": action})
        if 200 <= status < 300:
            return read_step(decode(body), of_tool="tool_name" in action)
        if status == 422:
            schema = self.target.facts.get("action_schema")
            raise validation_error(_explain(status, body), decode(body).get("detail"), action, schema)
        if status == 500:
            raise ReportedError(_explain(status, body))
        raise _explain(status, body)

    def call_tool(self, name: str, arguments: dict[str, Any]) -> Reply:
        return self.step({"type": "call_tool", "tool_name": name, "arguments": arguments})

    def state(self) -> Reply:
        return Reply(_explained(*self.exchange("GET", "/state")))


def _explain(status: int, body: bytes) -> EnvFailure:
    if status not in _EXPLAINED:
        return unexpected_status(status, body)
    return EnvFailure(_EXPLAINED[status].kind, _EXPLAINED[status].reason, body)


def _explained(status: int, body: bytes) -> dict[str, Any]:
    if not 200 <= status < 300:
        raise _explain(status, body)
    return decode(body)


def _detect(detector: Detector) -> bool:
    """Only an attempt at a session can show that a server has no WebSocket."""
    return (detector.opens_sessions or may_lack_websocket(detector)) and has_http_routes(detector)


OPENENV_HTTP = Protocol(
    "openenv_http",
    "OpenEnv over HTTP only",
    OpenEnvHttpClient,
    "envusers.locustfiles.openenv_http",
    _detect,
    lambda target: Traits(has_sessions=False, has_state=True, takes_seed=True, endings=ENDINGS),
    user="OpenEnvHttpUser",
    bundled_server=lambda episodes: ["--env", "tools"],
)
