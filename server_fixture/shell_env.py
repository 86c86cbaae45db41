"""One SWE-ReX session: an imitated shell, with the timing and the errors of the real one."""

import time
from typing import NamedTuple

import orjson

from .faults import EnvError
from .sandboxed_env import SandboxedEnv
from .sandboxes import CHILD_TIMEOUT_S
from .validation import Json

TIMED_OUT = "swerex.exceptions.CommandTimeoutError"


class RemoteError(Exception):
    """The real server would raise the exception that ``class_path`` names, and pass it on to the client."""

    def __init__(self, class_path: str, message: str) -> None:
        super().__init__(message)
        self.class_path = class_path


class CommandResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str
    output: str
    """This is stdout and stderr together, in the order in which they were written."""
    sleep_s: float
    exited: bool
    syntax_error: bool


class ShellEnv(SandboxedEnv):
    _started = False
    _exited = False
    _busy_until = 0.0
    _late_output = ""

    async def set_up(self) -> None:
        await super().set_up()
        self._started = True

    async def run(self, line: str, files: Json, timeout_s: float | None) -> CommandResult:
        """Run a command line. Raises RemoteError or EnvError.

        A command that times out keeps running. The next one waits for it, and gets its output too.
        """
        self.require_shell()
        self.count_turn()
        try:
            exit_code, text = await self._run_in_sandbox(line, files, start=True)
        except TimeoutError:
            raise EnvError(f"the shell did not answer within {CHILD_TIMEOUT_S} s") from None
        result = CommandResult(exit_code, **orjson.loads(text))
        if result.syntax_error:
            self.worker.counts.add("agent_errors")
            raise RemoteError("swerex.exceptions.BashIncorrectSyntaxError", f"Unmatched quote in command {line!r}")
        now = time.monotonic()
        duration_s = max(0.0, self._busy_until - now) + result.sleep_s + self.worker.tool_delay
        # A terminal writes a line break before each command's output.
        output = f"{self._late_output}\r\n{result.output}"
        if timeout_s is not None and duration_s > timeout_s:
            self._busy_until, self._late_output = now + duration_s, output
            await self.worker.wait(max(0.0, timeout_s))
            raise RemoteError(TIMED_OUT, f"timeout after {timeout_s} seconds while running command {line!r}")
        self._late_output = ""
        await self.wait_in_turn(duration_s)
        self._exited = result.exited and not self.stateless
        self.require_shell()
        return result._replace(output=output)

    def interrupt(self) -> None:
        """Stop a command that timed out, and discard its output. Raises RemoteError."""
        self.require_shell()
        self._busy_until, self._late_output = 0.0, ""

    def require_shell(self) -> None:
        """Raise RemoteError if the shell never started, was stopped or has exited."""
        if self._closed or not (self._started or self.stateless):
            raise shell_not_initialized()
        if self._exited:
            raise RemoteError("pexpect.exceptions.EOF", "End Of File (EOF). Exception style platform.")


def shell_not_initialized() -> RemoteError:
    return RemoteError("builtins.RuntimeError", "shell not initialized")
