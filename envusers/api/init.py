"""Writes a locustfile for a server. This is the work of `envusers init`."""

import os
import random
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from envusers.api.init_rest import GUESS, write_rest_locustfile
from envusers.api.python_source import literal, user_attributes
from envusers.core.errors import EnvFailure, SetupError
from envusers.core.secrets import secrets_in, worth_hiding
from envusers.core.settings import Settings
from envusers.core.text import counted, one_line
from envusers.inputs.option_files import read_files
from envusers.protocols.descriptor import Protocol
from envusers.protocols.detect import Detector, explain_unknown, in_words
from envusers.protocols.lone_session import lone_session
from envusers.protocols.mcp import MCP
from envusers.protocols.registry import protocols
from envusers.transport.address import parse_address
from envusers.transport.target import Target
from envusers.workload.actions import Tool, ToolPicker

MOST_TASKS = 12
_TOOLS_CONSIDERED = 100
_LONGEST_CALL = 400
_LONGEST_RESET_DATA = 2000


class Written(NamedTuple):
    subject: str
    """What the file plays, such as "MCP, with 3 tools"."""
    guesses: int
    left_out: list[str]
    """The options that the file does not hold, because they are secret or long, or name another file."""


def create_locustfile(path: Path, host: str, settings: Settings) -> Written:
    """Find the server's protocol and tools, and write a new file that calls them. Raises SetupError."""
    if path.suffix != ".py":
        raise SetupError(f"a locustfile's name ends in .py, and {str(path)!r} does not")
    if os.path.lexists(path):
        raise _exists(path)
    files = read_files(settings)
    target = Target(parse_address(host), settings, files.ca_pem)
    target.reach()
    rows = files.inputs.reset_rows or []
    secrets = worth_hiding([*target.secrets, *secrets_in(rows)])
    try:
        detector = Detector(target, settings.connect_timeout)
        routes = detector.own_routes()
        # MCP is recognised by a POST to the host itself, which a REST API could take for a call.
        if protocol := detector.detect(each for each in protocols().values() if not (routes and each is MCP)):
            if protocol.user is None:
                raise SetupError(
                    f"no file can be written for {protocol.title}: start from a copy of {protocol.locustfile}"
                )
            target.facts = protocol.client.inspect(target)
            # A reset on a server with a fixed pool of envs could disturb one that is in use.
            tools, rows = ([], rows) if protocol.batched else _list_tools(protocol, target, rows)
        elif routes is None:
            raise SetupError(" ".join(explain_unknown(detector.seen)))
    except SetupError as error:
        raise SetupError(one_line(str(error), 2000, secrets)) from None
    left_out = {
        "--host": bool(target.address.query),
        "--reset-data": any(secrets_in(rows)) or len(literal(rows)) > _LONGEST_RESET_DATA,
        "--ca-file": bool(settings.ca_file),
    }
    shown_host, shown_rows = None if left_out["--host"] else target.name, [] if left_out["--reset-data"] else rows
    if protocol is not None:
        source = write_locustfile(protocol, shown_host, shown_rows, tools, secrets)
        subject, guesses = protocol.title + f", with {counted(len(tools), 'tool')}" * bool(tools), 0
    else:
        assert routes is not None
        source = write_rest_locustfile(routes, shown_host, shown_rows)
        if any(secret in source for secret in secrets):
            raise SetupError("the server's /openapi.json holds one of your credentials, so no file was written")
        used = ", ".join(str(route) for route in (routes.create, routes.reset, routes.step, routes.close) if route)
        subject, guesses = f"the server's own REST API: {used}", source.count(GUESS)
    _create(path, source)
    return Written(subject, guesses, [option for option in left_out if left_out[option]])


def _list_tools(
    protocol: Protocol, target: Target, rows: list[dict[str, Any]]
) -> tuple[list[Tool], list[dict[str, Any]]]:
    """Return the tools, and reset data with which they can be listed. No tool is called."""
    timeout_s = target.settings.client_timeout
    try:
        with lone_session(protocol.client, target, timeout_s) as session:
            session.call(session.client.reset, rows[0] if rows else {})
            return session.call(session.client.list_tools) or [], rows
    except EnvFailure as failure:
        lacks_data = failure.kind in ("reset_failed", "server_error") and not rows
        example = None
        if lacks_data:
            with suppress(EnvFailure), lone_session(protocol.client, target, timeout_s) as session:
                example = session.call(session.client.example_reset_data)
        if example is not None:
            return _list_tools(protocol, target, [example])
        hint = "if its reset needs arguments, give --reset-data" if lacks_data else "see `envusers check`"
        raise SetupError(f"the server's tools cannot be listed: {in_words(failure)}; {hint}") from None


def write_locustfile(
    protocol: Protocol, host: str | None, rows: list[dict[str, Any]], tools: Sequence[Tool], secrets: Sequence[str] = ()
) -> str:
    """Return the source. Text from the server appears only in string literals and in cleaned method names."""
    user = protocol.user
    lines = [
        f'"""Episodes for a server that speaks {protocol.title}. One task is one turn."""',
        "",
        f"from envusers import {user}, task, uniform",
        "",
        "",
        f"class Agent({user}):",
        *user_attributes(host, rows),
    ]
    calls = [(name, call) for name, call in _calls(tools) if not any(secret in call for secret in secrets)][:MOST_TASKS]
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
    """Yield each tool's name and the arguments of its `call_tool`, unless those are too long to read."""
    for tool in tools[:_TOOLS_CONSIDERED]:
        try:
            name, arguments = ToolPicker([tool], Settings(), seed=0).pick(random.Random(0), False)
            # Passing the value through JSON leaves only values that have a Python literal.
            call = f"{literal(name)}, {literal(orjson.loads(orjson.dumps(arguments)))}"
        except (EnvFailure, TypeError):
            continue
        if len(call) <= _LONGEST_CALL:
            yield name, call.removesuffix(", {}")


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
