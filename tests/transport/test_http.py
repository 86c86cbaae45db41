"""Headers, cookies, compression and the reuse of connections, against a server in this process."""

import contextlib
import gzip
import itertools
import socket
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mock_server import MockServer, http
from servers import wait_for

from envusers.core.errors import EnvFailure
from envusers.core.official_client import OfficialClient
from envusers.core.settings import Settings
from envusers.protocols.lone_session import lone_session
from envusers.protocols.openenv.websocket import OpenEnvClient
from envusers.transport.address import parse_address
from envusers.transport.clock import CallClock
from envusers.transport.cookies import Cookies
from envusers.transport.events import Event, read_events
from envusers.transport.http import Connection
from envusers.transport.target import Target

CHUNKED = b"HTTP/1.1 200 X\r\nTransfer-Encoding: chunked\r\n\r\n"


def target_of(url, **options):
    target = Target(parse_address(url), Settings(**options))
    target.reach()
    return target


@contextlib.contextmanager
def answering(*responses, **options):
    """Yield a connection, and a server that gives these raw responses in turn and hangs up after a `None`."""
    left = list(responses)

    def answer(peer, _):
        server.ports.append(peer.client_address[1])
        peer.send(left.pop(0))
        if left and left[0] is None:
            left.pop(0)
            raise EOFError

    with MockServer({"a": {"handshake": answer}}) as server:
        server.ports = []
        connection = Connection(target_of(server.url, **options), CallClock())
        connection.clock.begin(20)
        yield connection, server
        connection.drop()
        connection.clock.close()


def post(connection, headers=None):
    return connection.request("POST", "/a/x", {}, headers or {}).body()


@pytest.mark.parametrize(
    ("response", "is_reused"),
    [
        (http(200, b"hello"), True),
        (CHUNKED + b"2;a=b\r\nhe\r\n3\r\nllo\r\n0\r\nTrailer: x\r\n\r\n", True),
        (b"HTTP/1.1 103 Early\r\nContent-Encoding: br\r\n\r\n" + http(200, b"hello"), True),
        (http(200, gzip.compress(b"hello", mtime=0), "Content-Encoding: GZIP"), True),
        (http(200, gzip.compress(b"he", mtime=0) + gzip.compress(b"llo", mtime=0), "Content-Encoding: gzip"), True),
        (http(200, zlib.compress(b"hello"), "Content-Encoding: deflate"), True),
        (http(200, b"hello", "Connection: close"), False),
        (http(200, b"hello") + http(200, b"unasked"), False),
        (http(200, b"hello") + b"HTTP/1.1 2", False),
    ],
)
def test_each_kind_of_response_is_read_and_only_a_clean_connection_is_reused(response, is_reused):
    with answering(response, http(204)) as (connection, server):
        assert (post(connection), post(connection)) == (b"hello", b"")
    assert (len(set(server.ports)) == 1) == is_reused
    assert server.requests[0][2]["accept-encoding"] == "gzip"


def test_a_body_without_a_length_ends_with_the_connection_and_a_closed_idle_one_is_replaced():
    with answering(b"HTTP/1.0 200 X\r\n\r\nhello", None, http(200, b"a"), None, http(200, b"b")) as (connection, _):
        assert (post(connection), post(connection)) == (b"hello", b"a")
        wait_for(connection.socket.has_unread)
        assert post(connection) == b"b"


@pytest.mark.parametrize(
    ("body", "coding", "words"),
    [
        (gzip.compress(bytes(10**6)), "gzip", "--max-reply-size"),
        (gzip.compress(b"hello", mtime=0)[:-4], "gzip", "cannot be decompressed"),
        (b"hello", "gzip", "cannot be decompressed"),
        (b"hello", "br", "not asked for"),
    ],
    ids=["too large", "cut short", "not gzip", "brotli"],
)
def test_a_badly_compressed_reply_is_a_failure_that_says_so(body, coding, words):
    with (
        answering(http(200, body, f"Content-Encoding: {coding}"), max_reply_size=5000) as (connection, _),
        pytest.raises(EnvFailure, match=words),
    ):
        post(connection)


def test_the_users_headers_win_and_their_cookies_are_merged_with_the_servers(monkeypatch):
    monkeypatch.setenv("ENVUSERS_HEADERS", "host: env.test\nCOOKIE: auth=x; lb=old\naccept-encoding: identity\nX-A: 1")
    with answering(http(200, b"", "Set-Cookie: lb=r1", "Set-Cookie: b=2"), http(200)) as (connection, server):
        post(connection)
        post(connection, {"x-a": "2"})
        with pytest.raises(EnvFailure, match="header cannot be sent"):
            post(connection, {"X-Id": "1\r\nX-Evil: 1"})
    first, second = (headers for _, _, headers in server.requests)
    assert (first["host"], first["cookie"], first["accept-encoding"]) == ("env.test", "auth=x; lb=old", "identity")
    assert (second["cookie"], second["x-a"]) == ("auth=x; lb=r1; b=2", "2")


@pytest.mark.parametrize("engine", ["websocket-client", "websockets"])
@pytest.mark.parametrize(("official", "cookie"), [(None, "auth=x; lb=r1"), (OfficialClient("it"), "auth=x")])
def test_an_attached_socket_gets_the_users_host_and_the_sessions_cookies(monkeypatch, engine, official, cookie):
    def answer(peer, _):
        if "upgrade" in peer.headers:
            peer.serve_websocket()
        peer.send(http(200, b'{"id": 0, "result": {"session_id": "s"}}', "Set-Cookie: lb=r1"))

    monkeypatch.setenv("ENVUSERS_HEADERS", "Host: env.test\nCookie: auth=x")
    with MockServer({"a": {"handshake": answer}}) as server:
        target = target_of(server.hosts, ws_engine=engine, attach_session=True)
        target.imitated = official
        with lone_session(OpenEnvClient, target, 20):
            _, resource, headers = server.requests[-1]
    assert (resource, headers["host"], headers["cookie"]) == ("/a/ws?session_id=s", "env.test", cookie)


@pytest.mark.parametrize(("reuse_s", "connections"), [(None, 2), (15, 1), (0, 2)])
def test_an_official_client_keeps_an_idle_connection_for_its_own_time(monkeypatch, reuse_s, connections):
    now = iter(range(0, 1000, 10))
    monkeypatch.setattr("envusers.transport.http.monotonic", lambda: next(now))
    with answering(http(200), http(200)) as (connection, server):
        connection.target.imitated = OfficialClient("it", idle_reuse_s=reuse_s)
        assert (post(connection), post(connection)) == (b"", b"")
    assert len(set(server.ports)) == connections


def test_connections_go_in_turn_to_each_address_of_a_name_that_answers(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as first:
        port = first.getsockname()[1]
        found = [(socket.AF_INET, 0, 0, "", (f"127.0.0.{number}", port)) for number in (3, 1, 2)]
        with socket.create_server(("127.0.0.2", port)) as second, socket.socket() as refusing:
            refusing.bind(("127.0.0.3", port))
            monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
            connection = Connection(target_of(f"replicas.localhost:{port}"), CallClock())
            connection.clock.begin(20)
            for _ in range(4):
                connection.open()
                connection.drop()
            assert (waiting_connections(first), waiting_connections(second)) == (3, 3)
    assert connection.target.notes == [
        "replicas.localhost has 3 addresses. Connections went to 127.0.0.1, 127.0.0.2 in turn. "
        "No connection could be made to 127.0.0.3 at the start."
    ]


def waiting_connections(listener):
    listener.setblocking(False)
    count = 0
    with contextlib.suppress(BlockingIOError):
        while True:
            listener.accept()[0].close()
            count += 1
    return count


@pytest.mark.parametrize(
    ("received", "sent"),
    [
        (["lb=r1; Secure; Partitioned"], "lb=r1"),
        (["b=2; Priority=High"], "b=2"),
        (["old=x", "old=x; Max-Age=0"], ""),
        (["old=x", "old=; expires=Thu, 01-Jan-1970 00:00:00 GMT"], ""),
        (["a=1; Max-Age=60; Expires=Thu, 01 Jan 1970 00:00:00 GMT"], "a=1"),
        (["a=1; Expires=soon; Max-Age=never", "b=2; Expires=Fri, 31 Dec 9999 23:59:59 GMT"], "a=1; b=2"),
        (['s="a b"==', "j={1,2}", "no-value", "=x"], 's="a b"==; j={1,2}'),
        (["a=1; Path=/env/step", "b=2; Path=/en", "c=3; Path=/other", "d=4; Path=/env/"], "a=1; d=4"),
    ],
)
def test_cookies_are_kept_as_the_standard_says(received, sent):
    cookies = Cookies()
    for header in received:
        cookies.receive(header, "/env/reset")
    assert cookies.header_line("/env/step?key=1") == (f"Cookie: {sent}\r\n".encode() if sent else b"")


def test_a_cookie_expires_while_it_is_kept(monkeypatch):
    cookies = Cookies()
    cookies.receive("a=1; Max-Age=60", "/")
    monkeypatch.setattr("envusers.transport.cookies.time", lambda: 1e12)
    assert cookies.header_line("/") == b""


@given(st.sampled_from(["\n", "\r\n", "\r"]), st.sets(st.integers(1, 90)))
def test_events_are_the_same_however_lines_end_and_chunks_are_cut(newline, cuts):
    text = "\ufeffid: 7\nretry: 50\n\n: comment\nevent: end\ndata:  é\u2028\ndata:b\n\ndata: cut short\n"
    stream = text.replace("\n", newline).encode()
    edges = [0, *sorted(cut for cut in cuts if cut < len(stream)), len(stream)]
    events = list(read_events(stream[start:end] for start, end in itertools.pairwise(edges)))
    assert events == [Event("message", "", "7", 50), Event("end", " é\u2028\nb")]
