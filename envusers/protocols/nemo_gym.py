"""A NeMo Gym resources server: a session is a cookie, each tool is a route, and `/verify` gives the reward."""

import json
import uuid
from typing import Any
from urllib.parse import quote

from envusers.core.errors import EnvFailure
from envusers.core.official_client import OfficialClient
from envusers.core.settings import parse_tool_weights
from envusers.protocols.descriptor import Protocol, Traits, one_episode_and_a_close, with_lasting_sessions
from envusers.protocols.detect import Detector
from envusers.protocols.http_client import HttpClient, HttpResponse
from envusers.protocols.replies import Reply, ReportedError, read_tools
from envusers.workload.tools import Tool, cut_deep_parts

_OWN_ROUTES = frozenset({"seed_session", "close_session", "verify", "aggregate_metrics"})
_COMPONENT = "#/components/schemas/"
_SMALLEST_ROW = {"responses_create_params": {"input": "hi"}}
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
    request_type = "NEMO"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._row: dict[str, Any] = _SMALLEST_ROW
        self._trajectory: list[dict[str, Any]] = []
        self._has_cookie = False

    def read_facts(self) -> dict[str, Any]:
        response = self.request("GET", "/openapi.json")
        if response.status in (404, 405):
            return {"tools": [], "can_close": False, "notes": ["With no /openapi.json, no session can be closed."]}
        match response.check().json():
            case {"paths": dict(paths)} as document:
                return {
                    "tools": _tools_in(cut_deep_parts(paths), cut_deep_parts(document.get("components"))),
                    "can_close": "/close_session" in paths,
                    "example_task": _example_task(paths),
                }
            case other:
                raise EnvFailure("protocol", "/openapi.json lists no routes", other)

    def reset(self, data: dict[str, Any]) -> Reply:
        self._row = {**(self.target.facts.get("example_task") or _SMALLEST_ROW), **data}
        response = self._send("/seed_session", self._row)
        if response.status == 422:
            raise EnvFailure(
                "reset_failed", "the env refused the task row: give its tasks with --reset-data", response.body
            )
        return Reply(_as_observation(response.check().json()))

    def list_tools(self) -> list[Tool]:
        """A route that merely exists may do anything, so it is a tool only if the task or the user names it."""
        tools = []
        match self._row:
            case {"responses_create_params": {"tools": list(listed)}}:
                tools = read_tools([tool for tool in listed if isinstance(tool, dict) and "name" in tool])
        named = parse_tool_weights(self.target.settings.tool_weights).keys() - {tool.name for tool in tools}
        return tools + [Tool(name, schema) for name, schema in self.target.facts["tools"] if name in named]

    def call_tool(self, name: str, arguments: dict[str, Any]) -> Reply:
        response = self._send("/" + quote(name, safe="", errors="replace"), arguments)
        # The official agent shows the model every reply, including errors, and the verifier gets them all.
        call_id = f"call_{len(self._trajectory) // 2}"
        self._trajectory += (
            {
                "type": "function_call",
                "call_id": call_id,
                "name": name,
                "arguments": json.dumps(arguments, default=_plain),
            },
            {"type": "function_call_output", "call_id": call_id, "output": response.text},
        )
        _check_session(response)
        _check_tool_status(response)
        is_json = response.check().header("Content-Type").startswith("application/json")
        result = response.json() if is_json else response.text
        return self.check_result(result, Reply(_as_observation(result)))

    def verify_episode(self, arguments: dict[str, Any]) -> Reply:
        """The `final_answer` of the arguments, if there is one, is sent as the policy's last message."""
        output = list(self._trajectory)
        if (answer := arguments.get("final_answer")) is not None:
            content = [{"type": "output_text", "text": str(answer), "annotations": []}]
            output.append(
                {"type": "message", "id": "answer", "role": "assistant", "status": "completed", "content": content}
            )
        response = self._send("/verify", {**self._row, "response": {**_EMPTY_RESPONSE, "output": output}})
        _check_session(response)
        if response.status == 422:
            raise EnvFailure("user_error", "the verifier refused the task row: check --reset-data", response.body)
        result = response.check().json()
        if not isinstance(result, dict) or result.get("reward") is None:
            raise EnvFailure("protocol", "the verifier gave no reward", result)
        kind = result.get("failure_kind")
        words = ": ".join(str(part) for part in (kind, result.get("failure_reason")) if part)
        if kind in _LOST_SESSION_KINDS:
            raise EnvFailure("session_lost", "the server does not know the session", words, code="unknown_session")
        if kind or result.get("mask_sample"):
            raise EnvFailure("server_error", "the verifier reported a failure or masked the sample", words)
        # The reply repeats the request. That part is removed, because it is not the env's output.
        observation = {key: value for key, value in result.items() if key != "response" and key not in self._row}
        return Reply(observation, self.read_reward(result["reward"]), done=True)

    def close(self) -> None:
        if self.outlives_connection:
            name = uuid.uuid4().hex
            self.request(
                "POST",
                "/close_session",
                {"resources_session_id": name, "episode_id": {"rollout_id": name, "attempt": 0}},
            ).check()

    def _send(self, route: str, message: object) -> HttpResponse:
        response = self.request("POST", route, message)
        self._has_cookie = self._has_cookie or bool(response.header("Set-Cookie"))
        return response

    @property
    def outlives_connection(self) -> bool:
        """Without a cookie, as after a seed that failed, a request cannot name the session."""
        return self._has_cookie and bool(self.target.facts["can_close"])


def _plain(value: Any) -> object:
    """A task may pass numpy values as arguments."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _as_observation(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {"result": value}


def _check_session(response: HttpResponse) -> None:
    """Some envs answer 400 if the session was never seeded. Most silently start a new one, which no reply shows."""
    words = response.text.lower() if response.status == 400 else ""
    if "session" in words and any(part in words for part in ("seed", "not initiali", "session not found")):
        raise EnvFailure("session_lost", "the server does not know the session", response.body, code="unknown_session")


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


def _example_task(paths: dict[str, Any]) -> dict[str, Any] | None:
    """No route lists a server's tasks, but its document may give an example of one."""
    match paths.get("/seed_session"):
        case {"post": {"requestBody": {"content": {"application/json": {"example": dict(task)}}}}}:
            return task
    return None


def _tools_in(paths: dict[str, Any], components: Any) -> list[tuple[str, Any]]:
    """Return the name and the schema of each POST route that is a tool."""
    known = components.get("schemas") if isinstance(components, dict) else None
    tools: list[tuple[str, Any]] = []
    for path, methods in paths.items():
        name = path.removeprefix("/")
        if not name or name in _OWN_ROUTES or "/" in name or "{" in name:
            continue
        match methods:
            case {"post": {"requestBody": {"content": {"application/json": {"schema": dict(schema)}}}}}:
                used = _components_used(schema, known if isinstance(known, dict) else {})
                tools.append((name, {**schema, "components": {"schemas": used}} if used else schema))
            case {"post": _}:
                tools.append((name, {}))
    return tools


def _components_used(schema: Any, known: dict[str, Any]) -> dict[str, Any]:
    """Return the components that a schema refers to, directly or not. The document has hundreds of others."""
    used: dict[str, Any] = {}
    waiting = [schema]
    while waiting:
        match waiting.pop():
            case dict(part):
                name = str(part.get("$ref")).removeprefix(_COMPONENT)
                if name in known and name not in used:
                    used[name] = known[name]
                    waiting.append(known[name])
                waiting += part.values()
            case list(parts):
                waiting += parts
    return used


def _detect(detector: Detector) -> bool:
    # 405 means that the route is there but takes only POST. Some other servers answer every GET with it.
    return detector.get("/seed_session")[0] == 405 and detector.get("/openapi.json")[0] != 405


NEMO_GYM = Protocol(
    "nemo_gym",
    "NeMo Gym",
    NemoGymClient,
    "envusers.locustfiles.nemo_gym",
    _detect,
    lambda target: with_lasting_sessions(Traits(calls_change_connections=True, answers_unknown_sessions=True)),
    user="NemoGymUser",
    official_client=OfficialClient("NeMo Gym's ServerClient", idle_reuse_s=15),
    bundled_server=lambda episodes: ["--env", "nemo-gym"],
    refused_options=one_episode_and_a_close,
)
