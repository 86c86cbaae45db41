"""Serves a batched vector env, with the request and reply formats of OmniGuard."""

import functools

from aiohttp import web

from .faults import EnvError, HttpError
from .http_server import HttpServer, Operation, json_response, read_object
from .options import MAX_ENVS
from .validation import Invalid, Json, first_violation, object_schema
from .vector_env import ACTIONS, OBSERVATION_KEYS
from .vector_pool import VectorPool
from .worker import Call, Worker

_VERSION = "1.0.0"
_MAX_BATCH = 512
_strict = functools.partial(object_schema, strict=True)
_RESET_ITEM = _strict({"env_id": {"type": "integer"}}, {"task_name": {"type": "string"}})
_ACTION = _strict(
    {"env_id": {"type": "integer"}, "action_type": {"type": "string", "enum": ACTIONS}},
    {
        "confidence": {"type": "number", "minimum": 0, "maximum": 1},
        "rationale": {},
        "mcp_restrictions": {},
        "metadata": {"type": "object"},
    },
)
_RESET = _strict({}, {"items": {"type": "array", "items": _RESET_ITEM, "maxItems": _MAX_BATCH}})
_STEP = _strict({"actions": {"type": "array", "items": _ACTION, "minItems": 1, "maxItems": _MAX_BATCH}}, {})
_RESIZE = _strict({"count": {"type": "integer", "minimum": 0, "maximum": MAX_ENVS}}, {})
_INFO = {
    "action_space": {"actions": ACTIONS},
    "observation_space": {"keys": OBSERVATION_KEYS},
    "reward_range": [-1.0, 0.5],
}


async def add_vector_routes(server: HttpServer) -> None:
    """Start the pool and serve it. Raises EnvError if an env does not start."""
    pool = VectorPool(server.worker)
    await pool.resize(server.worker.options.num_envs)
    routes = _Routes(server.worker, pool)
    server.add_operation("POST", "/reset", functools.partial(_with_error_replies, "reset", routes.reset))
    server.add_operation("POST", "/step", functools.partial(_with_error_replies, "step", routes.step))
    server.add_operation("PUT", "/envs", functools.partial(_with_error_replies, "resize", routes.resize))
    server.add_info_route("/envs", routes.count)
    server.add_info_route("/healthz", routes.health)
    server.add_info_route("/readyz", routes.readiness)
    server.add_info_route("/metrics", routes.metrics)
    server.add_info_route("/info", lambda: _INFO)
    server.add_info_route("/metadata", lambda: {"service": "vector", "runtime": routes.count()})


async def _with_error_replies(
    name: str, operation: Operation, request: web.BaseRequest, call: Call
) -> web.StreamResponse:
    try:
        return await operation(request, call)
    except EnvError as error:
        raise HttpError(500, f"{name} failure: {error}") from None


class _Routes:
    def __init__(self, worker: Worker, pool: VectorPool) -> None:
        self._worker = worker
        self._pool = pool

    async def reset(self, request: web.BaseRequest, _: Call) -> web.Response:
        items = (await _read(request, _RESET)).get("items")
        if not items:
            self._worker.counts.add("reset_all")
            items = [{"env_id": env_id} for env_id in range(len(self._pool.envs))]
        task_names = _by_env(items, "task_name")
        async with self._pool.batch(list(task_names)):
            self._worker.counts.add("env_resets", len(task_names))
            await self._worker.begin_reset()
            return json_response({"observations": await self._pool.dispatch("reset", task_names)})

    async def step(self, request: web.BaseRequest, call: Call) -> web.Response:
        worker = self._worker
        try:
            actions = _by_env((await _read(request, _STEP))["actions"], "action_type")
        except Invalid:
            worker.counts.add("agent_errors")
            raise
        async with self._pool.batch(list(actions)):
            worker.counts.add("env_steps", len(actions))
            call.begin_turn("served.step")
            await worker.wait(worker.tool_delay)
            results = await self._pool.dispatch("step", actions)
        for result in results:
            if result["done"]:
                worker.leaks.leak_after({"close"})
            if worker.padding:
                result["info"]["padding"] = worker.padding
        return json_response({"results": results})

    async def resize(self, request: web.BaseRequest, _: Call) -> web.Response:
        await self._pool.resize((await _read(request, _RESIZE))["count"])
        return json_response(self.count())

    def count(self) -> Json:
        return {"count": len(self._pool.envs)}

    def health(self) -> Json:
        depths = {str(env_id): env.connection.queue_depth for env_id, env in enumerate(self._pool.envs)}
        return {"status": "ok", "env_instances": len(depths), "queue_depths": depths, "version": _VERSION}

    def readiness(self) -> Json:
        return {"status": "ready" if all(env.connection.alive for env in self._pool.envs) else "degraded"}

    def metrics(self) -> Json:
        items = [
            {"env_id": env_id, "pid": env.process.pid, "alive": env.connection.alive}
            for env_id, env in enumerate(self._pool.envs)
        ]
        return {"items": items, "replaced": self._pool.replaced}


async def _read(request: web.BaseRequest, schema: Json) -> Json:
    body = await read_object(request)
    if problem := first_violation(body, schema):
        raise Invalid("value_error", "body", problem, None)
    return body


def _by_env(items: list[Json], name: str) -> dict[int, str]:
    values = {item["env_id"]: item.get(name, "default") for item in items}
    if len(values) < len(items):
        raise Invalid("value_error", "env_id", "Each env_id may appear only once in a batch", None)
    return values
