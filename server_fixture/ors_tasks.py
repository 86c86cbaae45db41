"""Serves the ORS routes that list splits and tasks. They need no session."""

from aiohttp import web

from .faults import HttpError
from .http_server import HttpServer, json_response, read_body
from .validation import Json, nullable, object_schema
from .worker import Call

ENV_NAME = "shop"
_TASKS = {
    split: [{"task_idx": index, "seed": index} for index in indexes]
    for split, indexes in (("train", range(16)), ("test", range(16, 20)))
}
_SPLIT_NAME = {"split": {"type": "string"}}
_SPLIT = object_schema(_SPLIT_NAME, strict=True)
_ONE_TASK = object_schema(_SPLIT_NAME | {"index": {"type": "integer"}}, strict=True)
_TASK_RANGE = object_schema(_SPLIT_NAME, {"start": nullable("integer"), "stop": nullable("integer")}, strict=True)


def add_task_routes(server: HttpServer) -> None:
    server.add_info_route("/list_environments", lambda: [ENV_NAME])
    server.add_info_route(f"/{ENV_NAME}/splits", lambda: [{"name": split, "type": split} for split in _TASKS])
    for name, operation in (("tasks", _all), ("num_tasks", _count), ("task", _one), ("task_range", _range)):
        server.add_operation("POST", f"/{ENV_NAME}/{name}", operation)


def find_task(split: str, index: int) -> Json:
    """Raises HttpError if there is no such task."""
    try:
        return _tasks_of(split)[index]
    except IndexError:
        raise HttpError(400, "Invalid index") from None


def _tasks_of(split: str) -> list[dict[str, int]]:
    if split not in _TASKS:
        raise HttpError(400, "Invalid split")
    return _TASKS[split]


async def _all(request: web.BaseRequest, _: Call) -> web.Response:
    body = await read_body(request, _SPLIT)
    return json_response({"tasks": _tasks_of(body["split"]), "env_name": ENV_NAME})


async def _count(request: web.BaseRequest, _: Call) -> web.Response:
    body = await read_body(request, _SPLIT)
    return json_response({"num_tasks": len(_tasks_of(body["split"]))})


async def _one(request: web.BaseRequest, _: Call) -> web.Response:
    body = await read_body(request, _ONE_TASK)
    return json_response({"task": find_task(body["split"], body["index"])})


async def _range(request: web.BaseRequest, _: Call) -> web.Response:
    body = await read_body(request, _TASK_RANGE)
    return json_response({"tasks": _tasks_of(body["split"])[body.get("start") : body.get("stop")]})
