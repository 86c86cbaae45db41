"""The errors of envusers, and its exit codes.

SetupError   the run cannot start: exit code 2
EnvFailure   an operation failed, which ends its episode
"""

from collections.abc import Iterable
from difflib import get_close_matches
from enum import IntEnum
from typing import Literal, get_args

FailureKind = Literal[
    "connect",
    "capacity",
    "timeout",
    "disconnected",
    "protocol",
    "reset_failed",
    "server_error",
    "session_lost",
    "user_error",
]
FAILURE_KINDS: tuple[FailureKind, ...] = get_args(FailureKind)

ErrorMark = Literal[
    "none", "suspects_call", "bad_call", "refusal", "crash", "error_field", "no_success", "error_text",
    "exit_code", "agent", "server",
]  # fmt: skip
"""What the reply itself shows about an error that a server has reported.

none            nothing
suspects_call   the server blames the call, but with a code that crashes get too
bad_call        the framework rejected the arguments before the env ran
refusal         the env refused on purpose, in a way that a crash cannot imitate
crash           the framework caught an exception
error_field     an otherwise ordinary reply has an `error` field
no_success      an otherwise ordinary reply says `success: false`, `ok: false` or `status: "error"`
error_text      a tool's ordinary result is text that begins like an error
exit_code       an otherwise ordinary reply has an exit code other than 0
agent, server   the protocol leaves no doubt, so only --agent-error and --server-error can change the blame
"""


class ExitCode(IntEnum):
    PASS = 0
    FAIL = 1
    CANNOT_START = 2
    INVALID = 3


Verdict = Literal["pass", "fail", "invalid", "info"]
"""`info` is an answer that is neither good nor bad, such as a capacity. A run never has it."""

EXIT_CODES: dict[str, ExitCode] = {
    "pass": ExitCode.PASS,
    "info": ExitCode.PASS,
    "fail": ExitCode.FAIL,
    "invalid": ExitCode.INVALID,
}
"""The exit code of each verdict."""


class SetupError(Exception):
    """The input is bad or the server cannot be reached. The text names the input, the problem and the remedy."""

    def __init__(self, message: str, *, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


class EnvFailure(Exception):
    """This fails the episode. Raise it from a task to judge a reply yourself.

    `reason` groups failures into rows, so it must be fixed text. What varies, such as the server's own
    words or an id, goes in `detail`. `code` names the cause for programs, and is the kind unless it is given.
    """

    def __init__(self, kind: FailureKind, reason: str, detail: object = "", *, code: str | None = None) -> None:
        if kind not in FAILURE_KINDS:
            raise ValueError(f"unknown failure kind {kind!r}; use one of {', '.join(FAILURE_KINDS)}")
        super().__init__(kind, reason)
        self.kind = kind
        self.reason = reason
        self.detail = detail
        self.code = code or kind

    def __str__(self) -> str:
        return f"{self.kind}: {self.reason}"

    # Locust groups the rows of its error table by `repr`.
    __repr__ = __str__


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return the clause "; did you mean 'x'?" for the nearest known word, or "" if none is near."""
    near = get_close_matches(word, list(known), n=1)
    return f"; did you mean {near[0]!r}?" if near else ""
