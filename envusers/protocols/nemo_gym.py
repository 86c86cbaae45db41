"""A NeMo Gym resources server. A session is a cookie, and each episode is played as NeMo Gym's own agents play it."""

import json
import uuid
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from envusers.core.errors import EnvFailure
from envusers.core.failures import known_failure
from envusers.core.official_client import OfficialClient
from envusers.core.settings import parse_tool_weights
from envusers.core.text import listed, one_line
from envusers.protocols.descriptor import Protocol, Traits, one_episode_and_a_close, with_lasting_sessions
from envusers.protocols.detect import Detector
from envusers.protocols.http_client import HttpClient, HttpResponse
from envusers.protocols.nemo_gym_routes import read_routes
from envusers.protocols.replies import NOT_SENT, Reply, ReportedError, read_tools
from envusers.transport.clock import CallClock
from envusers.transport.target import Target
from envusers.workload.tools import Tool

_PARAMS = "responses_create_params"
_SMALLEST_ROW = {_PARAMS: {"input": "hi"}}
_EMPTY_RESPONSE = {
    "id": "envusers",
    "created_at": 0,
    "model": "envusers",
    "object": "response",
    "parallel_tool_calls": False,
    "tool_choice": "auto",
    "tools": [],
}
_LOST_SESSION_KINDS = ("session_lost", "session_expired")


class NemoGymClient(HttpClient):
    """Calling this class returns a client for the kind of server that `read_facts` has found."""

    request_type = "NEMO"
    reads_text = True
    _row: dict[str, Any] = _SMALLEST_ROW

    def __new__(cls, target: Target, clock: CallClock) -> Any:
        found = _GymnasiumClient if target.facts.get("dialect") else _VerifiedClient
        return super().__new__(found if cls is NemoGymClient else cls)

    def read_facts(self) -> dict[str, Any]:
        response = self.request("GET", "/openapi.json")
        if response.status in (404, 405):
            return {"routes": {}, "has_catch_all": True}
        match response.check().json():
            case {"paths": dict(paths)} as document:
                facts = read_routes(paths, document.get("components"))
            case other:
                raise EnvFailure("protocol", "/openapi.json lists no routes", other)
        settings = self.target.settings
        has_calls = settings.reset_data or settings.replay or settings.action or settings.tool_weights
        if facts["routes"] and not (has_calls or facts["example_task"]):
            names = one_line(listed(sorted(facts["routes"])), 200)
            rule = "A route is called only if a task of --reset-data lists it as a tool."
            facts["notes"] = [f"Not tested: These routes were not called: {names}. {rule}"]
        return facts

    def _take_row(self, data: dict[str, Any]) -> None:
        """A row of the form `{task_id, task_input}` holds the same fields as a flat one."""
        match data:
            case {"task_id": dict(), "task_input": dict(fields)}:
                inner = fields.get("task_data")
                data = {key: value for key, value in fields.items() if key != "task_data"}
                data |= inner if isinstance(inner, dict) else {}
        self._row = {**(self.target.facts.get("example_task") or _SMALLEST_ROW), **data}

    def list_tools(self) -> list[Tool]:
        """A route that merely exists may do anything, so it is a tool only if the task or the user names it."""
        tools = self._tools_of_task()
        named = parse_tool_weights(self.target.settings.tool_weights).keys() - {tool.name for tool in tools}
        return tools + [Tool(name, schema) for name, schema in self.target.facts["routes"].items() if name in named]

    def _tools_of_task(self) -> list[Tool]:
        match self._row:
            case {"responses_create_params": {"tools": list(tools)}}:
                return read_tools([tool for tool in tools if isinstance(tool, dict) and "name" in tool])
        return []

    def _send_row(self, route: str, message: object) -> dict[str, Any]:
        response = self.request("POST", route, message)
        _check_session(response)
        if response.status == 422:
            refusal = known_failure("task_refused", _complaint(response))
            if route == "/verify":
                refusal.kind = "user_error"
            raise refusal
        return _as_observation(response.check().json())

    def _with_output(self, output: list[dict[str, Any]]) -> dict[str, Any]:
        return {**self._row, "response": {**_EMPTY_RESPONSE, "output": output}}


class _VerifiedClient(NemoGymClient):
    """`/seed_session`, a route for each tool, and `/verify`."""

    _typed_session: dict[str, Any] | None = None
    _needs_cleanup = False

    def __init__(self, target: Target, clock: CallClock) -> None:
        super().__init__(target, clock)
        self._trajectory: list[dict[str, Any]] = []

    def reset(self, data: dict[str, Any]) -> Reply:
        facts = self.target.facts
        self._take_row(data)
        self._trajectory = []
        has_routes = any(tool.name in facts["routes"] for tool in self.list_tools())
        lacks_routes = not facts["routes"] or (bool(self._tools_of_task()) and not has_routes)
        self.executes_tools = "expected_action" not in self._row and (facts["has_catch_all"] or not lacks_routes)
        seed = self._row
        is_typed_row = isinstance(data.get("task_id"), dict) and "task_input" in data
        if facts.get("typed_seed") == "required" or (facts.get("typed_seed") and is_typed_row):
            self._typed_session = _new_session_ids()
            task_data = {key: value for key, value in self._row.items() if key != _PARAMS}
            name = next((task_data[key] for key in ("instance_id", "task_id", "id") if key in task_data), "task")
            task_id = data["task_id"] if is_typed_row else {"taskset": "envusers", "task_id": str(name)}
            seed = {**self._typed_session, "task_id": task_id, "task_data": task_data}
        observation = self._send_row("/seed_session", seed)
        self._needs_cleanup = True
        return Reply(observation)

    def list_tools(self) -> list[Tool]:
        tools = super().list_tools()
        return tools if self.executes_tools else [replace(tool, destructive=False) for tool in tools]

    def call_tool(self, name: str, arguments: dict[str, Any]) -> Reply:
        call = _function_call(f"call_{len(self._trajectory)}", name, arguments)
        self._trajectory.append(call)
        if not self.executes_tools:
            return NOT_SENT
        response = self.request("POST", "/" + quote(name, safe="", errors="replace"), arguments)
        # The official agent shows the model every reply, including errors, and the verifier gets them all.
        self._trajectory.append({"type": "function_call_output", "call_id": call["call_id"], "output": response.text})
        _check_session(response)
        _check_tool_status(response)
        is_json = response.check().header("Content-Type").startswith("application/json")
        result = response.json() if is_json else response.text
        return self.check_result(result, Reply(_as_observation(result)))

    def verify_episode(self, arguments: dict[str, Any]) -> Reply:
        answer = arguments.get("final_answer")
        output = self._trajectory if answer is None else [*self._trajectory, _message(answer)]
        if thoughts := arguments.get("reasoning"):
            summary = [{"type": "summary_text", "text": str(thoughts)}]
            output = [{"type": "reasoning", "id": "reasoning", "summary": summary}, *output]
        result = self._send_row("/verify", self._with_output(output))
        if result.get("reward") is None:
            raise EnvFailure("protocol", "the verifier gave no reward", result)
        self._needs_cleanup = False
        # A `failure_kind` alone only describes a sample that is still valid.
        config = result.get("instance_config")
        if result.get("mask_sample") or (isinstance(config, dict) and config.get("mask_sample")):
            kind = result.get("failure_kind")
            words = ": ".join(str(part) for part in (kind, result.get("failure_reason")) if part)
            if kind in _LOST_SESSION_KINDS:
                raise known_failure("unknown_session", words)
            raise EnvFailure("server_error", "the verifier masked the sample", words)
        # The reply repeats the request. That part is removed, because it is not the env's output.
        observation = {key: value for key, value in result.items() if key != "response" and key not in self._row}
        return Reply(observation, self.read_reward(result["reward"]), done=True)

    def close(self) -> Reply | None:
        if not self.outlives_connection:
            return NOT_SENT
        by_cookie = {} if self.target.facts["closes_by_cookie"] else _new_session_ids()
        self.request("POST", "/close_session", self._typed_session or by_cookie).check()
        return None

    @property
    def outlives_connection(self) -> bool:
        """NeMo Gym closes only a typed session. Any other must be freed by `/verify`, or it leaks in training.

        One that never got that far is closed all the same, so that the test leaves nothing behind.
        """
        return bool(self.target.facts.get("can_close")) and (self._typed_session is not None or self._needs_cleanup)


class _GymnasiumClient(NemoGymClient):
    """`/reset` and `/step`. A step is one reply of the policy: a text, or the call of a tool."""

    _is_over = False
    _offers: dict[str, Any] = {}

    def reset(self, data: dict[str, Any]) -> Reply:
        self._take_row(data)
        result = self._send_row("/reset", self._row)
        self._offers = info if isinstance(info := result.get("info"), dict) else {}
        return Reply(result)

    def step(self, action: dict[str, Any]) -> Reply:
        if not isinstance(text := action.get("text"), str):
            raise EnvFailure("user_error", 'an action of this env is a text, as in {"text": "..."}', action)
        return self._step(_message(text))

    def call_tool(self, name: str, arguments: dict[str, Any]) -> Reply:
        reply = self._step(_function_call(f"call_{uuid.uuid4().hex}", name, arguments))
        match reply.observation["info"]:
            case {"tool_outputs": [{"output": str(output)}]}:
                # The call's id is ours and differs each time, so only the tool's own output is kept.
                info = {key: value for key, value in reply.observation["info"].items() if key != "tool_outputs"}
                reply.observation.update(output=output, info=info)
                return self.check_result(output, reply)
        return reply

    def verify_episode(self, arguments: dict[str, Any]) -> Reply:
        """An env with tools gives its reward when the policy stops calling them and writes a message."""
        if self._is_over or not self._tools_of_task() or arguments.get("final_answer") is None:
            return NOT_SENT
        return self._step(_message(arguments["final_answer"]))

    def _step(self, item: dict[str, Any]) -> Reply:
        message = self._with_output([item])
        if self._offers.get("supports_step_idempotency") is True:
            message["_ng_step_request_id"] = uuid.uuid4().hex
        response = self.request("POST", "/step", message)
        _check_session(response)
        _check_tool_status(response)
        match response.check().json():
            case {"terminated": bool(terminated), "truncated": bool(truncated)} as result:
                self._is_over = terminated or truncated
                observation = {"observation": result.get("observation"), "info": result.get("info")}
                return Reply(observation, self.read_reward(result.get("reward")), self._is_over)
            case other:
                raise EnvFailure("protocol", "the step's result lacks `terminated` or `truncated`", other)

    def close(self) -> Reply | None:
        if not self.outlives_connection:
            return NOT_SENT
        self.request("POST", "/close", {}).check()
        return None

    @property
    def outlives_connection(self) -> bool:
        return self._offers.get("supports_explicit_close") is True


def _new_session_ids() -> dict[str, Any]:
    name = uuid.uuid4().hex
    return {"resources_session_id": name, "episode_id": {"rollout_id": name, "attempt": 0}}


def _function_call(call_id: str, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    text = json.dumps(arguments, default=_plain)
    return {"type": "function_call", "call_id": call_id, "name": name, "arguments": text}


def _message(text: object) -> dict[str, Any]:
    content = [{"type": "output_text", "text": str(text), "annotations": []}]
    return {"type": "message", "id": "answer", "role": "assistant", "status": "completed", "content": content}


def _complaint(response: HttpResponse) -> str:
    """Name the fields that the server misses or refuses. Its own words repeat the whole row for each of them."""
    with suppress(EnvFailure, LookupError, TypeError):
        return "; ".join(f"{each['loc'][-1]}: {each['msg']}" for each in response.json()["detail"][:8]) or response.text
    return response.text


def _plain(value: Any) -> object:
    """A task may pass numpy values as arguments."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _as_observation(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {"result": value}


def _check_session(response: HttpResponse) -> None:
    """Some envs answer 400 if the session was never seeded. Most silently start a new one, which no reply shows."""
    words = response.text.lower() if response.status == 400 else ""
    if "session" in words and any(part in words for part in ("seed", "not initiali", "session not found")):
        raise known_failure("unknown_session", response.body)


def _check_tool_status(response: HttpResponse) -> None:
    """Report an error status that comes from the tool. One that concerns access or load is left to `check`."""
    status = response.status
    if status == 500:
        raise ReportedError(EnvFailure("server_error", "the tool raised an exception", response.text), "crash")
    if 400 <= status < 500 and status not in (401, 403, 407, 408, 429):
        failure = EnvFailure("server_error", "the server refused a valid call", response.text)
        if status == 405 or response.text.replace(" ", "") == '{"detail":"NotFound"}':
            # The route is missing. That is the agent's mistake only if the tool is not listed.
            raise ReportedError(failure, "suspects_call")
        raise ReportedError(failure, "bad_call" if status == 422 else "refusal")


def _detect(detector: Detector) -> bool:
    # 405 means that the route is there but takes only POST. Some other servers answer every GET with it.
    has_routes = any(detector.get(route)[0] == 405 for route in ("/seed_session", "/aggregate_metrics"))
    return has_routes and detector.get("/openapi.json")[0] != 405


def _traits(target: Target) -> Traits:
    traits = Traits(target.facts.get("dialect"), calls_change_connections=True, answers_unknown_sessions=True)
    return with_lasting_sessions(traits)


NEMO_GYM = Protocol(
    "nemo_gym",
    "NeMo Gym",
    NemoGymClient,
    "envusers.locustfiles.nemo_gym",
    _detect,
    _traits,
    user="NemoGymUser",
    official_client=OfficialClient("NeMo Gym's ServerClient", idle_reuse_s=15),
    bundled_server=lambda episodes: ["--env", "nemo-gym"],
    refused_options=one_episode_and_a_close,
)
