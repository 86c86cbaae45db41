"""Finds out which protocol a server speaks, with a few requests that change nothing on it."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from envusers.analysis.check import PROTOCOLS, Protocol, describe
from envusers.core.errors import EnvFailure
from envusers.core.text import one_line
from envusers.protocols.client import Client
from envusers.protocols.http import Connection
from envusers.protocols.link import Expired, Link
from envusers.protocols.mcp import McpClient
from envusers.protocols.openenv_http import OpenEnvHttpClient
from envusers.protocols.openenv_ws import OpenEnvClient
from envusers.protocols.replies import decode
from envusers.protocols.target import Target

T = TypeVar("T")

DETECT_S = 3.0
REPLY_S = 20.0

_CLIENTS: dict[str, type[Client]] = {"openenv": OpenEnvClient, "openenv_http": OpenEnvHttpClient, "mcp": McpClient}
_SPOKEN_FAILURES = ("capacity", "reset_failed", "server_error", "session_lost")
"""A server that fails in one of these ways has understood the request, unless the failure is a bare HTTP status."""
_NO_SUCH_ROUTE = ("HTTP 2", "HTTP 3", "HTTP 400", "HTTP 403", "HTTP 404", "HTTP 405", "HTTP 426")


@dataclass
class Detection:
    protocol: Protocol | None = None
    seen: list[dict[str, str]] = field(default_factory=list)
    """Each `request` with its `answer`."""
    envs: int | None = None
    """The size of a vector server's pool."""


class Visit:
    """One session outside any run. Each call has a deadline, and raises EnvFailure."""

    def __init__(self, client: Client, timeout_s: float) -> None:
        self.client = client
        self._timeout_s = timeout_s

    def call(self, method: Callable[..., T], *arguments: object) -> T:
        self.client.link.begin(self._timeout_s)
        try:
            return method(*arguments)
        except Expired:
            raise EnvFailure("timeout", f"no answer within {self._timeout_s:g} s") from None


@contextlib.contextmanager
def visit(protocol: Protocol, target: Target, timeout_s: float) -> Iterator[Visit]:
    """A connected session, which is closed properly so that its slot is free for the next."""
    session = Visit(_CLIENTS[protocol.key](target, Link()), timeout_s)
    try:
        session.call(session.client.connect)
        try:
            yield session
        finally:
            with contextlib.suppress(EnvFailure):
                session.call(session.client.close)
    finally:
        session.client.drop()


def detect(target: Target, timeout_s: float) -> Detection:
    """`timeout_s` is for each request. A host that ends in `/mcp` is asked for MCP first."""
    detector = _Detector(target, timeout_s)
    tests = [detector.vector, detector.openenv, detector.mcp]
    for test in reversed(tests) if target.address.path.endswith("/mcp") else tests:
        if key := test():
            detector.found.protocol = PROTOCOLS[key]
            break
    return detector.found


def suggest_reset_data(protocol: Protocol, target: Target, timeout_s: float) -> dict[str, Any] | None:
    """Reset data for the first scenario of an Agent World Model server. None for any other."""
    if protocol.key != "openenv":
        return None
    with contextlib.suppress(EnvFailure), visit(protocol, target, timeout_s) as session:
        match session.call(session.client.call_tool, "__list_scenarios__", {}).observation:
            case {"scenarios": [{"name": str(name)}, *_]} if name == one_line(name, 200):
                return {"scenario": name, "task_idx": 0}
    return None


def describe_failure(failure: EnvFailure) -> str:
    return describe({"reason": failure.reason, "detail": one_line(failure.detail, 120)})


class _Detector:
    """Each test gives a protocol's key, or None."""

    def __init__(self, target: Target, timeout_s: float) -> None:
        self._target = target
        self._timeout_s = timeout_s
        self.found = Detection()

    def vector(self) -> str | None:
        # Its /reset is never tried: an empty one resets every env, those in use included.
        if not isinstance(envs := self._get("/healthz").get("env_instances"), int):
            return None
        self.found.envs = envs
        return "vector"

    def openenv(self) -> str | None:
        has_schema = "action" in self._get("/schema")
        failure = self._try("WebSocket /ws", "openenv", lambda client: client.state, "answers OpenEnv's state message")
        if _understood(failure):
            return "openenv"
        assert failure is not None
        if not failure.reason.startswith(_NO_SUCH_ROUTE):
            # A socket that is there but broken must not pass as a server that has only HTTP.
            return "openenv" if has_schema else None
        return "openenv_http" if has_schema or "step_count" in self._get("/state") else None

    def mcp(self) -> str | None:
        settings = self._target.settings
        self._target.settings = settings.model_copy(update={"connect_timeout": self._timeout_s})
        self._target.facts = McpClient.inspect(self._target)
        self._target.settings = settings
        dialect = self._target.facts["dialect"]
        request = f"POST {self._target.address.path or '/mcp'}"
        failure = self._try(request, "mcp", lambda client: client.list_tools, f"lists tools in MCP's {dialect} dialect")
        return "mcp" if _understood(failure) else None

    def _try(self, request: str, key: str, call: Callable[[Client], Any], success: str) -> EnvFailure | None:
        try:
            with visit(PROTOCOLS[key], self._target, self._timeout_s) as session:
                session.call(call(session.client))
        except EnvFailure as failure:
            self._saw(request, describe_failure(failure))
            return failure
        self._saw(request, success)
        return None

    def _get(self, route: str) -> dict[str, Any]:
        """The JSON object at a route, or an empty one."""
        session = Visit(Client(self._target, Link()), self._timeout_s)
        connection = Connection(self._target, session.client.link)

        def get() -> tuple[int, bytes]:
            response = connection.request("GET", self._target.address.route(route))
            return response.status, response.body()

        try:
            status, body = session.call(get)
            data = decode(body) if status == 200 else {}
        except EnvFailure as failure:
            self._saw(f"GET {route}", describe_failure(failure))
            return {}
        finally:
            connection.drop()
        self._saw(f"GET {route}", f"HTTP {status}" + (f", JSON with {', '.join(list(data)[:6])}" if data else ""))
        return data

    def _saw(self, request: str, answer: str) -> None:
        self.found.seen.append({"request": request, "answer": one_line(answer, 200)})


def _understood(failure: EnvFailure | None) -> bool:
    return failure is None or (failure.kind in _SPOKEN_FAILURES and not failure.reason.startswith("HTTP"))
