"""The functions under pytest, in a process that has imported `requests`."""

import asyncio
import socket
import sys

import pytest
import requests  # noqa: F401
from servers import serve

import envusers

QUICK = {"think_max": 0, "max_turns": 3, "max_lag_ms": 0}
WITH_AN_OPTION = """
from locust import events
from envusers import OpenEnvUser, task

events.init_command_line_parser.add_listener(lambda parser: parser.add_argument("--shopper"))

class Shopper(OpenEnvUser):
    @task
    def look(self):
        self.episode.labels["shopper"] = self.environment.parsed_options.shopper
        self.env.act()
"""


def test_runs_in_threads_of_an_asyncio_loop_keep_apart_and_never_patch_the_caller(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shop.py").write_text(WITH_AN_OPTION)
    lines = []

    async def both(host):
        return await asyncio.gather(
            asyncio.to_thread(envusers.run, "shop.py", host=host, users=2, shopper="ada", progress=False, **QUICK),
            asyncio.to_thread(envusers.run, host=host, thresholds=["reset.p95<0ms"], progress=lines.append, **QUICK),
            asyncio.to_thread(pytest.raises, envusers.SetupError, envusers.soak, wavs=3),
        )

    with serve() as server:
        passed, failed, misspelt = asyncio.run(both(server.url))
        assert server.stats()["total_sessions"] == 0
    passed.assert_passed()
    assert [episode["labels"] for episode in passed.episodes()] == [{"shopper": "ada"}] * 2
    with pytest.raises(AssertionError, match=r"reset\.p95<0ms"):
        failed.assert_passed()
    assert f"Detected OpenEnv over WebSocket at {server.url}." in lines
    assert sorted(tmp_path.glob("runs/*")) == sorted([passed.directory, failed.directory])
    assert str(misspelt.value) == "unknown keyword 'wavs'; did you mean 'waves'?"
    assert "locust" not in sys.modules and socket.socket.__module__ == "socket"


def test_a_run_that_cannot_start_raises_and_frees_its_directory(tmp_path):
    (tmp_path / "broken.py").write_text("import os\nimport no_such_module\n")
    with pytest.raises(envusers.SetupError, match=r"broken\.py cannot be loaded: line 2 raised ModuleNotFoundError"):
        envusers.run(tmp_path / "broken.py", out=tmp_path / "out", progress=False)
    assert not (tmp_path / "out").exists()
