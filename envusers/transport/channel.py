"""JSON requests and replies on a WebSocket."""

from collections.abc import Callable
from typing import Any

from envusers.core.errors import EnvFailure
from envusers.transport.clock import LARGE_REPLY, CallClock
from envusers.transport.cookies import Cookies
from envusers.transport.engine_websocket_client import WebsocketClientEngine
from envusers.transport.engine_websockets import WebsocketsEngine
from envusers.transport.headers import value_of
from envusers.transport.messages import decode, encode, malformed
from envusers.transport.target import Target
from envusers.transport.websocket import Closed, WebSocket

_ENGINES: dict[str, type[WebSocket]] = {"websocket-client": WebsocketClientEngine, "websockets": WebsocketsEngine}

Refusal = Callable[[dict[str, Any]], EnvFailure | None]


class Channel:
    """Replies are matched to requests by their order, so a message that nobody asked for fails the call.

    `refusal` recognises the errors that a server may send without a request, such as that it is full.
    """

    __slots__ = ("_awaiting_reply", "_clock", "_refusal", "_socket")

    def __init__(
        self, target: Target, clock: CallClock, resource: str, refusal: Refusal, cookies: Cookies | None = None
    ) -> None:
        self._clock = clock
        self._refusal = refusal
        self._awaiting_reply = False
        if cookies is None:
            cookies = Cookies(value_of(target.headers, "cookie"))
        self._socket = _ENGINES[target.settings.ws_engine](target, clock, resource, cookies)

    def request(self, message: object) -> dict[str, Any]:
        socket, clock = self._socket, self._clock
        text = encode(message)
        self._awaiting_reply = True
        socket.send(text)
        # The encoder allocates kilobytes for the shortest message, and thousands of calls can be in flight.
        del text
        data = socket.receive()
        self._awaiting_reply = False
        if len(data) >= LARGE_REPLY:
            clock.wait_to_parse()
        reply = decode(data)
        if clock.answered_early():
            raise self._unprompted(reply)
        if socket.has_unread:
            # The kernel keeps one timestamp for bytes that it has merged, and here that is the time of a later ping.
            clock.by_kernel = False
        return reply

    def idle(self) -> None:
        raise self._unprompted(decode(self._socket.receive()))

    def close(self, message: object = None) -> None:
        """Send `message`, or else a close frame, and wait for the server's close frame.

        After a call that was given up, both are sent and nothing is awaited.
        """
        if message is None:
            self._clock.sending()
        else:
            self._socket.send(encode(message))
        if message is None or self._awaiting_reply:
            self._socket.send_close()
        if self._awaiting_reply:
            return
        try:
            reply = decode(self._socket.receive())
        except Closed as closed:
            if not closed.normal:
                raise
        else:
            raise self._unprompted(reply)

    def drop(self, reset: bool) -> None:
        self._socket.drop(reset)

    def _unprompted(self, message: dict[str, Any]) -> EnvFailure:
        return self._refusal(message) or malformed("the server sent a message that was not asked for", message)
