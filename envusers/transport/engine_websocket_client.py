"""The default WebSocket engine: websocket-client's handshake and framing, over a timed socket."""

import contextlib
import os
import struct
from typing import Any, cast

import websocket
from websocket import ABNF
from websockets.frames import apply_mask  # type: ignore[attr-defined]

from envusers.transport.messages import too_large
from envusers.transport.target import Target
from envusers.transport.timed_socket import READ_SIZE, TimedSocket
from envusers.transport.websocket import (
    READ_SIZE_AFTER_PING,
    Closed,
    Upgrade,
    WebSocket,
    bad_frame,
    bad_handshake,
    binary_message,
)

_NO_LOCK: Any = contextlib.nullcontext()
_NORMAL_CLOSE = struct.pack("!H", websocket.STATUS_NORMAL)
_FINAL_TEXT = 0x80 | ABNF.OPCODE_TEXT
_MASKED = 0x80
_TWO_LENGTH_BYTES_FOLLOW = 126


class _HandshakeSocket:
    """The socket that websocket-client uses for its handshake. It returns the answer only once that is complete."""

    def __init__(self, upgrade: Upgrade) -> None:
        self._upgrade = upgrade
        self._pieces: list[bytes] = []
        self.rest = b""

    def send(self, request: bytes) -> int:
        head, self.rest = self._upgrade(request)
        for line in reversed(head.split(b"\n")[:-1]):
            # The library keeps one cookie jar for the process, which would pin all sessions to one replica.
            if not line.lower().startswith(b"set-cookie:"):
                self._pieces += (b"\n", line or b"\r")
        return len(request)

    def recv(self, size: int) -> bytes:
        """Return a whole line.

        The library joins reads until one is a newline, and would otherwise read single bytes.
        """
        return self._pieces.pop() if self._pieces else b""

    def gettimeout(self) -> int:
        return 0

    def close(self) -> None:
        """The timed socket is closed by its owner."""


class _Frames(websocket.frame_buffer):
    """The library's frame parser, reading from a cheaper buffer that knows the size limit."""

    def __init__(self, socket: TimedSocket, data: bytes, limit: int) -> None:
        # JSON parsing checks UTF-8 anyway, many times faster than the library does.
        super().__init__(cast(Any, None), skip_utf8_validation=True)
        self.lock = _NO_LOCK
        self.unread = data
        self._pieces: list[bytes] = []
        self._pieces_size = 0
        self._socket = socket
        self._limit = limit

    def whole_message(self) -> bytes | None:
        """Return the text if the next read is exactly one message of under 64 KiB, and else keep it for the parser.

        Nearly every reply arrives like that, and the library's parser would add a tenth to the CPU of its turn.
        """
        if self.unread or self._pieces or self.header is not None:
            return None
        if not (data := self._socket.recv()):
            raise Closed
        self._socket.read_size = READ_SIZE
        if data[0] == _FINAL_TEXT and 4 < (size := len(data)) <= self._limit:
            if data[1] == size - 2 < _TWO_LENGTH_BYTES_FOLLOW:
                return data[2:]
            if data[1] == _TWO_LENGTH_BYTES_FOLLOW and data[2] << 8 | data[3] == size - 4:
                return data[4:]
        self.unread = data
        return None

    def recv_strict(self, bufsize: int) -> Any:
        if bufsize > self._limit:
            raise too_large(self._limit)
        if len(unread := self.unread) < bufsize:
            unread = self._read_at_least(bufsize)
        self.unread = unread[bufsize:]
        return unread[:bufsize]

    def _read_at_least(self, size: int) -> bytes:
        """Collect pieces and join them once, so that a large frame is copied only once. This can be resumed."""
        pieces = self._pieces
        while len(self.unread) + self._pieces_size < size:
            if not (data := self._socket.recv()):
                raise Closed
            if not self.unread and not pieces and len(data) >= size:
                return data
            pieces.append(data)
            self._pieces_size += len(data)
            self._socket.read_size = READ_SIZE
        self._pieces, self._pieces_size = [], 0
        return b"".join([self.unread, *pieces])


class WebsocketClientEngine(WebSocket):
    def handshake(self, target: Target, url: str, upgrade: Upgrade) -> None:
        sock = _HandshakeSocket(upgrade)
        try:
            cast(Any, websocket.WebSocket(enable_multithread=False)).connect(
                url, socket=sock, suppress_origin=True, redirect_limit=0
            )
        except (websocket.WebSocketException, ValueError) as error:
            raise bad_handshake(str(error)) from None
        self._frames = _Frames(self.socket, sock.rest, self._limit)
        self._fragments: bytearray | None = None
        self._closing = False

    def send(self, text: bytes) -> None:
        if (size := len(text)) < _TWO_LENGTH_BYTES_FOLLOW:
            # Most requests are this short, and the library's frame object and its masking in Python are slow.
            key = os.urandom(4)
            self.socket.send(b"%c%c%b%b" % (_FINAL_TEXT, _MASKED | size, key, apply_mask(text, key)))
        else:
            self.socket.send(ABNF(1, 0, 0, 0, ABNF.OPCODE_TEXT, 1, text).format())

    def receive(self) -> bytes | bytearray:
        if self._fragments is None and (message := self._frames.whole_message()) is not None:
            return message
        while True:
            try:
                frame: Any = self._frames.recv_frame()
            except websocket.WebSocketException as error:
                raise bad_frame(str(error)) from None
            opcode = frame.opcode
            data: bytes = frame.data
            if opcode == (ABNF.OPCODE_TEXT if self._fragments is None else ABNF.OPCODE_CONT):
                self.socket.read_size = READ_SIZE
                if frame.fin and self._fragments is None:
                    return data
                self._fragments = self._fragments or bytearray()
                self._fragments += data
                if len(self._fragments) > self._limit:
                    raise too_large(self._limit)
                if frame.fin:
                    whole, self._fragments = self._fragments, None
                    return whole
            elif opcode == ABNF.OPCODE_PING and len(data) < 126:
                self.socket.send_control(ABNF.create_frame(bytes(data), ABNF.OPCODE_PONG).format())
                self.socket.read_size = READ_SIZE_AFTER_PING
                self._clock.heard_from_server()
            elif opcode == ABNF.OPCODE_CLOSE:
                self.send_close()
                raise Closed(int.from_bytes(data[:2]) if data else 1005, data[2:])
            elif opcode == ABNF.OPCODE_BINARY:
                raise binary_message()
            elif opcode == ABNF.OPCODE_PONG:
                self._receive_pong(data)
            else:
                raise bad_frame(f"opcode {opcode} out of place")

    def send_ping(self, payload: bytes) -> None:
        self.socket.send_control(ABNF.create_frame(payload, ABNF.OPCODE_PING).format())

    def send_close(self) -> None:
        if not self._closing:
            self._closing = True
            self.socket.send_control(ABNF.create_frame(_NORMAL_CLOSE, ABNF.OPCODE_CLOSE).format())

    @property
    def has_unread(self) -> bool:
        return bool(self._frames.unread)
