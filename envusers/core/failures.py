"""The failures that our own code must recognise, each with a code. No decision depends on the words of a failure."""

from typing import NamedTuple

from envusers.core.errors import EnvFailure, FailureKind


class KnownFailure(NamedTuple):
    kind: FailureKind
    reason: str
    remedy: str = ""


KNOWN_FAILURES = {
    "one_session": KnownFailure(
        "capacity",
        "the server admits only one session",
        "OpenEnv admits one session by default. Pass max_concurrent_envs to create_app, and set "
        "SUPPORTS_CONCURRENT_SESSIONS on the env.",
    ),
    "session_limit": KnownFailure(
        "capacity",
        "the server is at its session limit",
        "Raise the server's limit or lower -u; `envusers capacity` finds how many it holds.",
    ),
    "env_raised": KnownFailure(
        "server_error",
        "the env raised an exception",
        "If the env refuses these on purpose, give legal actions with --action, or name its words with --agent-error.",
    ),
    "env_off_main_thread": KnownFailure(
        "server_error",
        "the env works only on the main thread",
        "Use --env-runner processes, and run it in processes in the trainer too, or replace its use of signals.",
    ),
    "env_died": KnownFailure(
        "disconnected",
        "the env's process died",
        "With --env-runner processes, a crash ends only its own episode. SIGKILL usually means a lack of memory.",
    ),
    "env_hung": KnownFailure(
        "timeout",
        "the env's process hung",
        "Give that call a time limit of its own, or raise --client-timeout if it is only slow.",
    ),
    "env_no_process": KnownFailure(
        "capacity", "no process could be started for the env", "Limit the processes with --env-workers."
    ),
    "asyncio_in_client": KnownFailure(
        "user_error",
        "the client uses asyncio",
        "Locust's users share one thread, so a Client cannot run an event loop. Put the async client into a class with "
        "`reset` and `step`, and give that as --env FILE.py:NAME.",
    ),
    "env_misfit": KnownFailure("user_error", "the env cannot be played in this way"),
    "env_action_unknown": KnownFailure(
        "user_error",
        "the env's step does not take a guessed action",
        "Give real actions with --action or --replay, or give the action a type hint.",
    ),
    "reset_refused": KnownFailure("reset_failed", "the env reported a failed reset"),
    "task_refused": KnownFailure(
        "reset_failed", "the server refused the task's row", "Give the env's own task file with --reset-data."
    ),
    "no_text_field": KnownFailure(
        "user_error", "the action has no single string field for a text move", "Name the field with --text-field."
    ),
    "tool_failed": KnownFailure(
        "server_error",
        "the tool failed inside the server",
        "If the tool only refuses generated arguments, use --action or --exclude-tools, or name its words with "
        "--agent-error.",
    ),
    "error_in_reply": KnownFailure(
        "server_error",
        "the env reported an error",
        "If the agent causes such errors, as when an env runs its code, name their words with --agent-error.",
    ),
    "reply_timeout": KnownFailure("timeout", "no reply within --client-timeout"),
    "connect_timeout": KnownFailure("timeout", "no answer within --connect-timeout"),
    "close_timeout": KnownFailure("timeout", "no answer within --close-timeout"),
    "declared_error": KnownFailure("server_error", "the reply matches --server-error"),
    "rate_limited": KnownFailure(
        "capacity",
        "the server, or a service behind it, hit a rate limit",
        "Raise that limit, or make fewer calls; `envusers capacity` measures the rate.",
    ),
    "upstream_timeout": KnownFailure("timeout", "a service behind the server timed out"),
    "untrusted_certificate": KnownFailure(
        "connect", "the server's certificate is not trusted", "Give its authority's certificate with --ca-file."
    ),
    "out_of_ports": KnownFailure(
        "connect",
        "the generator ran out of local ports",
        "One local address has about 28,000 ports for each server. Give more addresses with --source-addresses.",
    ),
    "out_of_descriptors": KnownFailure(
        "connect",
        "the generator ran out of file descriptors",
        "Raise `ulimit -Hn`, or spread the users with --processes.",
    ),
    "unknown_session": KnownFailure(
        "session_lost",
        "the server does not know the session",
        "It restarted, or a load balancer does not keep sessions on one replica.",
    ),
    "input_required": KnownFailure(
        "protocol",
        "the tool asked the client a question, which envusers cannot answer",
        "Leave the tool out with --exclude-tools, or give arguments that need no question with --action.",
    ),
    "breaks_output_schema": KnownFailure(
        "protocol",
        "the tool's result does not meet its outputSchema",
        "The MCP SDK's client raises an exception for such a result. Correct the result or the schema.",
    ),
    "pong_missed": KnownFailure(
        "disconnected",
        "the server did not answer a ping in time",
        "Its event loop was blocked or overloaded: move blocking work out of async methods. The official client "
        "drops its session in this case, unless the trainer raises websocket_ping_timeout_s.",
    ),
    "not_a_benchmark": KnownFailure("protocol", "the env does not take the step {wait_seconds}"),
}
GENERATOR_FAILURES = ("out_of_ports", "out_of_descriptors")
"""These failures say nothing about the server, so they make the run invalid."""
RATE_FAILURES = ("rate_limited", "http_429")

_REMEDIES = {
    **{code: known.remedy for code, known in KNOWN_FAILURES.items()},
    "http_401": "Put credentials in ENVUSERS_TOKEN or ENVUSERS_HEADERS.",
    "http_403": "Check ENVUSERS_TOKEN or ENVUSERS_HEADERS. Check the path too: OpenEnv answers a wrong one with 403.",
    "http_404": "Check the host's path, and that the locustfile speaks this server's protocol: see `envusers check`.",
}
_RESET_REMEDY = "If one session alone fails too, check its reset data: --reset-data replaces the locustfile's."


def known_failure(code: str, detail: object = "") -> EnvFailure:
    kind, reason, _ = KNOWN_FAILURES[code]
    return EnvFailure(kind, reason, detail, code=code)


def status_code(status: int) -> str:
    """The code of a failure that is nothing but an unexpected HTTP status."""
    return f"http_{status}"


def status_in(code: str) -> int | None:
    """The HTTP status that a failure's code stands for, if it stands for one."""
    return int(code.removeprefix("http_")) if code.startswith("http_") else None


def remedy_for(code: str, phase: str = "") -> str:
    """A sentence that says what to do about a failure, or "" if no remedy is known."""
    return _RESET_REMEDY if phase == "reset" and code in ("env_raised", "reset_refused") else _REMEDIES.get(code, "")
