"""The release's commands, options, variables, shell examples and suite files are still accepted."""

import contextlib
import functools
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import yaml

from envusers.cli.main import main

HERE = Path(__file__).parent
RELEASED = yaml.safe_load((HERE / "data/commands.yaml").read_text())
LINES = (HERE / "examples/commands.txt").read_text().splitlines()
EXAMPLES = [shlex.split(line)[1:] for line in LINES if not line.startswith("#")]
OPTION = re.compile(r"(?<![\w-])--?[a-zA-Z][\w-]*")
PASS_ON_RUN_OPTIONS = ("check", "capacity", "soak", "integrity", "sweep")


@functools.cache
def help_of(command):
    # A wide terminal keeps argparse from breaking a line inside the name of an option or a choice.
    with mock.patch.dict(os.environ, COLUMNS="10000"), contextlib.redirect_stdout(io.StringIO()) as output:
        with pytest.raises(SystemExit, match=r"^0$"):
            sys.exit(int(main([command, "--help"])))
        return output.getvalue()


def options_of(command):
    """For each spelling in the help: all spellings of that option, whether it takes a value, and its entry's words."""
    options = {}
    for usage, description in re.findall(r"^  (-\S+(?: \S+)*)(.*(?:\n {3,}.*)*)", help_of(command), re.M):
        spellings = [part.split()[0] for part in re.split(r", (?=-)", usage)]
        takes_value = usage != ", ".join(spellings)
        words = set(re.findall(r"[\w-]+", usage + description))
        options |= dict.fromkeys(spellings, (set(spellings), takes_value, words))
    return options


@pytest.mark.parametrize("command", RELEASED["options"])
def test_a_command_has_its_options_with_their_spellings_and_choices(command):
    current = options_of(command)
    for option in RELEASED["options"][command]:
        names, _, value = option.partition("=")
        assert names.split()[0] in current, option
        spellings, takes_value, words = current[names.split()[0]]
        assert spellings >= set(names.split()) and takes_value == bool(value), option
        assert "|" not in value or words >= set(value.split("|")), option
    assert set(re.findall(r"[\w-]+", help_of(command))) >= set(RELEASED["also_named_in_help"].get(command, ()))


@pytest.mark.parametrize("words", [words for words in EXAMPLES if words[0] != "run"], ids=" ".join)
def test_the_options_of_a_shell_example_exist(words):
    command, *arguments = words
    known = {*options_of(command), *(options_of("run") if command in PASS_ON_RUN_OPTIONS else ())}
    if any(argument.startswith("--fixture") for argument in arguments):
        known |= set(options_of("serve"))
    assert set(OPTION.findall(" ".join(arguments))) <= known


def test_locust_accepts_the_run_examples_and_each_variable_sets_its_option(tmp_path):
    variables = RELEASED["variables"]
    names = {variable: variable.replace("LOCUST", "-", 1).replace("_", "-").lower() for variable in variables}
    options = [names[each] if value == "true" else f"{names[each]}={value}" for each, value in variables.items()]
    cases = [([], {}), (options, {}), ([], variables)]
    for _, *words in (words for words in EXAMPLES if words[0] == "run"):
        # `envusers run` itself takes the locustfile and --web, and gives the rest to Locust.
        arguments = words if words[0].startswith("-") else words[1:]
        cases.append(([word for word in arguments if word != "--web"], {}))

    command = [sys.executable, HERE / "programs/parse_run_options.py", json.dumps(cases)]
    defaults, by_option, by_variable, *_ = json.loads(subprocess.check_output(command, cwd=tmp_path))
    assert by_variable == by_option
    assert sum(by_variable[name] != defaults[name] for name in defaults) >= len(variables)


def test_the_suite_files_still_load(tmp_path, monkeypatch, capsys):
    folder = Path(shutil.copytree(HERE / "examples/suites", tmp_path / "suites"))
    # One example names a locustfile and a server program of the reader's. Listing never starts the program.
    shutil.copy(HERE / "examples/readme_shopper.py", folder / "agent.py")
    (tmp_path / "uvicorn").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert sorted(path.name for path in folder.glob("*.yaml")) == sorted(RELEASED["experiments"])
    for name, experiments in RELEASED["experiments"].items():
        assert main(["suite", str(folder / name), "--list"]) == 0
        listing = capsys.readouterr().out
        assert [experiment for experiment in experiments if experiment not in listing] == []
