"""Chooses the routes that each ``--env`` serves."""

import asyncio
import errno
import functools
import socket
import ssl
from typing import Any

from . import openenv_http
from .auth import require_token
from .benchmark_env import BenchmarkEnv
from .env import SteppedEnv
from .http_server import HttpServer
from .mcp_http import McpEndpoint
from .nemo_gym_http import add_nemo_gym_routes
from .openenv_rpc import OpenEnvRpc
from .openenv_ws import OpenEnvSockets
from .options import BACKLOG
from .ors_http import add_ors_routes
from .sandboxes import sandbox_opener
from .sessions import Sessions
from .stats import ENV_COUNTS
from .swe_rex_http import add_swe_rex_routes
from .tools_env import ToolsEnv
from .validation import Json
from .vector_http import add_vector_routes
from .worker import Worker


async def start_serving(worker: Worker, listener: socket.socket, tls: ssl.SSLContext | None) -> asyncio.Server:
    """Start answering on the listener. Returns once the worker is ready for load."""
    loop = asyncio.get_running_loop()
    loop.set_exception_handler(_report_unless_out_of_descriptors)
    server = HttpServer(worker)
    server.add_info_route("/stats", lambda: _stats(worker))
    if worker.options.env in ("tools", "benchmark", "mcp"):
        server.add_info_route("/health", lambda: {"status": "healthy"})
    match worker.options.env:
        case "tools":
            _add_openenv(server, ToolsEnv, _tool_sessions(worker))
        case "benchmark":
            _add_openenv(server, BenchmarkEnv, Sessions(worker, functools.partial(BenchmarkEnv, worker)))
        case "mcp":
            endpoint = McpEndpoint(_tool_sessions(worker))
            server.add_operation("POST", "/mcp", endpoint.post)
            server.add_operation("DELETE", "/mcp", endpoint.delete)
        case "vector":
            await add_vector_routes(server)
        case "ors":
            add_ors_routes(server)
        case "nemo-gym":
            add_nemo_gym_routes(server)
        case "swe-rex":
            add_swe_rex_routes(server)
    if worker.options.auth_token:
        require_token(server, worker.options.auth_token)
    accepting = await loop.create_server(server, sock=listener, ssl=tls)
    # asyncio uses its backlog both for the size of the kernel's queue and for the number of connections that it accepts
    # in one go. Calling listen again enlarges only the queue, so open connections are still served in a burst.
    listener.listen(BACKLOG)
    return accepting


def _tool_sessions(worker: Worker) -> Sessions[ToolsEnv]:
    return Sessions(worker, functools.partial(ToolsEnv, worker, open_sandbox=sandbox_opener(worker, "shop")))


def _add_openenv(server: HttpServer, env: type[SteppedEnv], sessions: Sessions[SteppedEnv]) -> None:
    rpc = OpenEnvRpc(sessions)
    sockets = OpenEnvSockets(server, sessions, rpc)
    server.sockets["/ws"] = sockets.serve_envelopes
    server.sockets["/mcp"] = sockets.serve_rpc
    server.add_operation("POST", "/mcp", rpc.post)
    openenv_http.add_descriptions(server, env)
    openenv_http.add_episode_routes(server, sessions)


def _stats(worker: Worker) -> Json:
    options, shared_counts = worker.options, worker.counts.shared_counts
    stats = shared_counts.snapshot()
    stats["max_sessions"] = None if options.max_sessions is None else options.max_sessions * options.workers
    return stats | {name: shared_counts.total(name) for name in ENV_COUNTS.get(options.env, ())}


def _report_unless_out_of_descriptors(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    # When descriptors run out, asyncio retries the accept by itself and would log a hundred tracebacks a second.
    if getattr(context.get("exception"), "errno", None) != errno.EMFILE:
        loop.default_exception_handler(context)
