"""A TCP or TLS connection that keeps its clock's deadline and reads the kernel's receive timestamps.

It drives a plain non-blocking socket from gevent's loop. TLS runs in memory on top, because a TLS socket
does not give access to timestamps.
"""

import _socket
import base64
import contextlib
import errno
import os
import socket
import ssl
import struct
from math import inf
from time import perf_counter, time_ns
from typing import Any
from urllib.parse import unquote

from gevent import get_hub

from envusers.core.errors import EnvFailure
from envusers.core.failures import known_failure
from envusers.transport import kernel
from envusers.transport.clock import LARGE_REPLY, CallClock, Expired
from envusers.transport.pings import Pinger
from envusers.transport.target import Target

READ_SIZE = 2**16
LARGEST_HEAD = 2**16

_DRAINING_READ_SIZE = 2**18
_LONGEST_DRAIN_S = 0.02
_SHORTEST_POLL_S = 0.002
_POLL_SHARE = 0.05
_OLD_STAMP_NS = 1_000_000
_READ, _WRITE = 1, 2
_CONNECT_REASONS = {
    errno.ECONNREFUSED: "connection refused",
    errno.ECONNRESET: "connection reset",
    errno.ETIMEDOUT: "no answer to the connection",
}
_GENERATOR_FAILURES = {
    **dict.fromkeys((errno.EADDRNOTAVAIL, errno.EADDRINUSE), "out_of_ports"),
    **dict.fromkeys((errno.EMFILE, errno.ENFILE), "out_of_descriptors"),
}


class TimedSocket:
    """A socket that connects when it is created. Its methods raise EnvFailure, or Expired at the clock's deadline."""

    __slots__ = (
        "_clock",
        "_drain_until",
        "_gets_large_replies",
        "_incoming",
        "_lost_a_packet",
        "_out_of_order",
        "_outgoing",
        "_polls",
        "_readable",
        "_sock",
        "_tls",
        "_unsent",
        "pinger",
        "read_size",
    )

    def __init__(self, target: Target, clock: CallClock) -> None:
        self._clock = clock
        self._tls: ssl.SSLObject | None = None
        self._unsent = b""
        self._drain_until = 0.0
        """Until this time, reads follow each other without giving other users a turn."""
        self._gets_large_replies = False
        self._polls = False
        """Whether the low-water mark is raised, so that we must look for data by a timer."""
        self._out_of_order = 0
        self._lost_a_packet = False
        """Whether packets have arrived out of order since the last request."""
        self.pinger: Pinger | None = None
        self.read_size = READ_SIZE
        try:
            self._sock = _socket.socket(target.endpoint[0])
        except OSError as error:
            raise _connect_failure(error) from None
        self._readable = get_hub().loop.io(self._sock.fileno(), _READ)
        try:
            self._connect(target)
            if target.proxy:
                self._tunnel(target)
            if target.tls:
                self._secure(target.tls, target.address.hostname)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise _connect_failure(error) from None
            raise

    def _connect(self, target: Target) -> None:
        sock = self._sock
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        kernel.ask_for_timestamps(sock)
        kernel.use_every_port(sock)
        if target.sources:
            kernel.bind_source(sock, next(target.sources))
        peer = next(target.peers)
        began = perf_counter()
        # On loopback a second call often finds the connection already made, which saves a pass through the event loop.
        code = sock.connect_ex(peer)
        if code in (errno.EINPROGRESS, errno.EWOULDBLOCK):
            code = sock.connect_ex(peer)
        while code in (errno.EALREADY, errno.EINPROGRESS, errno.EWOULDBLOCK):
            self._wait_to_write()
            code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) or sock.connect_ex(peer)
        if code not in (0, errno.EISCONN):
            raise OSError(code, os.strerror(code))
        noticed_s = perf_counter() - began
        took_s = kernel.connect_time_s(sock, noticed_s)
        self._clock.add_round_trip(noticed_s if took_s is None else took_s, took_s is not None)
        kernel.enlarge_receive_buffer(sock)

    def _tunnel(self, target: Target) -> None:
        address, proxy = target.address, target.proxy
        authority = f"[{address.hostname}]" if ":" in address.hostname else address.hostname
        request = f"CONNECT {authority}:{address.port} HTTP/1.1\r\nHost: {authority}:{address.port}\r\n"
        if proxy.username:
            login = base64.b64encode(f"{unquote(proxy.username)}:{unquote(proxy.password or '')}".encode())
            request += f"Proxy-Authorization: Basic {login.decode()}\r\n"
        self.send(request.encode() + b"\r\n")
        status, head, _ = self.read_head()
        if status != 200:
            raise EnvFailure("connect", "the proxy refused the tunnel", head.partition(b"\r\n")[0])

    def _secure(self, context: ssl.SSLContext, hostname: str) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=hostname)
        while True:
            try:
                tls.do_handshake()
                break
            except ssl.SSLWantReadError:
                if self._outgoing.pending:
                    self.send(self._outgoing.read())
                if not (data := self._read()):
                    raise EnvFailure("connect", "the server hung up during the TLS handshake") from None
                self._incoming.write(data)
        # The last messages of the handshake are sent with the first request.
        self._tls = tls

    def send(self, data: bytes) -> None:
        """Send a request, and start timing its round trip.

        A broken connection is not reported here, because the read that follows may find the server's reason.
        """
        if self._tls is not None:
            data = self._encrypt(self._tls, data)
        if self._unsent:
            data, self._unsent = self._unsent + data, b""
        self._lost_a_packet = False
        if self._gets_large_replies:
            self._set_polling(self._clock.in_call)
        self._clock.sending()
        if not (rest := self._write(data)):
            return
        try:
            while rest:
                self._wait_to_write()
                rest = self._write(rest)
        finally:
            self._unsent = bytes(rest)

    def send_control(self, data: bytes) -> None:
        """Send a control frame without waiting or timing. It is dropped if the server has stopped reading."""
        if self._unsent:
            self._unsent = bytes(self._write(self._unsent))
        if not self._unsent:
            self._unsent = bytes(self._write(data if self._tls is None else self._encrypt(self._tls, data)))

    def _encrypt(self, tls: ssl.SSLObject, data: bytes) -> bytes:
        with contextlib.suppress(ssl.SSLError):
            tls.write(data)
        return self._outgoing.read()

    def _write(self, data: bytes | memoryview) -> bytes | memoryview:
        try:
            sent = self._sock.send(data)
        except BlockingIOError:
            return data
        except OSError:
            return b""
        return memoryview(data)[sent:] if sent < len(data) else b""

    def _wait_to_write(self) -> None:
        if perf_counter() >= self._clock.deadline:
            raise Expired
        with contextlib.closing(get_hub().loop.io(self._sock.fileno(), _WRITE)) as writable:
            self._clock.pause(writable)

    def recv(self) -> bytes:
        """Return the next bytes, or b"" once the connection has ended."""
        tls = self._tls
        if tls is None:
            return self._read()
        while True:
            records = []
            try:
                while record := tls.read(READ_SIZE):
                    records.append(record)
                return b"".join(records)
            except ssl.SSLWantReadError:
                if records:
                    return b"".join(records)
            except ssl.SSLError as error:
                if records:
                    return b"".join(records)
                raise EnvFailure("disconnected", "the TLS connection broke", error.reason) from None
            if not (data := self._read()):
                return b""
            self._incoming.write(data)

    def _read(self) -> bytes:
        clock = self._clock
        if clock.overdue:
            raise Expired
        while True:
            size = self.read_size
            draining = self._drain_until and size == READ_SIZE and perf_counter() < self._drain_until
            if draining:
                size = _DRAINING_READ_SIZE
            else:
                # Waiting even when data is there keeps a server that never stops sending from starving the other users.
                clock.pause(self._readable, self._next_wake() if self.pinger or self._polls else inf)
            read_at_ns = time_ns()
            try:
                if kernel.HAS_TIMESTAMPS:
                    data, stamps, _, _ = self._sock.recvmsg(size, 64)
                else:
                    data, stamps = self._sock.recv(size), []
            except BlockingIOError:
                self._drain_until = 0.0
                if perf_counter() >= clock.deadline:
                    raise Expired from None
                continue
            except OSError:
                return b""
            if stamps:
                seconds, nanoseconds = kernel.TIMESPEC.unpack(stamps[0][2])
                clock.stamp_ns = stamp_ns = seconds * 1_000_000_000 + nanoseconds
                if read_at_ns - stamp_ns > _OLD_STAMP_NS:
                    self._allow_for_lost_packets()
            elif data:
                clock.stamp_ns = 0
            clock.received += (count := len(data))
            if count < size or size < READ_SIZE:
                self._drain_until = 0.0
            elif not draining:
                # More is waiting. The socket is emptied before anything is parsed, so that the server can send on.
                if stamps:
                    self._judge_backlog(count, read_at_ns)
                self._drain_until = perf_counter() + _LONGEST_DRAIN_S
            # Bytes that came after the deadline are returned, since an idle session still needs them. The next read
            # raises.
            clock.overdue = perf_counter() >= clock.deadline and not clock.arrived_in_time()
            return data

    def _next_wake(self) -> float:
        """Send a ping if one is due, and return the time at which to look at the socket even if nothing wakes us."""
        now, wake_at = perf_counter(), inf
        if (pinger := self.pinger) is not None:
            if now >= pinger.due:
                pinger.act(self.has_unread())
            # If the pinger is still due, there are unread bytes that may not wake us.
            wake_at = pinger.due
        if self._polls and self._clock.in_call:
            return min(wake_at, now + max(_SHORTEST_POLL_S, (now - self._clock.began) * _POLL_SHARE))
        self._set_polling(False)
        return wake_at

    def _set_polling(self, polls: bool) -> None:
        """Polling lets the server send at full speed while this process is busy. Its delay is not latency."""
        if polls != self._polls:
            self._polls = polls
            kernel.set_low_water_mark(self._sock, raised=polls)

    def _judge_backlog(self, just_read: int, read_at_ns: int) -> None:
        """Tell the clock if the unread data may have slowed the server, and prevent that for later replies."""
        unread, filled, with_window = kernel.receive_buffer_use(self._sock, just_read)
        acknowledged_late = with_window >= 0.97 and not self._polls
        if unread >= LARGE_REPLY and filled < 0.4 and self._clock.in_call:
            # There is room, so the reply stays in the kernel until its turn. Only one is then in our memory at a time.
            self._set_polling(True)
            self._clock.wait_to_parse()
            (_, filled, with_window), read_at_ns = kernel.receive_buffer_use(self._sock, just_read), time_ns()
        if filled >= 0.5 or acknowledged_late:
            self._clock.found_backlog(read_at_ns)
        self._gets_large_replies |= with_window >= 0.5

    def _allow_for_lost_packets(self) -> None:
        """Bytes behind a lost packet keep the timestamp of their arrival, but cannot be read until it is sent again."""
        if (count := kernel.out_of_order_count(self._sock)) != self._out_of_order:
            self._out_of_order, self._lost_a_packet = count, True
        if self._lost_a_packet:
            clock = self._clock
            clock.stamp_ns = max(clock.stamp_ns, time_ns() - kernel.least_ns_since_data(self._sock))
            clock.by_kernel = False

    def read_head(self) -> tuple[int, bytes, bytes]:
        """An HTTP response's status, its head, and the bytes that came after the head."""
        data = b""
        while (end := data.find(b"\r\n\r\n")) < 0 and data.startswith(b"HTTP/"[: len(data)]):
            if len(data) > LARGEST_HEAD:
                raise EnvFailure("connect", "the handshake's answer has oversized headers")
            if not (more := self.recv()):
                raise EnvFailure("connect", "the server hung up during the handshake")
            data += more
        if end < 0 or not data.startswith(b"HTTP/1.") or not data[9:12].isdigit():
            raise EnvFailure("connect", "the handshake's answer is not HTTP", data)
        return int(data[9:12]), data[: end + 4], data[end + 4 :]

    def has_unread(self) -> bool:
        """Whether the server has sent bytes that were not read yet, or has closed the connection."""
        try:
            self._sock.recv(1, socket.MSG_PEEK)
        except BlockingIOError:
            return False
        except OSError:
            pass
        return True

    def close(self, *, reset: bool = False) -> None:
        """Close at once, with a FIN, or with an RST when `reset`. Closing twice is harmless."""
        if self._sock.fileno() < 0:
            return
        self._readable.close()
        with contextlib.suppress(OSError):
            if reset:
                self._sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            else:
                # Unread bytes would turn the FIN into an RST.
                self._sock.recv(READ_SIZE)
        self._sock.close()


def _connect_failure(error: Any) -> EnvFailure:
    if isinstance(error, ssl.SSLCertVerificationError):
        return known_failure("untrusted_certificate", error.verify_message)
    if isinstance(error, ssl.SSLError):
        return EnvFailure("connect", "the TLS handshake failed", error.reason)
    if error.errno in _GENERATOR_FAILURES:
        return known_failure(_GENERATOR_FAILURES[error.errno], str(error))
    return EnvFailure("connect", _CONNECT_REASONS.get(error.errno, "the server cannot be reached"), str(error))
