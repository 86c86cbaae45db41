"""Starts an experiment's server, waits until it listens, and stops it with its whole process group."""

import contextlib
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from envusers.core.errors import SetupError
from envusers.core.units import parse_quantity
from envusers.suite.yaml_tree import Node
from envusers.transport.address import Address

PORT = "{port}"
SERVER_LOG = "server.log"

_START_S = 60.0
_STOP_S = 10.0
_POLL_S = 0.05
_SHELL_WORDS = frozenset(("&&", "||", "|", ";", "&", ">", ">>", "<", "2>&1"))


@dataclass(frozen=True)
class Server:
    command: tuple[str, ...]
    timeout_s: float

    @property
    def takes_port(self) -> bool:
        return any(PORT in word for word in self.command)


def read_server(node: Node, folder: Path) -> Server:
    """Read a command, or a mapping of `command` and `timeout`. Raises SetupError."""
    if sys.platform == "win32":
        raise node.mistake("'server' needs a POSIX system: start the server yourself, and give 'host' under 'options'")
    fields = node.fields("server", ("command", "timeout")) if isinstance(node.value, dict) else {"command": node}
    command = fields.get("command", Node([], node.place))
    try:
        timeout_s = parse_quantity(fields["timeout"].text("timeout"), "s") if "timeout" in fields else _START_S
        words = shlex.split(command.text("server")) if isinstance(command.value, str) else None
    except ValueError as error:
        raise node.mistake(f"server: {error}") from None
    if words is None:
        words = [PORT if _is_bare_port(item) else item.text("each word of a command") for item in command.items()]
    elif operators := _SHELL_WORDS.intersection(words):
        raise command.mistake(
            f"the server command runs without a shell, so {min(operators)} has no effect: use a script"
        )
    if not words or timeout_s <= 0:
        raise command.mistake("server needs a command, as in 'uvicorn app:app --port {port}', and a timeout above 0")
    with contextlib.chdir(folder):
        if shutil.which(words[0], path=_search_path()) is None:
            hint = "set variables with env NAME=VALUE" if "=" in words[0] else "give its path from the suite's folder"
            raise command.mistake(f"there is no program {words[0].partition('=')[0]!r} to run: {hint}")
    return Server(tuple(words), timeout_s)


@contextlib.contextmanager
def running(
    server: Server, port: int, address: Address, folder: Path, log: Path
) -> Iterator["subprocess.Popen[bytes]"]:
    """Yields once `address` accepts connections. Raises SetupError if it does not."""
    if _accepts(address):
        raise SetupError(f"something else already listens at {address}: stop it, or use {PORT} in the server command")
    try:
        with log.open("wb") as output:
            process = subprocess.Popen(
                [word.replace(PORT, str(port)) for word in server.command],
                cwd=folder,
                env={**os.environ, "PATH": _search_path(), "PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
    except OSError as error:
        raise SetupError(f"the server command cannot be run ({error.strerror})") from None
    try:
        deadline = time.monotonic() + server.timeout_s
        while not _accepts(address):
            if process.poll() is not None:
                raise SetupError(f"the server exited with code {process.returncode} before it listened: see {log}")
            if time.monotonic() > deadline:
                raise SetupError(
                    f"the server did not listen at {address} within {server.timeout_s:g} s: see {log}, "
                    "or raise its 'timeout'"
                )
            time.sleep(_POLL_S)
        yield process
    finally:
        _stop(process)


def _is_bare_port(item: Node) -> bool:
    """Without quotes, YAML reads the placeholder as a mapping."""
    return isinstance(item.value, dict) and list(item.value) == ["port"]


def _search_path() -> str:
    """Add our scripts' folder to PATH, so that `envusers serve` works in an environment that is not activated."""
    return os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])


def _accepts(address: Address) -> bool:
    try:
        socket.create_connection((address.hostname, address.port), timeout=1).close()
    except OSError:
        return False
    return True


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """Stop the whole process group and wait for it, because a wrapper script exits before its children do."""
    deadline = time.monotonic() + _STOP_S
    try:
        _signal_group(process.pid, signal.SIGTERM)
        while _has_processes(process.pid) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
    finally:
        _signal_group(process.pid, signal.SIGKILL)
        process.wait()


def _signal_group(group: int, number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


def _has_processes(group: int) -> bool:
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(pid) == group and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                return True
    return False
