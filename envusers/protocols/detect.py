"""Finds out which protocol a server speaks, with a few requests that change nothing on it."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypedDict, TypeVar

from envusers.core.errors import EnvFailure
from envusers.core.failures import remedy_for, status_code, status_in
from envusers.core.text import one_line
from envusers.inputs.openapi import EnvRoutes, find_env_routes
from envusers.inputs.values import as_object
from envusers.protocols.client import Client
from envusers.protocols.http_client import HttpClient
from envusers.protocols.lone_session import lone_client, lone_session
from envusers.transport.messages import parse_json
from envusers.transport.target import Target

DETECT_TIMEOUT_S = 3.0
REPLY_TIMEOUT_S = 20.0
_WRITE_A_CLIENT = (
    "The server has a REST API of its own. Run `envusers init --host URL`, which writes a locustfile for it from its "
    "/openapi.json, and then give that file to this command."
)
_OPENAPI = "/openapi.json"


class Seen(TypedDict):
    request: str
    answer: str
    code: str | None
    """The code of the failure or of the HTTP status."""


class Detectable(Protocol):
    """What detection needs of an entry of the registry."""

    @property
    def endpoint(self) -> str | None: ...

    @property
    def detect(self) -> Callable[["Detector"], bool]: ...


D = TypeVar("D", bound=Detectable)


class Detector:
    """Makes the requests with which protocols recognise their servers, and keeps a list of the answers."""

    def __init__(self, target: Target, timeout_s: float, *, opens_sessions: bool = True) -> None:
        self.target = target
        self.timeout_s = timeout_s
        """The deadline for each request."""
        self.opens_sessions = opens_sessions
        """Whether a protocol may open and close a session to be sure. Before a load, the server must count none."""
        self.seen: list[Seen] = []
        self._replies: dict[str, tuple[int | None, bytes]] = {}

    def detect(self, protocols: Iterable[D]) -> D | None:
        """Return the first of the protocols that recognises the server."""
        path = self.target.address.path
        ordered = sorted(protocols, key=lambda each: not (each.endpoint and path.endswith(each.endpoint)))
        for protocol in ordered:
            if protocol.detect(self):
                return protocol
            if not self.opens_sessions and any(row["code"] == "timeout" for row in self.seen):
                # A slow OpenEnv server must not be taken for a later protocol, and a hung one must not delay the run.
                return None
        if routes := self.own_routes():
            self._note(f"The routes in {_OPENAPI}", f"{routes.step} looks like a step", "own_api")
        return None

    def own_routes(self) -> EnvRoutes | None:
        """Return the env's routes, if the server describes a REST API with a step. A known protocol may do so too."""
        document = self.get_json(_OPENAPI)
        return None if "/schema" in as_object(document.get("paths")) else find_env_routes(document)

    def get(self, route: str, client_class: type[HttpClient] = HttpClient) -> tuple[int | None, bytes]:
        """Return the status and the body at a route. The status is None if there was no answer.

        A route is asked only once. The client's class decides which header carries the token.
        """
        if route not in self._replies:
            try:
                with lone_client(client_class, self.target, self.timeout_s) as session:
                    status, _ = self._replies[route] = session.call(session.client.exchange, "GET", route)
            except EnvFailure as failure:
                self._replies[route] = None, b""
                self._note(f"GET {route}", in_words(failure), failure.code)
            else:
                keys = ", ".join(list(self.get_json(route))[:6])
                self._note(f"GET {route}", f"HTTP {status}" + (keys and f", JSON with {keys}"), status_code(status))
        return self._replies[route]

    def get_value(self, route: str, client_class: type[HttpClient] = HttpClient) -> Any:
        """Return the JSON value at a route, or None if there is none."""
        status, body = self.get(route, client_class)
        try:
            return parse_json(body) if status == 200 else None
        except EnvFailure:
            return None

    def get_json(self, route: str, client_class: type[HttpClient] = HttpClient) -> dict[str, Any]:
        """Return the JSON object at a route, or an empty one if there is none."""
        return value if isinstance(value := self.get_value(route, client_class), dict) else {}

    def try_session(
        self, request: str, client_class: type[Client], call: Callable[[Client], object], success: str
    ) -> EnvFailure | None:
        """Open a session and make one call. Returns how that failed, if it did."""
        try:
            with lone_session(client_class, self.target, self.timeout_s) as session:
                session.call(call, session.client)
        except EnvFailure as failure:
            self._note(request, in_words(failure), failure.code)
            return failure
        self._note(request, success, None)
        return None

    def _note(self, request: str, answer: str, code: str | None) -> None:
        self.seen.append({"request": request, "answer": one_line(answer, 200), "code": code})


def was_understood(failure: EnvFailure | None) -> bool:
    """Whether the server understood a call. It did if it answered, or if it failed in the protocol's own words."""
    own_words = ("capacity", "reset_failed", "server_error", "session_lost")
    return failure is None or (failure.kind in own_words and status_in(failure.code) is None)


def in_words(failure: EnvFailure) -> str:
    return f"{failure.reason} ({one_line(failure.detail, 120)})" if failure.detail else failure.reason


def explain_unknown(seen: list[Seen]) -> Iterator[str]:
    """Sentences for a server that no protocol recognised."""
    yield "The server did not answer in any protocol that envusers knows."
    yield "What was seen: " + "; ".join(f"{row['request']}: {row['answer']}" for row in seen) + "."
    if any(row["code"] == "own_api" for row in seen):
        yield _WRITE_A_CLIENT
    elif any(row["code"] == status_code(401) for row in seen):
        yield remedy_for(status_code(401))
    elif any(row["request"] == f"GET {_OPENAPI}" and row["code"] == status_code(200) for row in seen):
        yield (
            f"No route in its {_OPENAPI} looks like an env's step. If the env is below another path, add that to the "
            "host. If it has an API of its own, write a client as in the manual's page new-protocol.md."
        )
    else:
        yield "Check the host's scheme, port and path. For a slow server, raise --connect-timeout."
