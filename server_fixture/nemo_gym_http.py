"""Serves the shop as a NeMo Gym resources server, with the replies of ``nemo-gym`` 0.7."""

import functools
import os
import re
from contextvars import ContextVar

import orjson
from aiohttp import web

from . import nemo_gym_schemas as schemas
from .faults import Disconnect, EnvError, HttpError
from .http_server import Handler, HttpServer, Operation, json_response, read_body, read_object
from .sandboxes import sandbox_opener
from .sessions import AtCapacity, Session, Sessions
from .shop_env import ShopEnv
from .shop_tools import TOOLS
from .validation import check_body
from .worker import Call, Worker

_COOKIE = "ShopResourcesServer___shop"
_SESSION_ID_FORMAT = re.compile(r"[0-9a-f]{32}")
_COOKIE_ATTRIBUTES = "path=/; Max-Age=1209600; httponly; samesite=lax"
_session_id: ContextVar[str] = ContextVar("session_id")
"""This is the session id of the request that is being served."""


def add_nemo_gym_routes(server: HttpServer) -> None:
    routes = _Routes(server.worker)
    for path in ("/", "/health", "/healthz", "/livez", "/readyz"):
        server.add_info_route(path, lambda: {"status": "ok"})
    server.add_info_route("/openapi.json", functools.cache(schemas.openapi))
    operations: dict[str, Operation] = {name: functools.partial(routes.call_tool, name) for name in TOOLS}
    operations |= {"seed_session": routes.seed, "verify": routes.verify, "close_session": routes.close}
    for name, operation in operations.items():
        server.add_operation("POST", f"/{name}", functools.partial(_with_error_replies, operation))

    async def keep_session_cookie(handler: Handler, request: web.BaseRequest) -> web.StreamResponse:
        """Set the cookie on every reply but a 500. A missing or damaged cookie silently gets a new id."""
        session_id = request.cookies.get(_COOKIE, "")
        if not _SESSION_ID_FORMAT.fullmatch(session_id):
            session_id = os.urandom(16).hex()
        elif request.method == "POST" and not server.has_route(request.path):
            # The agent called a tool that does not exist.
            server.worker.counts.add("served.tool_call")
            server.worker.counts.add("agent_errors")
        _session_id.set(session_id)
        response = await handler(request)
        if response.status != 500:
            response.headers["Set-Cookie"] = f"{_COOKIE}={session_id}; {_COOKIE_ATTRIBUTES}"
        return response

    server.add_middleware(keep_session_cookie)


async def _with_error_replies(operation: Operation, request: web.BaseRequest, call: Call) -> web.StreamResponse:
    try:
        return await operation(request, call)
    except AtCapacity as at_capacity:
        raise HttpError(503, str(at_capacity)) from None
    except EnvError as error:
        return json_response(repr(RuntimeError(str(error))), 500)


class _Routes:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._options = worker.options
        make_env = functools.partial(ShopEnv, worker, open_sandbox=sandbox_opener(worker, "shop"))
        self._sessions: Sessions[ShopEnv] = Sessions(worker, make_env)

    async def seed(self, request: web.BaseRequest, _: Call) -> web.Response:
        """Start an episode. With the cookie of a session that is still open, it continues from that session's state."""
        body = await read_body(request, schemas.SEED)
        await self._worker.wait_for_connect()
        is_new = not self._find()
        session = self._find_or_open()
        try:
            with self._sessions.using(session) as env:
                await env.set_up()
        except BaseException:
            # The client gets no cookie, so it could never close this session.
            if is_new:
                self._sessions.end(session, "server")
            raise
        if "resources_session_id" not in body:
            return json_response({})
        return json_response(
            {"resources_session_id": body["resources_session_id"], "resources_tools": None, "sandbox_access": None}
        )

    async def call_tool(self, name: str, request: web.BaseRequest, call: Call) -> web.Response:
        """Run a tool. If the cookie names no open session, this silently starts one with an empty shop."""
        arguments = await read_object(request)
        with self._sessions.using(self._find_or_open()) as env:
            try:
                outcome = await env.call_tool(call, name, arguments, start=True)
            except Disconnect:
                # Only the reply is lost. The official client then sends the call again, so that it runs twice.
                await env.run_tool(name, arguments, start=True)
                raise
        if outcome.status == 500:
            raise EnvError(outcome.detail)
        if outcome.status == 422:
            check_body(arguments, TOOLS[name]["schema"])
        result = orjson.Fragment(outcome.text if outcome.ok else outcome.detail)
        padding = self._worker.padding
        return json_response({"result": result, "padding": padding} if padding else result, outcome.status)

    async def verify(self, request: web.BaseRequest, _: Call) -> web.Response:
        body = await read_body(request, schemas.VERIFY)
        self._worker.counts.add("served.verify")
        reward = 0.0
        if session := self._find():
            reward = await self._score(session)
            if self._options.free_session_on == "verify":
                await self._sessions.close(session)
        else:
            await self._worker.wait_for_verifier()
        masked = self._worker.faults.should_inject(self._options.masked_verify_rate, "field_faults.masked_verify")
        return json_response(
            {
                "responses_create_params": body["responses_create_params"],
                "response": body["response"],
                "reward": 0.0 if masked else reward,
                "mask_sample": masked,
                "failure_kind": self._options.failure_kind if masked else None,
                "failure_reason": "injected fault" if masked else None,
            }
        )

    async def close(self, request: web.BaseRequest, _: Call) -> web.Response:
        body = await read_body(request, schemas.CLOSE)
        self._worker.counts.add("served.close")
        if self._options.free_session_on != "never" and (session := self._find()):
            await self._sessions.close(session)
        return json_response({"resources_session_id": body["resources_session_id"]})

    async def _score(self, session: Session[ShopEnv]) -> float:
        with self._sessions.using(session) as env:
            await self._worker.wait_for_verifier()
            check = await env.check_solved(start=True)
        if not check.ok:
            raise EnvError(check.detail)
        return self._worker.reported_reward(float(check.text == "true"))

    def _find(self) -> Session[ShopEnv] | None:
        return self._sessions.find(_session_id.get())

    def _find_or_open(self) -> Session[ShopEnv]:
        return self._find() or self._sessions.open_named(_session_id.get())
