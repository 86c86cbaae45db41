"""ORS, the Open Reward Standard: a session is named in a header, and each tool call is answered by a stream."""

from base64 import b64encode
from typing import Any
from urllib.parse import quote

from envusers.core.errors import EnvFailure
from envusers.core.official_client import OfficialClient
from envusers.protocols.descriptor import Protocol, Traits, one_episode_a_session
from envusers.protocols.detect import Detector
from envusers.protocols.http_client import HttpClient, HttpResponse
from envusers.protocols.replies import NOT_SENT, Reply, ReportedError, read_tools
from envusers.transport.messages import encode
from envusers.workload.tools import Tool

_SESSION = "X-Session-ID"
_CREATE_FIELDS = frozenset({"env_name", "split", "index", "task_spec", "secrets", "toolset_name"})
_MOST_TASKS = 10_000


class OrsClient(HttpClient):
    request_type = "ORS"
    token_header = "X-API-Key"
    ping_every_s = 10.0
    _env_route = ""
    _terminal_tool: tuple[str, str | None] | None = None
    """The name and the argument of the unlisted tool that grades the policy's last message."""
    _is_finished = False

    def read_facts(self) -> dict[str, Any]:
        match self.get("/list_environments"):
            case [str(env), *others]:
                facts: dict[str, Any] = {"env": env, "notes": []}
            case other:
                raise EnvFailure("protocol", "the server lists no environment", other)
        if others:
            names = ", ".join(map(repr, others[:10]))
            facts["notes"].append(f"The default env is {env!r}. To play {names}, give `env_name` in --reset-data.")
        try:
            facts["reset_data"] = self._list_tasks(env)
        except EnvFailure as failure:
            # An env need not list its tasks, and the user may have given some.
            facts["notes"].append(f"The tasks of {env!r} could not be listed ({failure.reason}).")
        return facts

    def _list_tasks(self, env: str) -> list[dict[str, Any]]:
        """Return the tasks of the training splits, or of all splits if there is none for training."""
        route, rows = _route_of(env), []
        splits = self.get(f"{route}/splits")
        if not isinstance(splits, list) or not all(isinstance(each, dict) and "name" in each for each in splits):
            raise EnvFailure("protocol", "the list of splits is malformed", splits)
        splits = [split for split in splits if split.get("type") == "train"] or splits
        for split in splits:
            count = self.post(f"{route}/num_tasks", {"split": split["name"]}).get("num_tasks")
            if not isinstance(count, int):
                raise EnvFailure("protocol", "the number of tasks is malformed", count)
            taken = min(count, max(1, _MOST_TASKS // len(splits)))
            rows += [{"split": split["name"], "index": place * count // taken} for place in range(taken)]
        return rows

    def connect(self) -> None:
        response = _checked(self.request("POST", "/create_session", {}))
        session: object
        if response.is_stream:
            events = {event.name: event.data for event in response.events(until=("end", "error"))}
            if "error" in events:
                raise EnvFailure("server_error", "the server could not create a session", events["error"])
            session = events.get("task_id", "").strip()
        else:
            session = answer.get("sid") if isinstance(answer := response.json(), dict) else None
        if not (isinstance(session, str) and session and session.isascii() and session.isprintable()):
            raise EnvFailure("protocol", "the server gave no usable session id", session)
        self.headers[_SESSION] = session

    def reset(self, data: dict[str, Any]) -> Reply:
        """`/create` answers before the env is set up, so the reset lasts until the prompt has arrived."""
        task = self._task_for(data)
        self._env_route = _route_of(str(task["env_name"]))
        response = self._create(task)
        if response.status in (400, 404, 422):
            raise EnvFailure("reset_failed", "the server refused the task: check --reset-data", response.body)
        _checked(response)
        self.keep_alive(self.ping_every_s, lambda pinger: _checked(pinger.request("POST", "/ping")))
        blocks = _checked(self.request("GET", f"{self._env_route}/prompt")).json()
        if not isinstance(blocks, list):
            raise EnvFailure("protocol", "the prompt is not a list of blocks", blocks)
        return Reply({"blocks": blocks})

    def _create(self, task: dict[str, Any]) -> HttpResponse:
        """`openreward` reads the secrets from a header and forbids them in the body, where `ors-sdk` reads them."""
        if not isinstance(secrets := task.get("secrets"), dict):
            return self.request("POST", "/create", task)
        encoded = b64encode(encode({name: {"value": value} for name, value in secrets.items()})).decode()
        if self.target.facts.get("forbids_secrets"):
            task = {key: value for key, value in task.items() if key != "secrets"}
        response = self.request("POST", "/create", task, headers={"X-Secrets": encoded})
        if response.status == 422 and "secrets" in task and b'"secrets"' in response.body:
            self.target.facts["forbids_secrets"] = True
            return self._create(task)
        return response

    def _task_for(self, data: dict[str, Any]) -> dict[str, Any]:
        """A row that holds only the fields of `/create` is its body. Any other row is the task itself."""
        facts = self.target.facts
        task = {"env_name": facts["env"], **(data if data.keys() <= _CREATE_FIELDS else {"task_spec": data})}
        if "task_spec" in task or {"split", "index"} <= task.keys():
            return task
        return {**(facts.get("reset_data") or [{"task_spec": {}}])[0], **task}

    def list_tools(self) -> list[Tool]:
        match _checked(self.request("GET", f"{self._env_route}/task_tools")).json():
            case {"tools": tools} as listing:
                if isinstance(terminal := listing.get("terminal_tool"), dict):
                    self._terminal_tool, self.reads_text = (str(terminal.get("name")), terminal.get("arg")), True
                return read_tools(tools)
            case other:
                raise EnvFailure("protocol", "the tool list is malformed", other)

    def call_tool(self, name: str, arguments: dict[str, Any]) -> Reply:
        response = _checked(self.request("POST", f"{self._env_route}/call", {"name": name, "input": arguments}))
        pieces = []
        for event in response.events(until=("end", "error")):
            if event.name == "error":
                raise ReportedError(EnvFailure("server_error", "the tool raised an exception", event.data), "crash")
            if event.name in ("chunk", "end"):
                pieces.append(event.data)
        match self.parse_json("".join(pieces)):
            case {"ok": True, "output": {"blocks": list(blocks), "finished": bool(finished)} as output}:
                self._is_finished = finished
                observation = {"blocks": blocks, "metadata": output.get("metadata")}
                reply = Reply(observation, self.read_reward(output.get("reward")), finished)
                return self.check_result({"content": blocks}, self.check_result(observation, reply))
            case {"ok": False, "error": str(words)}:
                raise ReportedError(EnvFailure("server_error", "the server refused the call", words), "bad_call")
            case other:
                raise EnvFailure("protocol", "the tool's result is malformed", other)

    @property
    def has_verifier(self) -> bool:
        return self._terminal_tool is not None

    def verify_episode(self, arguments: dict[str, Any]) -> Reply:
        assert self._terminal_tool is not None
        name, argument = self._terminal_tool
        if self._is_finished:
            return NOT_SENT
        reply = self.call_tool(name, {str(argument): arguments.get("final_answer") or ""} if argument else {})
        return reply._replace(done=True)

    def close(self) -> None:
        """Only `/delete` frees the env. The official client sends `/delete_session` after it."""
        if self.outlives_connection:
            _checked(self.request("POST", "/delete"))
            _checked(self.request("POST", "/delete_session"))

    @property
    def outlives_connection(self) -> bool:
        return _SESSION in self.headers


def _route_of(env: str) -> str:
    return "/" + quote(env, safe="", errors="replace")


def _checked(response: HttpResponse) -> HttpResponse:
    if response.status == 410 or (response.status == 404 and b"Active environment" in response.body):
        reason = "the server does not know the session"
        raise EnvFailure("session_lost", reason, response.body, code="unknown_session")
    if response.status == 503 and response.header("X-Backend-State") == "starting":
        raise EnvFailure("capacity", "the env was still starting when the server stopped waiting", response.body)
    return response.check()


def _detect(detector: Detector) -> bool:
    envs = detector.get_value("/list_environments", OrsClient)
    return isinstance(envs, list) and all(isinstance(env, str) for env in envs)


ORS = Protocol(
    "ors",
    "ORS",
    OrsClient,
    "envusers.locustfiles.ors",
    _detect,
    lambda target: Traits(calls_change_connections=True),
    user="OrsUser",
    connections=2,
    official_client=OfficialClient("the ORS SDK's client", idle_reuse_s=15),
    bundled_server=lambda episodes: ["--env", "ors"],
    refused_options=one_episode_a_session,
)
