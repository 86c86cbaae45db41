"""Reads an experiment's `server` key."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from envusers.core.units import parse_quantity
from envusers.servers.commands import PORT, check_program, split_command
from envusers.suite.yaml_tree import Node


@dataclass(frozen=True)
class ServerKey:
    command: str
    timeout_s: float | None

    def arguments(self) -> list[str]:
        timeout = [f"--server-timeout={self.timeout_s}"] if self.timeout_s else []
        return [f"--server-command={self.command}", *timeout]


def read_server(node: Node, folder: Path) -> ServerKey:
    """Read a command, or a mapping of `command` and `timeout`. Raises SetupError."""
    fields = node.fields("server", ("command", "timeout")) if isinstance(node.value, dict) else {"command": node}
    command = fields.get("command", Node([], node.place))
    try:
        timeout_s = parse_quantity(fields["timeout"].text("timeout"), "s") if "timeout" in fields else None
        if timeout_s is not None and timeout_s <= 0:
            raise ValueError("the timeout must be above 0")
        if isinstance(command.value, str):
            words = split_command(command.text("server"))
        else:
            words = [PORT if _is_bare_port(item) else item.text("each word of a command") for item in command.items()]
        check_program(words, folder)
    except ValueError as error:
        raise command.mistake(f"server: {error}") from None
    return ServerKey(shlex.join(words), timeout_s)


def _is_bare_port(item: Node) -> bool:
    """Without quotes, YAML reads the placeholder as a mapping."""
    return isinstance(item.value, dict) and list(item.value) == ["port"]
