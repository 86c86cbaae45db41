"""The `websockets` engine: that library's sans-I/O protocol, over a timed socket. It can compress."""

import functools
import logging

from websockets.client import ClientProtocol
from websockets.exceptions import PayloadTooBig
from websockets.extensions.permessage_deflate import enable_client_permessage_deflate
from websockets.frames import Close, Frame, Opcode
from websockets.protocol import State
from websockets.uri import parse_uri

from envusers.transport.messages import too_large
from envusers.transport.target import Target
from envusers.transport.timed_socket import READ_SIZE
from envusers.transport.websocket import (
    READ_SIZE_AFTER_PING,
    Closed,
    Upgrade,
    WebSocket,
    bad_frame,
    bad_handshake,
    binary_message,
)

_TEXT, _CONT, _PING, _CLOSE, _BINARY = Opcode.TEXT, Opcode.CONT, Opcode.PING, Opcode.CLOSE, Opcode.BINARY
_OPEN = State.OPEN
_DEFLATE = enable_client_permessage_deflate(None)
_parse_uri = functools.lru_cache(maxsize=64)(parse_uri)
# At --loglevel DEBUG the library would log the handshake's headers, which hold secrets.
_LOGGER = logging.Logger("envusers.websockets", logging.ERROR)


class WebsocketsEngine(WebSocket):
    def handshake(self, target: Target, url: str, upgrade: Upgrade) -> None:
        extensions = _DEFLATE if target.settings.ws_compression else None
        protocol = ClientProtocol(_parse_uri(url), extensions=extensions, max_size=self._limit, logger=_LOGGER)
        protocol.send_request(protocol.connect())
        head, rest = upgrade(b"".join(protocol.data_to_send()))
        protocol.receive_data(head)
        protocol.events_received()
        if protocol.state is not _OPEN:
            raise bad_handshake(str(protocol.handshake_exc))
        self._protocol = protocol
        self._frames: list[Frame] = []
        """The frames that were parsed and not yet handled, with the last one first."""
        self._fragments = bytearray()
        if rest:
            self._feed(rest)

    def _feed(self, data: bytes) -> None:
        protocol = self._protocol
        protocol.receive_data(data)
        self._frames = protocol.events_received()  # type: ignore[assignment]
        self._frames.reverse()
        if answers := protocol.data_to_send():
            self.socket.send_control(b"".join(answers))

    def send(self, text: bytes) -> None:
        protocol = self._protocol
        if protocol.state is _OPEN:
            protocol.send_text(text)
            self.socket.send(protocol.data_to_send()[0])
        else:
            # The server has closed. The read that follows gives its reason.
            self._clock.sending()

    def receive(self) -> bytes | bytearray:
        while True:
            while not self._frames:
                if (error := self._protocol.parser_exc) is not None:
                    raise too_large(self._limit) if isinstance(error, PayloadTooBig) else bad_frame(str(error))
                if not (data := self.socket.recv()):
                    raise Closed
                self._feed(data)
                pinged = self._frames and self._frames[0].opcode is _PING
                self.socket.read_size = READ_SIZE_AFTER_PING if pinged else READ_SIZE
            frame = self._frames.pop()
            opcode = frame.opcode
            if opcode is _TEXT and frame.fin:
                # The parser keeps its last frame, which would hold a large reply in memory until the next one.
                text, frame.data = frame.data, b""
                return text  # type: ignore[return-value]
            if opcode is _TEXT or opcode is _CONT:
                self._fragments += frame.data
                if frame.fin:
                    whole, self._fragments = self._fragments, bytearray()
                    return whole
            elif opcode is _CLOSE:
                close = Close.parse(frame.data)
                raise Closed(int(close.code), close.reason)
            elif opcode is _BINARY:
                raise binary_message()
            elif opcode is _PING:
                self._clock.heard_from_server()
            elif opcode is Opcode.PONG:
                self._receive_pong(bytes(frame.data))

    def send_ping(self, payload: bytes) -> None:
        if self._protocol.state is _OPEN:
            self._protocol.send_ping(payload)
            self.socket.send_control(b"".join(self._protocol.data_to_send()))

    def send_close(self) -> None:
        if self._protocol.state is _OPEN:
            self._protocol.send_close(1000)
            self.socket.send_control(b"".join(self._protocol.data_to_send()))

    def drop(self, reset: bool) -> None:
        super().drop(reset)
        # The parser's frame refers back to the protocol, and a cycle would wait for a full collection.
        self._protocol.parser.close()

    @property
    def has_unread(self) -> bool:
        return bool(self._frames)
