"""Routes HTTP requests and applies the faults that are common to all routes."""

import asyncio
import functools
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import orjson
from aiohttp import web

from .faults import BROKEN_JSON, Disconnect, Hang, HttpError, Malformed
from .validation import Invalid, Json, check_body, parse
from .worker import Call, Worker

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]
Operation = Callable[[web.BaseRequest, Call], Awaitable[web.StreamResponse]]
Middleware = Callable[[Handler, web.BaseRequest], Awaitable[web.StreamResponse]]


def json_response(body: object, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(body), status=status, content_type="application/json")


def error_response(status: int, detail: str) -> web.Response:
    """Return an error in FastAPI's format."""
    return json_response({"detail": detail}, status)


def drop(request: web.BaseRequest) -> web.Response:
    """Abort the connection. The returned response is never sent, but aiohttp needs one to finish the request."""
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


async def read_body(request: web.BaseRequest, schema: Json) -> Json:
    """Return the body, which must be a JSON object that fits the schema. Raises Invalid."""
    return check_body(await read_object(request), schema)


class HttpServer(web.Server):
    """This extends aiohttp's low-level server, because its higher levels do not report how a connection was lost."""

    def __init__(self, worker: Worker) -> None:
        super().__init__(
            self._dispatch, request_factory=self._request, access_log=None, keepalive_timeout=worker.options.keep_alive
        )
        self.worker = worker
        self.sockets: dict[str, Handler] = {}
        """This maps each WebSocket path to its handler."""
        self._routes: dict[str, dict[str, Handler]] = {}
        self._connection_losses: dict[web.RequestHandler, asyncio.Future[str]] = {}
        worker.on_drop_all.append(self._drop_connections)

    def add_info_route(self, path: str, read: Callable[[], object]) -> None:
        """Add a GET route that returns ``read()`` as JSON. No delay, fault or count applies to it."""

        async def answer(_: web.BaseRequest) -> web.Response:
            return json_response(read())

        self._routes.setdefault(path, {})["GET"] = answer

    def add_operation(self, method: str, path: str, operation: Operation) -> None:
        """Add a route that counts as work in flight and is cancelled when its client disconnects.

        If the operation raises Invalid, the reply is a 422. HttpError and each of WIRE_FAULTS do what their docstrings
        say. Any other exception gives a 500 in plain text.
        """
        self._routes.setdefault(path, {})[method] = lambda request: self._operate(operation, request)

    def add_middleware(self, middleware: Middleware) -> None:
        """Pass every request but those for ``/stats`` through the middleware. The last one added runs first."""
        inner = self.request_handler
        wrapped = functools.partial(middleware, inner)
        self.request_handler = lambda request: inner(request) if request.path == "/stats" else wrapped(request)

    def has_route(self, path: str) -> bool:
        return path in self._routes

    def connection_loss(self, request: web.BaseRequest) -> asyncio.Future[str]:
        """Return a future that resolves to ``fin`` or ``rst`` when the request's connection is lost.

        All requests on the connection share the future, so await it through ``asyncio.shield``.
        """
        future = self._connection_losses.get(request.protocol)
        if future is None:
            future = asyncio.get_running_loop().create_future()
            if request.transport is None:
                future.set_result("fin")
            else:
                self._connection_losses[request.protocol] = future
        return future

    def connection_lost(self, handler: web.RequestHandler, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        if future := self._connection_losses.pop(handler, None):
            future.set_result("rst" if isinstance(exc, ConnectionError) else "fin")

    def _drop_connections(self) -> None:
        for connection in self.connections:
            if connection.transport:
                connection.transport.abort()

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
            return error_response(404, "Not Found")
        if request.method not in methods:
            return error_response(405, "Method Not Allowed")
        return await methods[request.method](request)

    async def _operate(self, operation: Operation, request: web.BaseRequest) -> web.StreamResponse:
        connection_loss = self.connection_loss(request)
        task = asyncio.current_task()

        def cancel(_: object) -> None:
            if task and not self.worker.options.keep_cancelled:
                task.cancel()

        connection_loss.add_done_callback(cancel)
        with Call(self.worker) as call:
            try:
                response = await operation(request, call)
            except Hang:
                await asyncio.shield(connection_loss)
                return drop(request)
            except Disconnect:
                return drop(request)
            except Malformed:
                response = web.Response(body=BROKEN_JSON, content_type="application/json")
            except Invalid as invalid:
                response = json_response({"detail": invalid.errors}, 422)
            except HttpError as error:
                response = error_response(error.status, str(error))
            except web.HTTPException:
                raise
            except Exception:
                response = web.Response(status=500, text="Internal Server Error")
            finally:
                connection_loss.remove_done_callback(cancel)
            call.answered()
        return response
