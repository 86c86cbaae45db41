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
_IP_BIND_ADDRESS_NO_PORT = 24
_IP_LOCAL_PORT_RANGE = 51
_ALL_PORTS = struct.pack("I", 65535 << 16 | 1)
_KERNEL = tuple(map(int, re.findall(r"\d+", platform.release())[:2])) if HAS_TIMESTAMPS else ()
_TCP_INFO = struct.Struct("56xI8xI28xI")


@functools.cache
def keep_timestamps_on() -> _socket.socket | None:
    """Hold one socket that asks for timestamps.

    The kernel turns stamping on a moment after the first such socket appears, and off after the last. Without
    this one, the first replies of a run and of each step would have no stamp.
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
    """By default a connect searches all even ports before any odd one, which is slow once 14,000 are taken.

    Since Linux 6.8, a socket that names a range of its own is spared that. The system's range still bounds it.
    """
    if _KERNEL >= (6, 8):
        sock.setsockopt(socket.IPPROTO_IP, _IP_LOCAL_PORT_RANGE, _ALL_PORTS)


def bind_source(sock: _socket.socket, address: str) -> None:
    if sys.platform == "linux":
        # The port is then chosen at connect, where it need only be unique for this pair of addresses.
        sock.setsockopt(socket.IPPROTO_IP, _IP_BIND_ADDRESS_NO_PORT, 1)
    sock.bind((address, 0))


def connect_time_s(sock: _socket.socket, noticed_after_s: float) -> float | None:
    """How long the TCP handshake of a socket that has sent nothing yet really took."""
    if not HAS_TIMESTAMPS:
        return None
    since_ack_ms, round_trip_us, resent = _TCP_INFO.unpack(
        sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    )
    took_s: float = noticed_after_s - since_ack_ms / 1000 if resent else round_trip_us / 1e6
    return min(max(took_s, 0.0), noticed_after_s)
