"""`envusers init`: a locustfile for a server's tools."""

import argparse
import os
import random
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import orjson

from envusers.core.errors import EnvFailure, SetupError
from envusers.core.records import describe_failure
from envusers.core.secrets import secrets_in, worth_hiding
from envusers.core.settings import Settings
from envusers.core.text import counted, one_line
from envusers.harness.master.setup import read_files
from envusers.protocols.detect import DETECT_S, REPLY_S, detect, suggest_reset_data
from envusers.protocols.openenv.replies import inspect_schema
from envusers.protocols.visit import visit
from envusers.studies.check.judge import Protocol, answer
from envusers.transport.address import parse_address
from envusers.transport.target import Target
from envusers.workload.actions import Tool, ToolPicker

_MOST_TASKS = 12
_TOOLS_CONSIDERED = 100
_LONGEST_CALL = 400
_LONGEST_RESET_DATA = 2000


def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)
    path = Path(options.file)
    if path.suffix != ".py":
        raise SetupError(f"a locustfile's name ends in .py, and {options.file!r} does not")
    if os.path.lexists(path):
        raise _exists(path)
    settings = Settings.from_options(vars(options))
    files = read_files(settings)
    target = Target(parse_address(options.host), settings, files.ca_pem)
    target.reach()
    rows = files.inputs.reset_rows or []
    secrets = worth_hiding([*target.secrets, *secrets_in(rows)])
    try:
        found = detect(target, settings.connect_timeout)
        if found.protocol is None:
            raise SetupError(" ".join(answer({"protocol": None, "seen": found.seen})))
        tools, rows = _explore(found.protocol, target, rows)
    except SetupError as error:
        raise SetupError(one_line(str(error), 2000, secrets)) from None
    # What is secret or long stays on the command line.
    embeds = not any(secrets_in(rows)) and len(_literal(rows)) <= _LONGEST_RESET_DATA
    host = None if target.address.query else target.name
    _create(path, write_locustfile(found.protocol, host, rows if embeds else [], tools, secrets))
    print(f"Wrote {path} for {found.protocol.title}" + (f", with {counted(len(tools), 'tool')}." if tools else "."))
    again = ["--host"] * (host is None) + ["--reset-data"] * (not embeds) + ["--ca-file"] * bool(options.ca_file)
    if again:
        print(f"The file does not hold {' and '.join(again)}: give {'them' if again[1:] else 'it'} to each run.")
    print(f"Try it: envusers run {shlex.quote(os.path.join('.', path))} -u 1 --think-max 1")
    return 0


def _explore(protocol: Protocol, target: Target, rows: list[dict[str, Any]]) -> tuple[list[Tool], list[dict[str, Any]]]:
    """The tools, and reset data with which they can be listed. No tool is called."""
    if protocol.key == "vector":
        return [], rows
    if protocol.key != "mcp":
        target.facts = inspect_schema(target)
    timeout_s = target.settings.client_timeout
    try:
        with visit(protocol, target, timeout_s) as session:
            session.call(session.client.reset, rows[0] if rows else {})
            return session.call(session.client.list_tools) or [], rows
    except EnvFailure as failure:
        lacks_data = failure.kind in ("reset_failed", "server_error") and not rows
        if lacks_data and "scenario" in str(failure.detail).lower():
            data = suggest_reset_data(protocol, target, timeout_s)
            if data is not None:
                return _explore(protocol, target, [data])
        hint = "if its reset needs arguments, give --reset-data" if lacks_data else "see `envusers check`"
        raise SetupError(f"the server's tools cannot be listed: {describe_failure(failure)}; {hint}") from None


def write_locustfile(
    protocol: Protocol, host: str | None, rows: list[dict[str, Any]], tools: Sequence[Tool], secrets: Sequence[str] = ()
) -> str:
    """The source text. Whatever the server chose appears only in string literals and in sanitised method names."""
    lines = [
        f'"""Episodes for a server that speaks {protocol.title}. One task is one turn."""',
        "",
        f"from envusers import {protocol.user_class}, task, uniform",
        "",
        "",
        f"class Agent({protocol.user_class}):",
        *([f"    host = {_literal(host)}"] if host else []),
        "    turns = (3, 20)",
        "    wait_time = uniform(1, 20)  # Seconds of thinking before each turn.",
        *([f"    reset_data = {_literal(rows)}"] if rows else []),
    ]
    calls = [(name, call) for name, call in _calls(tools) if not any(secret in call for secret in secrets)][
        :_MOST_TASKS
    ]
    if calls:
        lines += ["", "    # The arguments were generated from the tools' schemas: put in realistic ones."]
    methods: set[str] = set()
    for name, call in calls:
        method = "call_" + (re.sub(r"[^a-z0-9]+", "_", name.lower())[:40].strip("_") or "tool")
        while method in methods:
            method += "_"
        methods.add(method)
        lines += ["", "    @task", f"    def {method}(self):", f"        self.env.call_tool({call})"]
    if not calls or len(calls) < sum(tool.name not in ("done", "verify") for tool in tools):
        what = (
            f"Any of the {len(tools):,} tools" if tools else "A generated action; self.env.step({...}) sends your own"
        )
        lines += ["", "    @task", "    def act(self):", f"        self.env.act()  # {what}."]
    return "\n".join(lines) + "\n"


def _calls(tools: Sequence[Tool]) -> Iterator[tuple[str, str]]:
    """Names with the arguments of their `call_tool`, where those are short enough to read."""
    for tool in tools[:_TOOLS_CONSIDERED]:
        try:
            name, arguments = ToolPicker([tool], Settings(), seed=0).pick(random.Random(0), False)
            # Through JSON, so that nothing is left that has no literal.
            call = f"{_literal(name)}, {_literal(orjson.loads(orjson.dumps(arguments)))}"
        except (EnvFailure, TypeError):
            continue
        if len(call) <= _LONGEST_CALL:
            yield name, call.removesuffix(", {}")


def _literal(value: object) -> str:
    """As `repr`, with double quotes where they are safe."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    text = repr(value)
    return f'"{text[1:-1]}"' if isinstance(value, str) and '"' not in value and "'" not in value else text


def _create(path: Path, source: str) -> None:
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(source)
    except FileExistsError:
        raise _exists(path) from None
    except OSError as error:
        raise SetupError(f"cannot write {path} ({error.strerror}): name another file") from None


def _exists(path: Path) -> SetupError:
    return SetupError(f"{path} exists and is never overwritten: name another file, as in `envusers init other.py`")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="envusers init",
        description=f"Write a short locustfile for a server, with a task for each of its first {_MOST_TASKS} tools. "
        "It opens a session and lists the tools, but calls none.",
    )
    add = parser.add_argument
    add("file", nargs="?", default="locustfile.py", metavar="FILE", help="Never overwritten (locustfile.py).")
    add("-H", "--host", "--url", required=True, metavar="URL", help="The server.")
    add("--reset-data", metavar="DATA", help="Reset arguments: JSON, or a JSON, JSONL or CSV file.")
    add("--ca-file", metavar="FILE", help="PEM certificates to trust in place of the system's.")
    add("--client-timeout", default=REPLY_S, metavar="SECONDS", help="Deadline for one reply (%(default)g).")
    add("--connect-timeout", default=DETECT_S, metavar="SECONDS", help="Deadline while detecting (%(default)g).")
    return parser
