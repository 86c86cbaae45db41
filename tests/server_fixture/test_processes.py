import os
import signal
import ssl

import psutil
import pytest
import trustme
from envusers.server_fixture.main import main
from envusers.server_fixture.options import parse_options
from servers import alive, wait_for


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("--error-rate 2", "a rate from 0 to 1"),
        ("--error-rate 0.6 --hang-rate 0.6", "add up to more than 1"),
        ("--reply-size big", "100kB"),
        ("--tool-delay nan", "a duration"),
        ("--port 70000", "from 0 to 65535"),
        ("--work 2", "unrecognized"),
        ("--zombies", "--isolation process"),
        ("--certfile absent.pem", "cannot load"),
    ],
)
def test_a_bad_option_gives_one_line_and_exit_2(options, complaint, capsys):
    assert main(options.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert complaint in line


def test_units_are_understood_and_the_last_option_wins():
    options = parse_options(["--reply-size=1", "--reply-size=100kB", "--session-memory=2MiB", "--tool-delay=20ms"])
    assert (options.reply_size, options.session_memory, options.tool_delay) == (100_000, 2 * 2**20, 0.02)


def test_workers_share_their_counts_and_keep_the_port_to_themselves(start, connect, capsys):
    server = start("--env benchmark --workers 2 --max-sessions 50")
    pids = {connect(server).reset()["observation"]["pid"] for _ in range(24)}
    stats = server.stats()
    assert len(pids) == 2
    assert (stats["total_sessions"], stats["peak_sessions"], stats["served"]["reset"]) == (24, 24, 24)
    assert stats["max_sessions"] == 100

    assert main(["--port", str(server.port), "--workers", "2"]) == 2
    assert "already in use" in capsys.readouterr().err

    psutil.Process(pids.pop()).kill()
    assert server.process.wait(10) == 1


@pytest.mark.parametrize(
    ("workers", "stop"), [(1, signal.SIGINT), (2, signal.SIGTERM), (2, signal.SIGKILL), (1, "end of stdin")]
)
def test_nothing_outlives_a_server_whose_loop_is_blocked(start, connect, workers, stop):
    server = start("--isolation process --wait-mode blocking --tool-delay 600 --workers", workers)
    session = connect(server)
    session.reset()
    session.send({"type": "step", "data": {"type": "call_tool", "tool_name": "get_cart"}})
    tree = psutil.Process(server.process.pid).children(recursive=True)
    if stop == "end of stdin":
        server.process.stdin.close()
    else:
        server.process.send_signal(stop)
    assert server.process.wait(10) == (-stop if stop == signal.SIGKILL else 0)
    wait_for(lambda: not any(map(alive, tree)))


@pytest.mark.parametrize("workers", [1, 2])
def test_an_idle_server_stops_on_a_signal_that_did_not_wake_its_main_thread(start, workers):
    server = start("--workers", workers)
    process = psutil.Process(server.process.pid)
    wait_for(lambda: process.status() == psutil.STATUS_SLEEPING)
    # Linux hands a signal that is sent to a thread's id to that thread.
    os.kill(next(thread.id for thread in process.threads() if thread.id != process.pid), signal.SIGTERM)
    assert server.process.wait(10) == 0


def test_tls(start, connect, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    # This client reads in one thread and writes in another, and TLS 1.3's session tickets race with its first write.
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    server = start("--certfile", tmp_path / "server.pem")
    assert server.url.startswith("https://")
    assert connect(server, ssl=context).reset()["observation"]["reward_type"] == "reset_ok"
    assert server.stats()["sessions_opened"] == 1
