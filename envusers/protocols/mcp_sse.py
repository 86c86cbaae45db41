"""MCP's older transport of 2024-11-05. Requests are posted, and every response comes on one lasting stream."""

from collections.abc import Iterator
from typing import Any

from envusers.core.errors import EnvFailure
from envusers.core.failures import known_failure
from envusers.protocols import jsonrpc
from envusers.protocols.mcp_http import INITIALIZE, INITIALIZED, StreamableClient, answer_to
from envusers.transport.clock import CallClock
from envusers.transport.events import Event
from envusers.transport.http import Connection
from envusers.transport.messages import decode, malformed, unexpected_status
from envusers.transport.target import Target


class SseClient(StreamableClient):
    """The session lasts as long as the stream."""

    def __init__(self, target: Target, clock: CallClock) -> None:
        super().__init__(target, clock)
        self.hides_crashes = bool(target.facts.get("hides_crashes"))
        self._listener = Connection(target, clock)
        self._listener.cookies = self._connection.cookies
        self._events: Iterator[Event] = iter(())

    def open_stream(self) -> None:
        """The stream's first event says where to post."""
        self._stream = self._request("GET", None, {"Accept": "text/event-stream"}, self._listener)
        if not self._stream.is_stream:
            raise unexpected_status(self._stream.status, self._stream.body())
        self._events = self._stream.events()
        event = next(self._events, None)
        if not (event and event.name == "endpoint" and (resource := self._on_this_server(event.data, self._resource))):
            raise malformed("the stream named no endpoint on this server", event and event.data)
        self._resource = resource

    def connect(self) -> None:
        self.open_stream()
        jsonrpc.result_of(self.send_request("initialize", INITIALIZE), self._number)
        self._post(INITIALIZED)

    def send_request(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        self._post(self._next(method, params))
        # --max-reply-size limits one reply, and not the whole session.
        self._stream.size = 0
        for event in self._events:
            if event.name == "message" and event.data.strip():
                if "method" not in (message := decode(event.data)):
                    return message
                if "id" in message:
                    self._post(answer_to(message))
        raise EnvFailure("disconnected", "the event stream ended before the result")

    def _post(self, message: dict[str, Any]) -> None:
        response = self._request("POST", message, {})
        body = response.body()
        if response.status >= 300:
            is_lost = response.status == 404
            raise known_failure("unknown_session", body) if is_lost else unexpected_status(response.status, body)

    def drop(self, *, reset: bool = False) -> None:
        self._listener.drop(reset)
        super().drop(reset=reset)
