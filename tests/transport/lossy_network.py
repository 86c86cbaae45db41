"""Run this in a network namespace of its own. It prints, as JSON, how two calls over a lossy link were timed.

Packets to 10.9.0.2 leave through a TUN device. A relay swaps their addresses and sends them back, so they reach the
server on 10.9.0.1. It withholds the first packet of each reply, and its retransmissions, for 200 ms.
"""

import fcntl
import json
import os
import socket
import struct
import subprocess
import threading
import time

import gevent

from envusers.core.settings import Settings
from envusers.transport import kernel
from envusers.transport.address import parse_address
from envusers.transport.clock import CallClock
from envusers.transport.http import Connection
from envusers.transport.target import Target

TUNSETIFF, TUN_WITHOUT_PACKET_INFO = 0x400454CA, 0x1001


def relay(tun):
    withheld = set()
    while True:
        packet = os.read(tun, 2**16)
        # Swapping the two addresses leaves the checksums as they are.
        packet = packet[:12] + packet[16:20] + packet[12:16] + packet[20:]
        if b"HTTP/1.1 200" not in packet:
            os.write(tun, packet)
        elif (sequence := packet[24:28]) not in withheld:
            withheld.add(sequence)
            threading.Timer(0.2, os.write, (tun, packet)).start()


def serve(listener):
    with listener.accept()[0] as peer:
        while peer.recv(4096):
            peer.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 6000\r\n\r\n" + bytes(6000))


def main():
    tun = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tun, TUNSETIFF, struct.pack("16sH22x", b"lossy", TUN_WITHOUT_PACKET_INFO))
    subprocess.run(["ip", "-batch", "-"], input=b"address add 10.9.0.1/24 dev lossy\nlink set lossy up\n", check=True)
    kernel.keep_timestamps_on()
    threading.Thread(target=relay, args=(tun,), daemon=True).start()
    threading.Thread(target=serve, args=(socket.create_server(("10.9.0.1", 80)),), daemon=True).start()
    connection, timings = Connection(Target(parse_address("10.9.0.2"), Settings()), CallClock()), []
    for busy_s in (0, 1):
        connection.clock.begin(20)
        connection.open()
        gevent.spawn(time.sleep, busy_s)
        connection.request("GET", "/").body()
        timings.append(connection.clock.end())
    print(json.dumps(timings))


main()
