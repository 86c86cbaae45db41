"""Serves OpenEnv's plain HTTP routes. Each request gets a new environment and takes no session slot."""

import contextlib

from aiohttp import web

from .env import SteppedEnv
from .http_server import HttpServer, json_response, read_object
from .sessions import Sessions
from .validation import Invalid, field
from .worker import Call

_STATE_SCHEMA = {
    "title": "State",
    "type": "object",
    "properties": {
        "episode_id": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "step_count": {"type": "integer", "minimum": 0},
    },
}


def add_descriptions(server: HttpServer, env: type[SteppedEnv]) -> None:
    schemas = {
        "action": env.action_schema,
        "observation": env.observation_schema,
        "state": _STATE_SCHEMA,
        "reset_observation": env.observation_schema,
    }
    metadata = {"name": env.name, "description": env.description, "version": "1.0.0"}
    unset_metadata = dict.fromkeys(("readme_content", "author", "documentation_url"))
    server.add_info_route("/schema", lambda: schemas)
    server.add_info_route("/metadata", lambda: metadata | unset_metadata)


def add_episode_routes(server: HttpServer, sessions: Sessions[SteppedEnv]) -> None:
    """Add ``/reset``, ``/step`` and ``/state`` as ``--http-mode`` asks."""

    async def reset(request: web.BaseRequest, _: Call) -> web.Response:
        data = await read_object(request)
        if (field(data, "seed", "integer", None) or 0) < 0:
            raise Invalid("greater_than_equal", "seed", "Input should be greater than or equal to 0", data["seed"])
        with contextlib.closing(sessions.make_env(True)) as env:
            return json_response({**await env.reset(data), "metadata": None})

    async def step(request: web.BaseRequest, call: Call) -> web.Response:
        action = field(await read_object(request), "action", "object")
        with contextlib.closing(sessions.make_env(True)) as env:
            return json_response({**await env.step(call, action), "metadata": None})

    async def state(*_: object) -> web.Response:
        with contextlib.closing(sessions.make_env(True)) as env:
            return json_response(env.state())

    async def refuse(*_: object) -> web.Response:
        return json_response({"detail": "This environment keeps state between calls. Use the WebSocket at /ws."}, 400)

    mode = server.worker.options.http_mode
    if mode != "production":
        server.add_operation("POST", "/reset", refuse if mode == "awm" else reset)
        server.add_operation("POST", "/step", refuse if mode == "awm" else step)
        server.add_operation("GET", "/state", state)
