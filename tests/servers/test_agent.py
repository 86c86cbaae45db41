import signal
import subprocess

import pytest
from servers import wait_for

from envusers.cli.agent import main
from envusers.core.errors import SetupError
from envusers.servers import remote
from envusers.servers.agent import sampler_for
from envusers.servers.remote import TOKEN_VARIABLE, MonitorError, fetch_sample, proof
from envusers.transport.fetch import fetch

AGENT = "import sys; from envusers.cli.agent import main; sys.exit(main(sys.argv[1:]))"
SERVER = """
    import socket, sys
    listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
    print(listener.getsockname()[1])
    input()
"""
CANNED = """
    import socket, sys
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1])
    client, _ = listener.accept()
    client.recv(9999)
    client.sendall(sys.argv[1].encode())
    client.close()
"""


@pytest.fixture(autouse=True)
def no_token(monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)


def test_the_agent_serves_fresh_samples_and_stops_cleanly(start, monkeypatch):
    server = start(SERVER, 0)
    agent = start(AGENT, "--server-port", server.ready, "--port", 0, stderr=subprocess.STDOUT)
    url = agent.ready.removeprefix("listening on ")
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{server.ready}")
    monkeypatch.setenv("no_proxy", "")
    for spelling in (url, f"{url}/", f"{url}/sample", url.removeprefix("http://")):
        assert fetch_sample(spelling, 10).processes == 1
    wait_for(lambda: fetch_sample(url, 10).cpu_percent is not None)
    agent.send_signal(signal.SIGTERM)
    assert (agent.wait(), agent.stdout.read()) == (0, "")
    with pytest.raises(MonitorError, match="is envusers agent running"):
        fetch_sample(url, 10)


def test_a_token_is_checked_and_never_sent_or_printed(start, monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, "right")
    agent = start(AGENT, "--server-pid", start(SERVER, 0).pid, "--port", 0, stderr=subprocess.STDOUT)
    url = agent.ready.removeprefix("listening on ")
    sent = []
    monkeypatch.setattr(remote, "fetch", lambda *args, **options: sent.append(args[1]) or fetch(*args, **options))
    assert fetch_sample(url, 10).rss_bytes > 0 and "right" not in str(sent)
    for headers in ({"Authorization": "Bearer right"}, {"Authorization": proof("right", "made up", "/sample")}):
        assert fetch(f"{url}/sample", headers, 10, 999)[0] == 401
    for token, message in (("wrong", "refused the token"), ("", "needs a token")):
        monkeypatch.setenv(TOKEN_VARIABLE, token)
        with pytest.raises(MonitorError, match=message):
            fetch_sample(url, 10)
    agent.send_signal(signal.SIGTERM)
    assert agent.stdout.read() == ""


def test_a_restarted_server_is_found_again(start):
    server = start(SERVER, 0)
    sampler = sampler_for(None, int(server.ready))
    [before] = sampler.sample().replicas
    server.kill()
    server.wait()
    assert sampler.sample().processes is None
    assert sampler.sample().replicas == ((before.name, None, None),)
    start(SERVER, server.ready)
    [after] = sampler.sample().replicas
    assert after.memory_bytes and after.started_at > before.started_at


def test_mistakes_stop_the_agent_before_it_starts(start):
    port = start(SERVER, 0).ready
    with pytest.raises(SetupError, match=TOKEN_VARIABLE):
        main(["--server-port", port, "--bind", "0.0.0.0", "--port", port])
    with pytest.raises(SetupError, match="choose another --bind or --port"):
        main(["--server-port", port, "--port", port])
    with pytest.raises(SetupError, match="no such process"):
        main(["--server-pid", str(2**31 - 1)])


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ("HTTP/1.1 302 Found\r\nLocation: /elsewhere\r\n\r\n", "HTTP 302"),
        ("HTTP/1.1 200 OK\r\n\r\n<html>", "did not send a sample"),
        ('HTTP/1.1 200 OK\r\n\r\n{"rss_bytes": "lots"}', "did not send a sample"),
        ("hello\r\n", "cannot reach"),
    ],
)
def test_something_other_than_an_agent_is_named(start, reply, message):
    with pytest.raises(MonitorError, match=message):
        fetch_sample(f"127.0.0.1:{start(CANNED, reply).ready}", 10)


def test_a_silent_agent_times_out(start):
    with pytest.raises(MonitorError, match=r"did not answer within 0\.1 s"):
        fetch_sample(f"127.0.0.1:{start(SERVER, 0).ready}", 0.1)


@pytest.mark.parametrize("url", ["", "ws://localhost", "localhost:port", "http://me:secret@localhost"])
def test_bad_addresses_are_refused(url):
    with pytest.raises(MonitorError, match="agent's address"):
        fetch_sample(url, 1)
