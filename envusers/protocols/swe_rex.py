"""SWE-ReX: a session is a named shell on the server, and a turn is a command that really runs in it."""

import uuid
from collections.abc import Iterator
from typing import Any

from envusers.core.errors import EnvFailure, FailureKind
from envusers.core.official_client import OfficialClient
from envusers.core.settings import Settings
from envusers.protocols.descriptor import Protocol, Traits, one_episode_and_a_close, with_lasting_sessions
from envusers.protocols.detect import Detector
from envusers.protocols.http_client import HttpClient
from envusers.protocols.replies import Reply, ReportedError
from envusers.workload.tools import Tool

HARMLESS_COMMANDS = (
    "echo hello",
    "pwd",
    "ls",
    "whoami",
    # The output of this one depends on the shell's earlier commands, so it shows whether sessions share a shell.
    'ENVUSERS_TRAIL="${ENVUSERS_TRAIL}x"; echo "$ENVUSERS_TRAIL"',
)
"""No other command is ever generated."""

_BASH = Tool(
    "bash", {"type": "object", "properties": {"command": {"enum": [*HARMLESS_COMMANDS]}}, "required": ["command"]}
)
_COMMAND_TIMEOUT_S = 30.0
_STARTUP_TIMEOUT_S = 10
"""SWE-agent sends this. The server's default of 1 s is too short for a shell that reads a slow `.bashrc`."""
_EXCEPTION_STATUS = 511
_BAD_COMMAND = ("NonZeroExitCodeError", "BashIncorrectSyntaxError", "FileNotFoundError")
_LOST: tuple[FailureKind, str] = ("session_lost", "the session's shell is gone")
_NO_EXIT_CODE: tuple[FailureKind, str] = ("capacity", "the shell did not give its exit code in time")
_FAILURES: dict[tuple[str, str], tuple[FailureKind, str]] = {
    ("SessionDoesNotExistError", ""): _LOST,
    ("EOF", ""): _LOST,
    ("RuntimeError", "shell not initialized"): _LOST,
    ("TIMEOUT", ""): ("capacity", "the shell did not start in time"),
    ("NoExitCodeError", ""): _NO_EXIT_CODE,
    ("ValueError", "select()"): ("capacity", "the server has more than 1,024 descriptors open"),
    ("CommandTimeoutError", ""): ("timeout", "the command timed out in the server"),
}
"""This gives the failure for an exception's class and a part of its message."""


class _RemoteError(EnvFailure):
    """The server raised an exception, and passed it on."""

    def __init__(self, class_path: str, message: str) -> None:
        self.name = class_path.rpartition(".")[2]
        self.words = f"{self.name}: {message}"
        known = (failure for (name, part), failure in _FAILURES.items() if name == self.name and part in message)
        unknown: tuple[FailureKind, str] = ("server_error", "the server raised an exception")
        super().__init__(*next(known, unknown), self.words)


class SweRexClient(HttpClient):
    request_type = "SWEREX"
    token_header = "X-API-Key"
    _session: dict[str, str] = {}
    _has_started = False

    def read_facts(self) -> dict[str, Any]:
        match self.get("/is_alive"):
            case {"is_alive": _}:
                return {"notes": ["SWE-ReX gives no reward. Its commands really run on the server."]}
            case other:
                raise EnvFailure("protocol", "/is_alive does not answer as SWE-ReX does", other)

    def reset(self, data: dict[str, Any]) -> Reply:
        """The reset data holds further fields of `/create_session`, such as `startup_source`."""
        self._session = {"session": f"envusers-{uuid.uuid4().hex}", "session_type": "bash"}
        answer = self._send("/create_session", {"startup_timeout": _STARTUP_TIMEOUT_S, **data, **self._session})
        self._has_started = True
        return Reply({"output": answer.get("output")})

    def list_tools(self) -> list[Tool]:
        return [_BASH]

    def call_tool(self, name: str, arguments: dict[str, Any]) -> Reply:
        if name != _BASH.name:
            # Other tools, such as an editor, have a `command` too, which must not be run in the shell.
            raise EnvFailure("user_error", "SWE-ReX has only the tool bash", name)
        return self.step(arguments)

    def step(self, action: dict[str, Any]) -> Reply:
        """With `"shell": true` the command runs in a new subshell, as those of mini-swe-agent do."""
        if not isinstance(command := action.get("command"), str):
            raise EnvFailure("user_error", 'a SWE-ReX action needs a command, as in {"command": "ls"}', action)
        # Without a timeout, one command that hangs would hang the whole server.
        timeout_s = action.get("timeout") or min(_COMMAND_TIMEOUT_S, self.target.settings.client_timeout)
        own = {"session": self._session["session"], "action_type": "bash", "timeout": timeout_s, "check": "silent"}
        is_one_off = "shell" in action
        try:
            answer = self._execute(action, timeout_s) if is_one_off else self._send("/run_in_session", action | own)
        except _RemoteError as error:
            if error.name == "CommandTimeoutError":
                if not is_one_off:
                    # The command is still running, and its output would be taken for that of the next one.
                    self._send("/run_in_session", {"session": own["session"], "action_type": "bash_interrupt"})
                raise ReportedError(error, "server") from None
            if error.name in _BAD_COMMAND:
                return Reply({"error": error.words}, agent_error=error.words)
            raise
        match answer:
            case {"output": str(output), "exit_code": int(code)}:
                words = f"{command!r} exited with {code}: {output.strip()}" if code else None
                return Reply({"output": output, "exit_code": code}, agent_error=words)
            case {"output": str(), "exit_code": None}:
                raise EnvFailure(*_NO_EXIT_CODE, answer)
        raise EnvFailure("protocol", "the command's result lacks its output or exit code", answer)

    def _execute(self, action: dict[str, Any], timeout_s: float) -> dict[str, Any]:
        answer = self._send("/execute", {"merge_output_streams": True, **action, "timeout": timeout_s, "check": False})
        return {"output": f"{answer.get('stdout', '')}{answer.get('stderr', '')}", "exit_code": answer.get("exit_code")}

    def close(self) -> None:
        """Close this shell, also if it failed to start, since its name stays taken. `/close` would end all shells."""
        try:
            if self._session:
                self._send("/close_session", self._session)
        except _RemoteError as error:
            if self._has_started or error.name != "SessionDoesNotExistError":
                raise

    def _send(self, route: str, message: dict[str, Any]) -> dict[str, Any]:
        """As in the official client, each request has a new connection and a new id."""
        headers = {"X-Request-ID": str(uuid.uuid4()), "Connection": "close"}
        response = self.request("POST", route, message, headers=headers)
        self.drop()
        if response.status == 422:
            raise EnvFailure("user_error", "the server refused a field of --reset-data or of an action", response.body)
        if response.status == _EXCEPTION_STATUS:
            match response.json():
                case {"swerexception": {"class_path": str(class_path), "message": words}}:
                    raise _RemoteError(class_path, str(words))
        if not isinstance(answer := response.check().json(), dict):
            raise EnvFailure("protocol", "the reply is not a JSON object", answer)
        return answer


def _detect(detector: Detector) -> bool:
    answer = detector.get_value("/is_alive", SweRexClient)
    return isinstance(answer, dict) and "is_alive" in answer


def _refused_options(settings: Settings) -> Iterator[str]:
    yield from one_episode_and_a_close(settings)
    if settings.verify:
        yield "--verify does not apply to SWE-ReX, which has no verifier"
    if settings.empty_args:
        yield "--empty-args does not apply to SWE-ReX, where every turn needs a command"


SWE_REX = Protocol(
    "swe_rex",
    "SWE-ReX",
    SweRexClient,
    "envusers.locustfiles.swe_rex",
    _detect,
    lambda target: with_lasting_sessions(Traits()),
    user="SweRexUser",
    official_client=OfficialClient(
        "SWE-ReX's RemoteRuntime", reply_s=300, idle_reuse_s=0, reply_setting="the timeout of its aiohttp sessions"
    ),
    gives_rewards=False,
    bundled_server=lambda episodes: ["--env", "swe-rex"],
    refused_options=_refused_options,
)
