"""`--stacks` on a real OpenEnv server that has one slow line."""

from pathlib import Path

import pytest
from interop.test_real_servers import real
from running import FAST

SERVER = Path(__file__).with_name("real_slow_openenv_server.py")


@pytest.mark.parametrize(("fault", "state"), [("lock", "waiting"), ("blocking", "blocking_loop"), ("hot", "computing")])
def test_the_planted_line_is_named(cli, fault, state):
    [planted] = [n for n, text in enumerate(SERVER.read_text().splitlines(), 1) if f"planted: {fault}" in text]
    with real("ENVUSERS_OPENENV_PYTHON", SERVER.name, fault, "{port}") as host:
        run = cli.run("--host", host, "-u", 8, "-t", 3, *FAST, "--stacks")
    top = run.summary["server"]["hot_lines"][0]
    assert (Path(top["file"]).name, top["line"], top["state"]) == (SERVER.name, planted, state)
    assert top["share"] > 0.5
    assert f"{SERVER.name}:{planted} in" in " ".join(run.output.split())
    assert f'<span class="{state}" style=' in (run.out / "report.html").read_text()
    assert not [path for path in run.out.iterdir() if b"never-recorded" in path.read_bytes()]


def test_a_frozen_server_fails_with_the_line_where_it_waits(cli):
    actions = '[{"wait_seconds": 0}, {"wait_seconds": 0}, {"wait_seconds": 17}]'
    with real("ENVUSERS_OPENENV_PYTHON", "real_blocking_server.py", "{port}") as host:
        run = cli.run("--host", host, "-t", 6, *FAST, "--action", actions)
    found = run.summary["findings"][0]
    assert (run.code, found["code"], found["data"]["turns"]) == (1, "server_frozen", 2)
    assert "real_blocking_server.py:13 in" in found["message"]
