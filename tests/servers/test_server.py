import os
import shlex
import sys

import psutil
import pytest
from servers import alive, wait_for

from envusers.core.errors import SetupError
from envusers.core.settings import Settings
from envusers.servers.commands import filled_in
from envusers.servers.ports import free_port
from envusers.servers.server import open_server

WEB = f"{shlex.quote(sys.executable)} -m http.server --bind 127.0.0.1 {{port}}"
SECRET = "hunter2hunter2"


def test_replicas_are_started_sampled_disturbed_and_stopped(tmp_path):
    settings = Settings(server_command=WEB, replicas=2)
    sent = [[{}] * 5000 + [{"api_key": "in-the-last-row"}]]
    with open_server(settings, f"127.0.0.1:{{port}}?token={SECRET}", directory=tmp_path, sent=sent) as server:
        (first, second), started = server.replicas, list(map(psutil.Process, server.pids))
        names = [each.target.address.netloc for each in server.replicas]
        sample = server.sample()
        assert [each.name for each in sample.replicas] == names
        assert sum(each.memory_bytes for each in sample.replicas) == sample.memory_bytes
        host, pinned = server.pin(settings)
        assert (host, pinned.server_command, pinned.server_pid) == (None, None, server.pids)
        assert pinned.hosts == f"{first.url},{second.url}"

        first.owned.pause()
        assert not server.answers(0.1) and not server.refusing()
        first.owned.resume()
        assert server.answers()
        second.owned.kill()
        assert server.refusing() == [second.target.name] and len(server.exits()) == 1 and not server.replaced()
        second.owned.restart()
        assert server.answers() and server.replaced() == [names[1]] and server.sample().processes == 2
        started.append(psutil.Process(second.owned.pid))
        first.target.status_of("/in-the-last-row", 5)
        first.owned.pause()
    assert not any(map(alive, started))
    for log in ("server.log", "server-2.log"):
        assert (
            "GET /health?" in (text := (tmp_path / log).read_text()) and SECRET not in text and "last-row" not in text
        )


def test_the_whole_tree_ends_when_its_owner_is_killed(start, tmp_path):
    script = f"(setsid sleep 60 & echo $! > daemon); exec {WEB.format(port='$1')}"
    (tmp_path / "serve.sh").write_text(script)
    source = """
        from envusers.core.settings import Settings
        from envusers.servers.server import open_server
        server = open_server(Settings(server_command="sh serve.sh {port}"), None)
        print(*server.pids)
        input()
    """
    owner = start(source, cwd=tmp_path)
    tree = psutil.Process(owner.pid).children(recursive=True)
    assert {int(owner.ready), int((tmp_path / "daemon").read_text())} < {process.pid for process in tree}
    owner.kill()
    wait_for(lambda: not any(map(alive, tree)))


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity") or os.cpu_count() < 2, reason="needs Linux and two cores")
def test_each_given_pid_is_watched_and_affinity_is_a_cpu_limit(start):
    source = "import socket; s = socket.create_server(('127.0.0.1', 0)); print(s.getsockname()[1]); input()"
    core = str(min(os.sched_getaffinity(0)))
    proxy, *behind = (start(source, launcher=("taskset", "-c", core)) for _ in range(3))
    with open_server(Settings(server_pid=[each.pid for each in behind]), f"127.0.0.1:{proxy.ready}") as server:
        sample = server.sample()
    assert [each.name for each in sample.replicas] == [f"127.0.0.1:{each.ready}" for each in behind]
    assert (sample.processes, sample.cpu_limit_cores) == (2, 1)


@pytest.mark.parametrize(
    ("options", "host", "message"),
    [
        ({"server_command": "sh -c 'echo no licence; exit 7' {port}"}, None, "exit code 7.*no licence"),
        ({"server_command": "sleep {port}", "server_timeout": 0.2}, None, "did not listen at .* within 0.2 s"),
        ({"server_command": "cd x && serve {port}"}, None, "without a shell"),
        ({"server_command": "KEY=value serve {port}"}, None, "no program 'KEY'"),
        ({"server_command": "sh 'open"}, None, "no closing quotation"),
        ({"server_command": "sh"}, None, "where will the server listen"),
        ({"server_command": WEB}, "127.0.0.1:1", "must be in both"),
        ({"server_command": "sh", "replicas": 2}, "127.0.0.1:1", "a port of its own"),
        ({}, f"127.0.0.1:{free_port()}", "cannot reach"),
    ],
    ids=range(9),
)
def test_a_server_that_cannot_be_opened_is_explained(options, host, message):
    with pytest.raises(SetupError, match=message):
        open_server(Settings(**options), host)


def test_a_value_stays_within_its_word():
    assert filled_in(["--n={n}", "{port}", "${n}"], {"n": "1; rm {port}"}) == ["--n=1; rm {port}", "{port}", "${n}"]


def test_a_new_worker_under_the_same_parent_is_a_restart(start):
    source = """
        import os, signal, socket
        listener = socket.create_server(("127.0.0.1", 0))
        while True:
            if not (worker := os.fork()):
                signal.pause()
            print(listener.getsockname()[1], worker)
            os.wait()
    """
    parent = start(source)
    port, worker = map(int, parent.ready.split())
    with open_server(Settings(server_pid=parent.pid), f"127.0.0.1:{port}") as server:
        assert server.replaced() == []
        psutil.Process(worker).kill()
        parent.stdout.readline()
        assert server.replaced() == [f"127.0.0.1:{port}"]
