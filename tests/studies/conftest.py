"""In this folder, `cli.run` plays a study in the test's own process."""

import contextlib
import io
import json
from types import SimpleNamespace

import pytest
from running import ROOT, Commands

from envusers.cli.main import main

STUDIES = [path.parent.name for path in ROOT.glob("envusers/studies/*/study.py")]


def assert_has_released_keys(path):
    """Compare a study's file, and the first row of each of its lists, with one that the last release wrote."""
    for stored in ROOT.glob(f"tests/release/studies/*/{path.name}") if path.exists() else ():
        old, new = json.loads(stored.read_text()), json.loads(path.read_text())
        if ("replay" in old) == bool(new.get("replay")):
            assert old.keys() - new.keys() == set()
            for key, rows in old.items():
                if rows and new[key] and isinstance(rows, list) and isinstance(rows[0], dict) and key != "cells":
                    assert rows[0].keys() - new[key][0].keys() == set(), key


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
        assert_has_released_keys(out / f"{command}.json")
        return SimpleNamespace(code=code, output=output.getvalue(), out=out)


@pytest.fixture(autouse=True)
def unjudged_lag(monkeypatch):
    monkeypatch.setenv("LOCUST_MAX_LAG_MS", "0")


@pytest.fixture
def cli(tmp_path):
    commands = StudyCommands(tmp_path)
    yield commands
    commands.close()
