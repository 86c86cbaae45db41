"""In this folder, `cli.run` plays a study in the test's own process and forks its runs, which halves their cost."""

import contextlib
import io
import os
import subprocess
import time
from types import SimpleNamespace

import pytest
from running import Commands
from warm import WarmRun

from envusers.cli.main import main
from envusers.launch import child

STUDIES = ("check", "capacity", "soak", "integrity", "sweep", "preflight")


class WarmChild(WarmRun):
    def __init__(self, arguments, *, stdout, env, cwd, **_):
        super().__init__(arguments, cwd or os.getcwd(), env, stdout.name)

    def wait(self, timeout_s=60):
        deadline = time.monotonic() + timeout_s
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(self.args, timeout_s)
            time.sleep(0.02)


class StudyCommands(Commands):
    played = 0

    def run(self, *arguments, env=None, command="run", **options):
        """To test a study's own process, use `start` or `command`, or give any `env`."""
        if command not in STUDIES or env is not None:
            return super().run(*arguments, env=env, command=command, **options)
        self.played += 1
        out, output = self.folder / f"study{self.played}", io.StringIO()
        with contextlib.chdir(self.folder), contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            code = main([command, *map(str, arguments), "--out", str(out)])
        print(output.getvalue())
        return SimpleNamespace(code=code, output=output.getvalue(), out=out)


@pytest.fixture(autouse=True)
def warm_runs(monkeypatch):
    monkeypatch.setenv("LOCUST_MAX_LAG_MS", "0")
    monkeypatch.setattr(child, "locust_command", list)
    monkeypatch.setattr(child, "subprocess", SimpleNamespace(**{**vars(subprocess), "Popen": WarmChild}))


@pytest.fixture
def cli(tmp_path):
    commands = StudyCommands(tmp_path)
    yield commands
    commands.close()
