"""Finds the server's tool for a call that an agent logged under a name of its own."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace

from envusers.inputs.rollouts.episodes import LoggedCall

_SHELL = "bash"
_SHELL_TOOLS = {
    "bash_command": "keystrokes",
    "swe_agent_action": "raw_action",
    "execute_bash": "command",
    "terminal": "command",
    "run": "command",
    "Bash": "command",
}
"""The shell tools of Harbor's agents, OpenHands and Claude Code, each with the argument that holds the command."""
_AGENTS_OWN = ("mark_task_complete", "finish", "think")
"""Agents answer these themselves."""
_NO_COMMAND = re.compile(r"\s*|C-[a-z]")
"""At a terminal, an agent also just waits, or presses a key such as Ctrl-C."""
_SEPARATOR = re.compile(r"__|[_./:-]")


class ServerTools:
    def __init__(self, listed: Collection[str], accepted: Iterable[str]) -> None:
        """`listed` are the server's tools, and `accepted` the logged names that were not answered with an error.

        A prefix such as `mcp__shop__` is plainly a client's. One such as `shop_` could be part of the name of another
        tool, so it counts only if a call with it was accepted, and no call without a prefix was.
        """
        self._listed = listed
        names = set(accepted)
        self._prefixes = {self._prefix_of(name) for name in names} if names.isdisjoint(listed) else set()

    def name_for(self, name: str) -> str | None:
        """Return the name to call, which is `name` itself if no tool fits, or None if the call is not for a server."""
        if name in self._listed or not self._listed:
            return name
        if name in _SHELL_TOOLS and _SHELL in self._listed:
            return _SHELL
        prefix = self._prefix_of(name)
        if prefix and (prefix.endswith(("__", ".", "/", ":")) or prefix in self._prefixes):
            return name.removeprefix(prefix)
        return None if name in _AGENTS_OWN else name

    def call_for(self, call: LoggedCall) -> LoggedCall | None:
        if call.name is None or (name := self.name_for(call.name)) == call.name:
            return call
        if name == _SHELL and call.name in _SHELL_TOOLS:
            command = str((call.arguments or {}).get(_SHELL_TOOLS[call.name], "")).removesuffix("\n")
            if _NO_COMMAND.fullmatch(command) or (call.arguments or {}).get("is_input") in (True, "true"):
                return None
            # The logged result is the agent's own view of its terminal.
            return replace(call, name=name, arguments={"command": command}, result_digest=None)
        return None if name is None else replace(call, name=name)

    def _prefix_of(self, name: str) -> str:
        """Return the shortest prefix without which `name` is a listed tool, or else nothing."""
        return next((name[: at.end()] for at in _SEPARATOR.finditer(name) if name[at.end() :] in self._listed), "")
