"""What Linux can tell about a TCP socket that a timer in a busy process cannot."""

import _socket
import functools
import platform
import re
import socket
import struct
import sys

HAS_TIMESTAMPS = sys.platform == "linux"
TIMESPEC = struct.Struct("ll")
_SO_TIMESTAMPNS = 35
_SO_MEMINFO = 55
_IP_BIND_ADDRESS_NO_PORT = 24
_IP_LOCAL_PORT_RANGE = 51
_ALL_PORTS = struct.pack("I", 65535 << 16 | 1)
_KERNEL = tuple(map(int, re.findall(r"\d+", platform.release())[:2])) if HAS_TIMESTAMPS else ()
_LONGEST_TICK_MS = 10

# These pick fields out of `struct tcp_info` and out of the answer to SO_MEMINFO.
_HANDSHAKE_INFO = struct.Struct("56xI8xI28xI")
_MS_SINCE_DATA = struct.Struct("52xI")
_WINDOW = struct.Struct("64xI")
_OUT_OF_ORDER_START, _OUT_OF_ORDER_END = 224, 228
_USED_AND_SIZE = struct.Struct("II")


@functools.cache
def keep_timestamps_on() -> _socket.socket | None:
    """Hold one socket that asks for timestamps.

    The kernel starts to take timestamps a moment after the first such socket appears, and stops after the last one is
    closed. Without this socket, the first replies of a run and of each RL step would have no timestamp.
    """
    if not HAS_TIMESTAMPS:
        return None
    holder = _socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    ask_for_timestamps(holder)
    return holder


def ask_for_timestamps(sock: _socket.socket) -> None:
    if HAS_TIMESTAMPS:
        sock.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)


def use_every_port(sock: _socket.socket) -> None:
    """Let a connect choose among all local ports at once.

    By default it searches all even ports before any odd one, which is slow once 14,000 are taken. Since Linux 6.8, a
    socket that names a port range of its own is spared that search. The system's range still bounds it.
    """
    if _KERNEL >= (6, 8):
        sock.setsockopt(socket.IPPROTO_IP, _IP_LOCAL_PORT_RANGE, _ALL_PORTS)


def bind_source(sock: _socket.socket, address: str) -> None:
    if sys.platform == "linux":
        # The port is then chosen at connect, where it need only be unique for this pair of addresses.
        sock.setsockopt(socket.IPPROTO_IP, _IP_BIND_ADDRESS_NO_PORT, 1)
    sock.bind((address, 0))


def enlarge_receive_buffer(sock: _socket.socket) -> None:
    """Let a large reply arrive whole while this process is busy. The buffer uses memory only while it holds data.

    Linux grows the buffer to fit the low-water mark, up to the last figure of net.ipv4.tcp_rmem, and keeps that size
    when the mark is lowered again. SO_RCVBUF would be held to net.core.rmem_max, which is often only 208 KiB.
    """
    if HAS_TIMESTAMPS:
        set_low_water_mark(sock, raised=True)
        set_low_water_mark(sock, raised=False)


def set_low_water_mark(sock: _socket.socket, *, raised: bool) -> None:
    """While the mark is raised, Linux acknowledges data at once until the buffer is half full, but wakes no reader."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 2**30 if raised else 1)


def receive_buffer_use(sock: _socket.socket, just_read: int) -> tuple[int, float, float]:
    """Return the bytes in the receive buffer, and two shares of the buffer as it was before the last read.

    The first is what unread data filled. The second adds the window that was offered to the sender, which grows over
    the life of a connection. Once that sum reaches 1, Linux delays its acknowledgements until the data is read.
    """
    used, size = _USED_AND_SIZE.unpack(sock.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, _USED_AND_SIZE.size))
    (window,) = _WINDOW.unpack(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _WINDOW.size))
    filled = (used + just_read) / size
    return used, filled, filled + window / max(1, sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_WINDOW_CLAMP))


def out_of_order_count(sock: _socket.socket) -> int:
    """How many packets have arrived ahead of a missing one. This is always 0 before Linux 5.4."""
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _OUT_OF_ORDER_END)
    return int.from_bytes(info[_OUT_OF_ORDER_START:], sys.byteorder)


def least_ns_since_data(sock: _socket.socket) -> int:
    """The time since a packet last arrived in order. The kernel counts it in ticks, so one tick is taken off."""
    since_ms: int = _MS_SINCE_DATA.unpack(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _MS_SINCE_DATA.size))[0]
    return max(0, since_ms - _LONGEST_TICK_MS) * 1_000_000


def connect_time_s(sock: _socket.socket, noticed_after_s: float) -> float | None:
    """How long the TCP handshake took, for a socket that has sent nothing yet."""
    if not HAS_TIMESTAMPS:
        return None
    since_ack_ms, round_trip_us, resent = _HANDSHAKE_INFO.unpack(
        sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _HANDSHAKE_INFO.size)
    )
    took_s: float = noticed_after_s - since_ack_ms / 1000 if resent else round_trip_us / 1e6
    return min(max(took_s, 0.0), noticed_after_s)
