import socket

import psutil
import pytest

from envusers.servers.discovery import find_listeners, is_local

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="needs fork, and all of 127.0.0.0/8 on loopback")

SERVER = """
    import socket, sys
    listener = socket.create_server((sys.argv[1], int(sys.argv[2])))
    print(listener.getsockname()[1])
    input()
"""
SHARED_SOCKET = """
    import os, signal, socket
    listener = socket.create_server(("127.0.0.1", 0))
    for _ in range(2):
        os.fork() or signal.pause()
    print(listener.getsockname()[1])
    input()
"""
REUSED_PORT = """
    import os, signal, socket
    port, (ports, announce) = 0, os.pipe()
    for _ in range(2):
        if not os.fork():
            listener = socket.create_server(("127.0.0.1", port), reuse_port=True)
            os.write(announce, b"%d" % listener.getsockname()[1])
            signal.pause()
        port = int(os.read(ports, 9))
    print(port)
    input()
"""


@pytest.fixture(params=["proc", "psutil"])
def either_source(request, monkeypatch):
    monkeypatch.setattr(psutil, "LINUX", request.param == "proc")


@pytest.mark.parametrize("hostname", ["localhost", "127.0.0.1", "127.0.0.9", "[::1]", "0.0.0.0", "::ffff:127.0.0.1"])
def test_loopback_is_local(hostname):
    assert is_local(hostname)


@pytest.mark.parametrize("hostname", ["203.0.113.7", "a..b"])
def test_other_hosts_are_not(hostname):
    assert not is_local(hostname)


@pytest.mark.parametrize("source", [SHARED_SOCKET, REUSED_PORT], ids=["shared socket", "reused port"])
def test_all_workers_and_their_supervisor_are_found(start, either_source, source):
    server = start(source)
    family = [server.pid, *(child.pid for child in psutil.Process(server.pid).children())]
    assert find_listeners("localhost", int(server.ready)) == sorted(family)


def test_the_same_port_at_another_address_is_another_server(start, either_source):
    first = start(SERVER, "127.0.0.1", 0)
    port = int(first.ready)
    second = start(SERVER, "127.0.0.2", port)
    assert find_listeners("127.0.0.1", port) == [first.pid]
    assert find_listeners("127.0.0.2", port) == [second.pid]
    assert find_listeners("127.0.0.3", port) == []
    assert find_listeners(None, port) == sorted([first.pid, second.pid])


@pytest.mark.parametrize("launcher", ["shell", "python"])
def test_whatever_launched_the_server_is_left_out(start, launcher):
    if launcher == "shell":
        parent = start(SERVER, "127.0.0.1", 0, launcher=["sh", "-c", '"$@"; true', "sh"])
    else:
        script = "import subprocess, sys; subprocess.run([sys.executable, '-uc', *sys.argv[1:]])"
        parent = start(script, "if True:" + SERVER, "127.0.0.1", 0)
    [server] = psutil.Process(parent.pid).children()
    assert find_listeners("127.0.0.1", int(parent.ready)) == [server.pid]


def test_our_own_process_is_never_the_server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert find_listeners("127.0.0.1", listener.getsockname()[1]) == []
