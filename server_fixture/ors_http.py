"""Serves the shop over ORS (the Open Reward Standard), with the replies of ``ors-sdk`` 0.1."""

import asyncio
import functools
import uuid

from aiohttp import web

from .faults import BROKEN_JSON, Disconnect, EnvError, Hang, HttpError, Malformed
from .http_server import Handler, HttpServer, Operation, json_response, read_body
from .ors_env import CallResult, OrsEnv
from .ors_stream import EventStream, text_blocks
from .ors_tasks import ENV_NAME, add_task_routes, find_task
from .sandboxes import sandbox_opener
from .sessions import AtCapacity, Session, Sessions
from .shop_env import TASK, server_error
from .shop_tools import listing
from .validation import Invalid, Json, nullable, object_schema
from .worker import Call

_CREATE = object_schema(
    {},
    {
        "env_name": nullable("string"),
        "task_spec": nullable("object"),
        "split": nullable("string"),
        "index": nullable("integer"),
        "secrets": nullable("object"),
    },
    strict=True,
)
_CALL = object_schema(
    {"name": {"type": "string"}, "input": {"type": "object"}}, {"task_id": nullable("string")}, strict=True
)
_TOOL_LIST = [
    tool if tool["input_schema"]["properties"] else tool | {"input_schema": None} for tool in listing("input_schema")
]


def add_ors_routes(server: HttpServer) -> None:
    routes = _Routes(server)
    server.add_info_route("/health", lambda: {"status": "ok"})
    add_task_routes(server)
    operation: Operation
    for operation in (routes.create_session, routes.create, routes.ping, routes.delete, routes.delete_session):
        server.add_operation("POST", f"/{operation.__name__}", operation)
    for operation in (routes.tools, routes.task_tools, routes.prompt):
        server.add_operation("GET", f"/{ENV_NAME}/{operation.__name__}", operation)
    server.add_operation("POST", f"/{ENV_NAME}/call", routes.call)

    async def redirect_to_env(handler: Handler, request: web.BaseRequest) -> web.StreamResponse:
        first_part = request.path.strip("/").partition("/")[0]
        if first_part == ENV_NAME or server.has_route(f"/{first_part}"):
            return await handler(request)
        return web.Response(status=308, headers={"Location": f"/{ENV_NAME}{request.raw_path}"})

    server.add_middleware(redirect_to_env)


class _Routes:
    """Each public method serves the route of the same name."""

    def __init__(self, server: HttpServer) -> None:
        self._server = server
        self._worker = worker = server.worker
        make_env = functools.partial(OrsEnv, worker, open_sandbox=sandbox_opener(worker, "shop"))
        # In ORS it is the client that pings, so a session expires when its client has gone silent.
        self._sessions: Sessions[OrsEnv] = Sessions(worker, make_env, idle_ending="ping_timeout")

    async def create_session(self, request: web.BaseRequest, _: Call) -> web.StreamResponse:
        """Hand out an id. The session exists only after ``/create``."""
        await self._worker.wait_for_connect()
        stream = await EventStream.open(request)
        await stream.send("task_id", str(uuid.uuid4()))
        await stream.send("end", "")
        return stream.response

    async def create(self, request: web.BaseRequest, _: Call) -> web.Response:
        """Open the session and answer at once. Its setup runs afterwards, and later requests wait for it."""
        session_id = _session_id(request)
        _chosen_task(await read_body(request, _CREATE))
        if self._sessions.find(session_id):
            raise HttpError(400, "Session already exists")
        try:
            self._sessions.open_named(session_id).env.start_setup()
        except AtCapacity as at_capacity:
            raise HttpError(503, str(at_capacity)) from None
        return json_response({"sid": session_id})

    async def ping(self, request: web.BaseRequest, _: Call) -> web.Response:
        with self._sessions.using(self._session(request)):
            self._worker.counts.add("pings")
        return json_response({"status": "ok"})

    async def delete(self, request: web.BaseRequest, _: Call) -> web.Response:
        session_id = _session_id(request)
        self._worker.counts.add("served.close")
        if session := self._sessions.find(session_id):
            await self._sessions.close(session)
        return json_response({"sid": session_id})

    async def delete_session(self, request: web.BaseRequest, _: Call) -> web.Response:
        """This frees nothing, as on the real server."""
        return json_response({"sid": _session_id(request)})

    async def tools(self, request: web.BaseRequest, _: Call) -> web.Response:
        self._worker.counts.add("served.list_tools")
        return json_response({"tools": _TOOL_LIST})

    async def task_tools(self, request: web.BaseRequest, call: Call) -> web.Response:
        await self._ready_session(request)
        return await self.tools(request, call)

    async def prompt(self, request: web.BaseRequest, _: Call) -> web.Response:
        await self._ready_session(request)
        return json_response(text_blocks(TASK))

    async def call(self, request: web.BaseRequest, call: Call) -> web.StreamResponse:
        """Start a call, or resume the one that ``task_id`` names, and stream its result."""
        body = await read_body(request, _CALL)
        session = await self._ready_session(request)
        task_id, fault = body.get("task_id"), None
        if task_id is None:
            try:
                call.begin_turn("served.tool_call")
            except (EnvError, Hang, Disconnect, Malformed) as injected:
                fault = injected
            task_id = session.env.start_call(self._run(session, body, fault))
        else:
            self._worker.counts.add("resumed_calls")

        stream = await EventStream.open(request)
        task = session.env.calls.get(task_id)
        if task is None:
            await stream.send("error", "unknown task_id")
            return stream.response
        await stream.send("task_id", task_id)
        interval_s = self._worker.options.ping_interval
        if isinstance(fault, Hang):
            await stream.ping_until_done(self._server.connection_loss(request), interval_s)
        if isinstance(fault, Hang | Disconnect):
            raise fault
        await stream.ping_until_done(task, interval_s)
        if task.cancelled():
            await stream.send("error", "Session deleted")
        elif isinstance(fault, Malformed):
            await stream.send("end", BROKEN_JSON.decode())
        else:
            await stream.send_result(body["name"], task.result(), self._worker.padding)
        return stream.response

    async def _run(self, session: Session[OrsEnv], body: Json, fault: Exception | None) -> CallResult:
        """Run the tool unless it is to fail. The other faults affect only the stream, so resuming gives the result."""
        if isinstance(fault, EnvError):
            return CallResult(server_error(body["name"], fault))
        with self._sessions.using(session) as env:
            return await env.run_and_score(body["name"], body["input"])

    def _session(self, request: web.BaseRequest) -> Session[OrsEnv]:
        if session := self._sessions.find(_session_id(request)):
            return session
        raise HttpError(404, "Active environment not found")

    async def _ready_session(self, request: web.BaseRequest) -> Session[OrsEnv]:
        """Wait for the session's setup. Raises HttpError or Disconnect if the setup failed."""
        session = self._session(request)
        with self._sessions.using(session) as env:
            if not env.setup.done():
                await asyncio.wait([env.setup])
        if session.ended:
            raise HttpError(410, "Session deleted")
        if isinstance(failure := env.setup.result(), Disconnect):
            raise Disconnect
        if failure:
            raise HttpError(500, f"RuntimeError: {failure}")
        return session


def _session_id(request: web.BaseRequest) -> str:
    if session_id := request.headers.get("X-Session-ID"):
        return session_id
    raise HttpError(400, "X-Session-ID header is required")


def _chosen_task(body: Json) -> Json:
    """Return the task that the body of ``/create`` asks for. Raises Invalid or HttpError."""
    given = {name for name in ("task_spec", "split", "index") if body.get(name) is not None}
    if given not in ({"task_spec"}, {"split", "index"}):
        raise Invalid("value_error", "body", "Give either task_spec, or both split and index", body)
    if (env_name := body.get("env_name")) is not None and env_name.lower() != ENV_NAME:
        raise HttpError(404, f"unknown environment {env_name!r}")
    return dict(body["task_spec"]) if "task_spec" in given else find_task(body["split"], body["index"])
