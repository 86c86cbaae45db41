"""A Python program that was written against the release still finds every name that it could use."""

import inspect
import json
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import yaml

HERE = Path(__file__).parent
RELEASED = yaml.safe_load((HERE / "data/python_names.yaml").read_text())
REQUIRED = repr(inspect.Parameter.empty)


def accepts_released_calls(parameters, released_text):
    """Released parameters keep their names, positions and defaults, and each new parameter is optional."""
    current = {name: (position, kind, default) for position, (name, kind, default) in enumerate(parameters)}
    for position, old in enumerate(inspect.signature(eval(f"lambda {released_text}: None")).parameters.values()):
        new_position, kind, default = current.pop(old.name, (None, None, None))
        same_place = (new_position, kind) == (position, "POSITIONAL_OR_KEYWORD")
        by_keyword = old.kind is old.KEYWORD_ONLY and kind in ("KEYWORD_ONLY", "POSITIONAL_OR_KEYWORD")
        if not (same_place or by_keyword) or repr(old.default) not in (REQUIRED, default):
            return False
    return all(default != REQUIRED or kind.startswith("VAR_") for _, kind, default in current.values())


def test_every_released_name_is_there_and_importing_the_package_loads_no_locust(tmp_path):
    names = [f"envusers:{name}" for name in RELEASED["exported"]]
    names += [name for section in ("parameters", "bases", "defaults", "others") for name in RELEASED[section]]
    command = [sys.executable, HERE / "programs/describe_names.py", *names]
    package = json.loads(subprocess.check_output(command, cwd=tmp_path))
    found = package["names"]

    assert package["loaded"] == []
    assert set(RELEASED["exported"]) <= set(package["all"]) & set(package["dir"])
    assert [name for name in names if found[name] is None] == []
    assert [name for name, base in RELEASED["bases"].items() if base not in found[name]["bases"]] == []
    assert {name: found[name]["repr"] for name in RELEASED["defaults"]} == RELEASED["defaults"]
    parameters = RELEASED["parameters"].items()
    assert [name for name, text in parameters if not accepts_released_calls(found[name]["parameters"], text)] == []


@pytest.mark.parametrize(("module", "option"), [("envusers", "--version"), ("envusers.server_fixture", "--help")])
def test_the_modules_run_as_programs(cli, module, option):
    process = cli.spawn(sys.executable, "-m", module, option).wait()
    assert process.code == 0 and process.output


def test_the_command_is_installed():
    assert metadata.entry_points(group="console_scripts")["envusers"].value == "envusers.cli.main:main"
