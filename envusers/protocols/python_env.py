"""The client of the host process that plays a Python env. `envusers/env_host` is the other side."""

from time import monotonic
from typing import Any
from urllib.parse import parse_qs

from envusers.core.errors import EnvFailure, ErrorMark, SetupError
from envusers.core.failures import known_failure
from envusers.core.records import EXPECTED_REWARD
from envusers.core.text import one_line
from envusers.protocols.client import Client
from envusers.protocols.descriptor import Protocol, Traits
from envusers.protocols.lone_session import lone_client
from envusers.protocols.replies import Reply, ReportedError, check_fields, check_result, read_reward, read_tools
from envusers.transport.clock import Expired
from envusers.transport.messages import decode, encode, too_large
from envusers.transport.target import Target
from envusers.transport.timed_socket import TimedSocket
from envusers.workload.tools import Tool

_GRACE_S = 2.0
"""The host keeps a call's deadline itself, so that it can say where the call is stuck. We wait this much longer."""
_ERRORS_OF_A_WRONG_ACTION = ("TypeError", "KeyError", "AttributeError", "ValueError")
_VERIFY = {"type": "call_tool", "tool_name": "verify"}


class PythonEnvClient(Client):
    """A call's latency is its time in the env and its wait for the env's other calls, as the host measured them."""

    request_type = "PY"
    keeps_deadline = True

    times_s: tuple[float, float] | None = None
    """The latest call's time in the env, and its wait."""

    sightings: list[tuple[str, str, float]] | None = None
    """The host's sightings that came with the latest reply."""

    _socket: TimedSocket | None = None
    _greeting = b""
    _tools: Any = None
    _is_scored = _has_stepped = _awaits_reply = False

    @classmethod
    def inspect(cls, target: Target) -> dict[str, Any]:
        settings = target.settings
        if not settings.env:
            raise SetupError("a PythonEnvUser plays the env that --env names: give that option in place of --host")
        try:
            with lone_client(cls, target, settings.server_timeout) as session:
                session.call(session.client._connect)
                facts: dict[str, Any] = session.call(session.client._ask, "describe")["facts"]
        except EnvFailure as failure:
            slow = f"it did not load within {settings.server_timeout:g} s: raise --server-timeout"
            words = slow if failure.kind == "timeout" else one_line(failure.detail or failure.reason, 600)
            raise SetupError(f"--env {settings.env}: {words}") from None
        facts["notes"] = [_describe_runner(facts["runner"], facts["workers"])]
        if facts.get("guessed") and not (settings.action or settings.replay):
            facts["notes"].append(f"{facts['guessed']} Give real ones with --action or --replay.")
        return facts

    @property
    def reads_text(self) -> bool:  # type: ignore[override]
        return bool(self.target.facts.get("reads_text"))

    @property
    def has_verifier(self) -> bool:
        return bool(self.target.facts.get("scores")) and not self._is_scored

    def _connect(self) -> None:
        self._socket = TimedSocket(self.target, self.call_clock)
        self._greeting = parse_qs(self.target.address.query)["key"][0].encode()

    def connect(self) -> None:
        self._connect()
        self._ask("open")

    def _ask(self, operation: str, *arguments: object) -> dict[str, Any]:
        assert self._socket is not None
        clock, self.times_s = self.call_clock, None
        timeout_s = clock.deadline - clock.began
        request, self._greeting = self._greeting + encode((operation, arguments, monotonic(), timeout_s)), b""
        clock.deadline += _GRACE_S
        self._awaits_reply = True
        self._socket.send(request + b"\n")
        reply = self._read()
        self._awaits_reply = False
        self.times_s, self.sightings = reply.get("times"), reply.get("sightings")
        if self.times_s is not None:
            clock.set_latency(took_s := sum(self.times_s))
            if took_s > timeout_s and "failure" not in reply:
                raise Expired
        if "failure" in reply:
            raise self._failure(operation, reply)
        return reply

    def _read(self) -> dict[str, Any]:
        assert self._socket is not None
        parts = [b""]
        while not parts[-1].endswith(b"\n"):
            parts.append(self._socket.recv())
            if not parts[-1]:
                raise EnvFailure("disconnected", "the env's host has ended")
            if self.call_clock.received > self.target.settings.max_reply_size:
                raise too_large(self.target.settings.max_reply_size)
        # If the env's process died just after a reply, the news of that is the last line.
        return decode(b"".join(parts)[:-1].rpartition(b"\n")[2])

    def _failure(self, operation: str, reply: dict[str, Any]) -> EnvFailure:
        code, words, refusal = reply["failure"], reply["words"], reply.get("refusal")
        if code == "env_raised" and "only works in main thread" in words:
            return known_failure("env_off_main_thread", words)
        failure = known_failure(code, words)
        if code != "env_raised" or operation not in ("step", "call_tool"):
            return failure
        settings = self.target.settings
        is_guess = self.target.facts.get("has_no_hint") and not (settings.action or settings.replay)
        if is_guess and not self._has_stepped and reply.get("type") in _ERRORS_OF_A_WRONG_ACTION:
            return known_failure("env_action_unknown", words)
        # TRL gives a tool's exception to the policy, so its envs refuse a call by raising. A step may not.
        mark: ErrorMark = "crash" if refusal is None else "refusal" if operation == "call_tool" else "none"
        return ReportedError(known_failure(code, refusal) if mark == "refusal" else failure, mark)

    def _turn(self, answer: dict[str, Any]) -> Reply:
        self.next_action = _VERIFY if self.target.facts.get("only_scores") else answer["move"]
        self._is_scored = answer["done"] and self.reads_text
        return Reply(answer["observation"], read_reward(answer["reward"]), answer["done"])

    def reset(self, data: dict[str, Any]) -> Reply:
        answer = self._ask("reset", {name: value for name, value in data.items() if name != EXPECTED_REWARD})
        self._tools = answer["tools"]
        return self._turn(answer)

    def list_tools(self) -> list[Tool] | None:
        return read_tools(self._tools) if self._tools else None

    def step(self, action: dict[str, Any]) -> Reply:
        reply = self._turn(self._ask("step", action))
        self._has_stepped = True
        return check_fields(reply.observation, reply)

    def call_tool(self, name: str, arguments: dict[str, Any]) -> Reply:
        reply = self._turn(self._ask("call_tool", name, arguments))
        return check_result(reply.observation.get("result"), reply)

    def verify_episode(self, arguments: dict[str, Any]) -> Reply:
        return self._turn(self._ask("verify", arguments))

    def idle(self) -> None:
        self.times_s = None
        raise self._failure("idle", self._read())

    def close(self) -> None:
        # After a call that was given up, the host closes the env when that call has ended.
        if self._socket is not None and not self._awaits_reply:
            self._ask("close")

    def drop(self, *, reset: bool = False) -> None:
        if self._socket is not None:
            self._socket.close(reset=reset)
            self._socket = None


def _describe_runner(runner: str, workers: int | None) -> str:
    how = {
        "serial": "one call after another",
        "asyncio": "on one event loop",
        "threads": f"on a pool of {workers} threads" if workers else "on one thread for each session",
        "processes": f"in {workers} processes" if workers else "in one process for each session",
    }[runner]
    return f"The env ran {how} (--env-runner {runner})."


def _traits(target: Target) -> Traits:
    why = "a trainer has no connection to a Python env that it could drop"
    return Traits(takes_seed=bool(target.facts.get("takes_seed")), why_no_other_endings=why)


PYTHON_ENV = Protocol(
    "python_env",
    "a Python env",
    PythonEnvClient,
    "envusers.locustfiles.python_env",
    traits=_traits,
    user="PythonEnvUser",
)
