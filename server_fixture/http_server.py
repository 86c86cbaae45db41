"""Routing, and the faults that any HTTP request can meet."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import orjson
from aiohttp import web

from .faults import BROKEN_JSON, Disconnect, Hang, Malformed
from .validation import Invalid, Json, parse
from .worker import Call, Worker

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]
Operation = Callable[[web.BaseRequest, Call], Awaitable[web.StreamResponse]]


def json_response(body: object, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(body), status=status, content_type="application/json")


def drop(request: web.BaseRequest) -> web.Response:
    """Cut the connection. The response is never sent; aiohttp only needs one to finish the request."""
    if request.transport:
        request.transport.abort()
    return web.Response()


async def read_object(request: web.BaseRequest) -> Json:
    """Return the body as a JSON object; an empty body counts as ``{}``. Raises Invalid."""
    try:
        body = parse(await request.read() or b"{}")
    except ValueError:
        raise Invalid("json_invalid", "body", "JSON decode error", None) from None
    if not isinstance(body, dict):
        raise Invalid("object_type", "body", "Input should be a valid object", body)
    return body


class HttpServer(web.Server):
    """aiohttp's low-level server, which is the only level that learns how a connection was lost."""

    def __init__(self, worker: Worker) -> None:
        super().__init__(
            self._dispatch, request_factory=self._request, access_log=None, keepalive_timeout=worker.options.keep_alive
        )
        self.worker = worker
        self.sockets: dict[str, Handler] = {}
        """WebSocket handlers by path."""
        self._routes: dict[str, dict[str, Handler]] = {}
        self._departures: dict[web.RequestHandler, asyncio.Future[str]] = {}

    def add_probe(self, path: str, read: Callable[[], object]) -> None:
        """Serve a GET that no delay, fault or count applies to."""

        async def probe(_: web.BaseRequest) -> web.Response:
            return json_response(read())

        self._routes.setdefault(path, {})["GET"] = probe

    def add_operation(self, method: str, path: str, operation: Operation) -> None:
        """Serve real work. Invalid becomes a 422, a wire fault is acted out, and anything else is a plain 500."""
        self._routes.setdefault(path, {})[method] = lambda request: self._operate(operation, request)

    def departure(self, request: web.BaseRequest) -> asyncio.Future[str]:
        """Resolves to ``fin`` or ``rst`` when the request's connection is lost. Shield it before awaiting it."""
        future = self._departures.get(request.protocol)
        if future is None:
            future = asyncio.get_running_loop().create_future()
            if request.transport is None:
                future.set_result("fin")
            else:
                self._departures[request.protocol] = future
        return future

    def connection_lost(self, handler: web.RequestHandler, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        if future := self._departures.pop(handler, None):
            future.set_result("rst" if isinstance(exc, ConnectionError) else "fin")

    def _request(self, *parts: Any) -> web.BaseRequest:
        message, payload, protocol, writer, task = parts
        limit = self.worker.options.max_message or sys.maxsize
        return web.BaseRequest(message, payload, protocol, writer, task, task.get_loop(), client_max_size=limit)

    async def _dispatch(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.headers.get("Upgrade", "").lower() == "websocket":
            handler = self.sockets.get(request.path)
            return await handler(request) if handler else web.Response(status=403)
        methods = self._routes.get(request.path)
        if methods is None:
            return json_response({"detail": "Not Found"}, 404)
        if request.method not in methods:
            return json_response({"detail": "Method Not Allowed"}, 405)
        return await methods[request.method](request)

    async def _operate(self, operation: Operation, request: web.BaseRequest) -> web.StreamResponse:
        departure = self.departure(request)
        task = asyncio.current_task()

        def cancel(_: object) -> None:
            if task and not self.worker.options.keep_cancelled:
                task.cancel()

        departure.add_done_callback(cancel)
        with Call(self.worker) as call:
            try:
                response = await operation(request, call)
            except Hang:
                await asyncio.shield(departure)
                return drop(request)
            except Disconnect:
                return drop(request)
            except Malformed:
                response = web.Response(body=BROKEN_JSON, content_type="application/json")
            except Invalid as invalid:
                response = json_response({"detail": invalid.errors}, 422)
            except web.HTTPException:
                raise
            except Exception:
                response = web.Response(status=500, text="Internal Server Error")
            finally:
                departure.remove_done_callback(cancel)
            call.answered()
        return response
