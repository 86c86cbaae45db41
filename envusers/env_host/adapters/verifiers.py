"""verifiers, whose envs call the model. A turn lasts from one scripted reply until the env's next request."""

import asyncio
import contextvars
import functools
import itertools
import json
import logging
import os
import shutil
import sys
import types
from importlib import import_module
from typing import Any

from ..places import describe_error, describe_traceback
from ..values import plain
from .base import TEXT_SCHEMA, Adapter, BadEnv, Reported, Turn, text_of
from .chat import ChatEndpoint, Message

HOSTED = ["primeintellect.ai", "pinference.ai", "openai.com"]
"""The services that verifiers reaches by default, for sandboxes, tunnels, uploads, the policy and judges."""

_KEY_VARIABLE = "ENVUSERS_SCRIPTED_KEY"
_MOST_TASKS = 200
_MOST_LAST_REPLIES = 100
_swallowed: contextvars.ContextVar[list[BaseException]] = contextvars.ContextVar("swallowed")
"""The exceptions of this episode that verifiers has turned into text or into a reward of 0."""
_refused: list[BadEnv] = []
"""The latest refusal. Libraries hide it behind errors of their own, and a name is looked up outside any episode."""


def refuse_hosted(event: str, arguments: tuple[Any, ...]) -> None:
    """An audit hook that stops a hosted service's name from being looked up."""
    if event == "socket.getaddrinfo":
        name = arguments[0].decode() if isinstance(arguments[0], bytes) else str(arguments[0])
        if any(f".{name}".lower().rstrip(".").endswith(f".{domain}") for domain in HOSTED):
            _refuse(f"the hosted service {name}")


def _refuse(what: str) -> None:
    error = BadEnv(f"it asked for {what}, which envusers never allows: point it at a local one with --env-kwargs")
    _refused[:] = [error]
    raise error


def adapter_for_version(name: str, kwargs: dict[str, Any]) -> Adapter:
    sys.addaudithook(refuse_hosted)
    # Through a proxy, the names would not be looked up here.
    os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(
        [*filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY")]), "127.0.0.1", *HOSTED]
    )
    os.environ[_KEY_VARIABLE] = "scripted"
    folder = os.getcwd()
    if name.endswith(".py"):
        folder, name = os.path.split(os.path.abspath(name).removesuffix(".py"))
    # Tool servers are processes of their own, which import the env too.
    sys.path.insert(0, folder)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (folder, os.environ.get("PYTHONPATH"))))
    import_module("verifiers")
    try:
        module = import_module(name.rpartition("/")[2].partition("@")[0].replace("-", "_"))
    except ModuleNotFoundError:
        if hasattr(sys.modules["verifiers"], "load_environment"):
            raise
        module = None  # It may be one of the tasksets inside verifiers.
    return (Legacy if hasattr(module, "load_environment") else Current)(name, kwargs)


class _Verifiers(Adapter):
    runner, is_async = "asyncio", True

    def __init__(self, name: str, kwargs: dict[str, Any]) -> None:
        super().__init__(name, kwargs)
        self._shared = types.SimpleNamespace(starting=None, chat=ChatEndpoint())
        """What all sessions of the process share. As in training, that includes the env."""
        self._rollout: asyncio.Future[float] | None = None

    async def start(self, shared: Any, base_url: str) -> None:
        """Set `shared.env`, and `shared.rows` to the tasks as JSON."""
        raise NotImplementedError

    async def roll_out(self, row: dict[str, Any], model: str) -> float:
        """Play a whole episode and return its reward."""
        raise NotImplementedError

    async def describe(self) -> dict[str, Any]:
        await self.open()
        return {"action_schema": TEXT_SCHEMA, "reads_text": True, "scores": True, "reset_data": self._shared.rows}

    async def open(self) -> None:
        async def start() -> None:
            await self.start(shared, await shared.chat.start())
            _refused.clear()  # The env has loaded without that service.

        shared = self._shared
        shared.starting = shared.starting or asyncio.ensure_future(start())
        await asyncio.shield(shared.starting)
        self.env = shared.env

    async def reset(self, row: dict[str, Any]) -> Turn:
        await self.close()
        self._model, self._reply = self._shared.chat.new_model(), None
        _swallowed.set(errors := list[BaseException]())
        self._errors, self._is_scored, self._calls = errors, False, 0
        self._rollout = asyncio.ensure_future(self.roll_out(row, self._model))
        self.tools = None
        turn: Turn = await self.call(self._next_request)
        return turn

    async def _next_request(self, reply: Message | None = None) -> Turn:
        assert self._rollout is not None
        if self._reply is not None and reply is not None and not self._reply.done():
            self._reply.set_result(reply)
        asked = asyncio.ensure_future(self._shared.chat.episodes[self._model].get())
        try:
            await asyncio.wait([asked, self._rollout], return_when=asyncio.FIRST_COMPLETED)
            request, self._reply = asked.result() if asked.done() else (None, None)
        finally:
            asked.cancel()
        if _refused:
            raise BadEnv(*_refused[0].args)
        if self._errors:
            raise self._errors.pop(0)
        if request is None:
            reward, self._is_scored = None if self._is_scored else self._rollout.result(), True
            return Turn({}, reward, True)
        if self.tools is None and (tools := [each["function"] for each in request.get("tools") or ()]):
            self.tools = [{"name": each["name"], "input_schema": each.get("parameters")} for each in tools]
        news = [*itertools.takewhile(lambda each: each["role"] != "assistant", reversed(request["messages"]))][::-1]
        if not news or news[0]["role"] != "tool":
            return Turn([{"role": each["role"], "content": each.get("content")} for each in news])
        if str(result := news[0].get("content")).startswith("Error executing tool"):
            raise Reported(str(result))
        return Turn({"result": result})

    async def step(self, action: dict[str, Any]) -> Turn:
        turn: Turn = await self.call(self._next_request, {"content": text_of(action)})
        return turn

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> Turn:
        self._calls += 1
        function = {"name": name, "arguments": json.dumps(arguments)}
        call = {"index": 0, "id": f"call_{self._calls}", "type": "function", "function": function}
        turn: Turn = await self.call(self._next_request, {"content": None, "tool_calls": [call]})
        return turn

    async def score(self, arguments: dict[str, Any]) -> Turn:
        """Only the env can end an episode, so it gets the last reply again until it does."""
        for _ in range(_MOST_LAST_REPLIES):
            if (turn := await self.step({"text": arguments.get("final_answer") or "Done."})).done:
                return turn
        raise BadEnv(f"it did not end after {_MOST_LAST_REPLIES} more replies: limit its turns with --env-kwargs")

    async def close(self) -> None:
        rollout, self._rollout = self._rollout, None
        if rollout is not None:
            rollout.cancel()
            if self._reply is not None:
                self._reply.cancel()
            del self._shared.chat.episodes[self._model]
            await self.call(asyncio.wait, [rollout])


class _KeepsExceptions(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if "reward" in record.funcName and (error := sys.exc_info()[1]) is not None:
            _swallowed.get([]).append(Reported(f"a reward function raised {describe_error(error)}"))


class Legacy(_Verifiers):
    """The API up to 0.3: a module with `load_environment`."""

    async def start(self, shared: Any, base_url: str) -> None:
        verifiers: Any = import_module("verifiers")
        shared.env = verifiers.load_environment(self.name, **self.kwargs)
        logging.getLogger("verifiers").addHandler(handler := _KeepsExceptions(logging.ERROR))
        logging.getLogger().addHandler(handler)
        call_tool = verifiers.ToolEnv.call_tool

        @functools.wraps(call_tool)
        async def call_and_keep_exception(*arguments: Any, **keywords: Any) -> Any:
            try:
                return await call_tool(*arguments, **keywords)
            except Exception as error:
                _swallowed.get([]).append(error)
                raise

        verifiers.ToolEnv.call_tool = call_and_keep_exception
        try:
            data = shared.env.get_dataset()
        except ValueError:
            data = shared.env.get_eval_dataset()
        shared.rows = plain(list(itertools.islice(data, _MOST_TASKS)))
        config = verifiers.ClientConfig(api_base_url=base_url, api_key_var=_KEY_VARIABLE, max_retries=0)
        shared.client = import_module("verifiers.clients").resolve_client(config)

    async def roll_out(self, row: dict[str, Any], model: str) -> float:
        if "prompt" not in row:
            raise BadEnv("a row of --reset-data must be a row of the env's data set, with its `prompt`")
        (output,) = await self.env.run_group([{"example_id": 0, **row}], self._shared.client, model, {})
        if error := output.get("error"):
            raise Reported(str(error.get("error_chain_repr", error) if isinstance(error, dict) else error))
        return float(output["reward"])


class Current(_Verifiers):
    """The API of 0.4: a package with a taskset. `--env-kwargs` is the env's config."""

    def __init__(self, name: str, kwargs: dict[str, Any]) -> None:
        super().__init__(name, kwargs)
        self._loaders = import_module("verifiers.v1.utils.loaders")
        config = {**kwargs, "taskset": {**kwargs.get("taskset", {}), "id": name}}
        roles = import_module("verifiers.v1.configs.agent").agent_config_fields(self._resolved(config))
        for role in roles:
            # The default harness would run the generated calls as shell commands.
            local = {"runtime": {"type": "subprocess"}, "harness": {"id": "null"}}
            config[role] = {**local, **kwargs.get(role, {}), "model": None, "client": None}
        self._config = self._resolved(config)
        _keep_runtimes_local()

    def _resolved(self, config: dict[str, Any]) -> Any:
        return self._loaders.resolve_env_config(json.loads(json.dumps(config)))

    async def start(self, shared: Any, base_url: str) -> None:
        shared.env = self._loaders.load_environment(self._config)
        shared.tasks = list(itertools.islice(shared.env.taskset, _MOST_TASKS))
        shared.rows = [task.data.model_dump(mode="json", exclude_none=True) for task in shared.tasks]
        shared.clients = import_module("verifiers.v1.clients")
        shared.client = shared.clients.EvalClientConfig(base_url=base_url, api_key_var=_KEY_VARIABLE)
        shared.serving = shared.env.serving()
        await shared.serving.__aenter__()

    async def roll_out(self, row: dict[str, Any], model: str) -> float:
        shared = self._shared
        if row in shared.rows:
            task = shared.tasks[shared.rows.index(row)]
        else:
            like = shared.tasks[0]
            task = type(like)(type(like.data).model_validate(row), like.config)
        episode = await self.env.run_episode(task, shared.clients.ModelContext(model=model, client=shared.client))
        for error in itertools.chain(episode.errors, *(trace.errors for trace in episode.traces)):
            raise Reported(describe_traceback(f"{error.type}: {error.message}", error.traceback or ""))
        return float(episode.traces[0].reward)


def _keep_runtimes_local() -> None:
    runtimes: Any = import_module("verifiers.v1.runtimes")
    runtime_class, prepare = runtimes._runtime_cls, runtimes.SubprocessRuntime.prepare_uv_script
    chat_program = import_module("verifiers.v1.harnesses.null.harness").CHAT_PROGRAM_SOURCE

    def local_runtime_class(config: Any) -> Any:
        return found if (found := runtime_class(config)).is_local else _refuse(f"a hosted sandbox ({config.type})")

    async def prepare_without_downloads(runtime: Any, script: Any, *arguments: Any, **keywords: Any) -> Any:
        # verifiers would install the harness's packages, which it has itself, and would download uv for that.
        if script == chat_program:
            return [sys.executable, "-c", script]
        if shutil.which("uv") is None:
            raise BadEnv("it runs a script with uv, which is not on PATH: install uv")
        return await prepare(runtime, script, *arguments, **keywords)

    runtimes._runtime_cls = local_runtime_class
    runtimes.SubprocessRuntime.prepare_uv_script = prepare_without_downloads
