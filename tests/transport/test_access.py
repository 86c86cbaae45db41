"""Hosts, TLS, proxies and credentials."""

import contextlib
import socket
import socketserver
import ssl
import threading

import pytest
import trustme
from mock_server import MockServer, http
from running import FAST, turns
from servers import serve

from envusers.core.errors import SetupError
from envusers.transport.address import parse_address


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("localhost:8000", "http://localhost:8000/ws"),
        (" HTTP://Localhost:8000/ ", "http://localhost:8000/ws"),
        ("ws://h:1/ws", "http://h:1/ws"),
        ("wss://h/ws/", "https://h/ws"),
        ("https://h:443/envs/shop/", "https://h/envs/shop/ws"),
        ("[::1]:9/news?key=1", "http://[::1]:9/news/ws?key=1"),
    ],
)
def test_hosts_are_accepted_as_people_type_them(typed, url):
    address = parse_address(typed)
    assert address.origin + address.route("/ws") == url


@pytest.mark.parametrize("typed", ["ftp://h", "http://", "h:port", "h:99999", "a b", "http://[::1", "me:hunter2@h"])
def test_a_bad_host_is_refused_without_repeating_a_password(typed):
    with pytest.raises(SetupError) as error:
        parse_address(typed)
    assert "hunter2" not in str(error.value)


@pytest.fixture
def certificates(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    return tmp_path / "ca.pem", tmp_path / "server.pem"


MIXED = """
    import envusers

    def act(user):
        user.env.act()

    class Socket(envusers.OpenEnvUser):
        tasks = [act]

    class Http(envusers.OpenEnvHttpUser):
        tasks = [act]
"""


@pytest.mark.parametrize("engine", ["websocket-client", "websockets"])
def test_tls_works_with_a_ca_file_large_replies_and_the_kernel_clock(cli, certificates, engine):
    with serve("--certfile", certificates[1], "--reply-size", "300kB") as server:
        options = ("--host", server.url, "--ca-file", certificates[0], "--ws-engine", engine)
        run = cli.run(cli.write("mixed.py", MIXED), "-u", 4, *FAST, *turns(3), *options)
    calls = run.summary["ops"]["tool_call"]
    assert (run.code, calls["count"]) == (0, 12)
    assert calls["reply_bytes"]["max"] > 300_000
    assert calls["by_timer"] < 3
    assert run.summary["server"]["sessions_peak"] is not None


def test_an_untrusted_certificate_fails_to_connect_and_names_the_option(cli, certificates):
    with serve("--certfile", certificates[1]) as server:
        run = cli.run(cli.write("mixed.py", MIXED), "-u", 2, "--host", server.url)
    assert (run.code, run.summary["failures"]["connect"]) == (1, 2)
    assert "--ca-file" in run.summary["findings"][0]["remedy"]


def test_credentials_reach_the_server_and_nothing_else(cli, certificates):
    def echo(peer, _):
        peer.send(
            http(
                401, f"{peer.headers['authorization']} {peer.headers['x-team']} {peer.server.requests[-1][1]}".encode()
            )
        )

    def echo_reset(peer, _):
        peer.reply({"type": "error", "data": {"code": "EXECUTION_ERROR", "message": str(peer.server.messages[-1])}})

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificates[1])
    secrets = {
        "ENVUSERS_TOKEN": "hush-token",
        "ENVUSERS_HEADERS": "X-Team: hush-team",
        "https_proxy": "http://127.0.0.1:1",
    }
    with MockServer({"a": {"handshake": echo}, "b": {"reset": echo_reset}}, tls) as server:
        hosts = f"{server.url}/a?key=hush-query,{server.url}/b"
        options = ("--ca-file", certificates[0], "--reset-data", '{"llm_api_key": "hush-key"}', "--loglevel", "DEBUG")
        run = cli.run("--hosts", hosts, "-u", 2, *options, "--ws-engine", "websockets", "--html", "l.html", env=secrets)
    assert run.summary["episodes"]["failed"] == 2
    assert all((h.get("authorization") or h["x-api-key"]).endswith("hush-token") for _, _, h in server.requests)
    assert "/a/ws?key=hush-query" in [target for _, target, _ in server.requests]
    written = [path.read_text() for path in (*run.out.iterdir(), cli.folder / "l.html", run.log)]
    assert not [text for text in written if "hush" in text]
    assert run.output.count("[secret]") >= 4


def test_a_token_in_a_class_host_stays_out_of_locusts_report_and_a_cut_reply_leaks_no_part_of_it(cli):
    cut = {"turn": lambda peer, _: peer.send(peer.wrap(b"x" * 190 + b"hush-0123456789abcdef"))}
    with MockServer({"a": cut}) as server:
        source = (
            f"from envusers.locustfiles.episodes import Agent\nAgent.host = '{server.url}/a?key=hush-0123456789abcdef'"
        )
        run = cli.run(cli.write("own.py", source), *FAST, "--html", "l.html")
    assert (run.code, server.requests[-1][1].endswith("abcdef")) == (1, True)
    assert "hush" not in run.output + (cli.folder / "l.html").read_text()


def test_sessions_do_not_share_cookies(cli):
    with MockServer({"sticky": {}}) as server:
        assert cli.run("--hosts", server.hosts, "--episodes", 2, *FAST, *turns(1)).code == 0
    assert not any("cookie" in headers for _, _, headers in server.requests)


def test_a_remote_host_goes_through_the_proxy_and_its_memory_is_not_measured(cli):
    asked = []

    class Tunnel(socketserver.BaseRequestHandler):
        def handle(self):
            head = self.request.recv(4096)
            if not head.startswith(b"CONNECT"):
                return
            asked.append(head.split()[1])
            with socket.create_connection(("127.0.0.1", server.port)) as upstream:
                self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                threading.Thread(target=copy, args=(self.request, upstream), daemon=True).start()
                copy(upstream, self.request)

    def copy(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    with serve() as server, socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        env = {"http_proxy": f"127.0.0.1:{proxy.server_address[1]}", "no_proxy": "", "NO_PROXY": ""}
        run = cli.run("--host", "env.invalid:81", *FAST, *turns(2), env=env)
        proxy.shutdown()
    assert (run.code, set(asked)) == (0, {b"env.invalid:81"})
    assert run.summary["server"]["rss_peak_bytes"] is None
    assert "memory is not measured" in run.words
