"""A server on the `mcp` package 2.x that uses the transport's rarer features: `real_mcp_features.py PORT`.

It serves MCP at `/`, at `/mounted/` and, with gzip and JSON replies, at `/zipped/`. `/counts` counts finished calls.
"""

import contextlib
import sys
from collections import Counter

import anyio
import mcp_types as types
import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.streamable_http import EventMessage, EventStore
from mcp.shared.message import ServerMessageMetadata
from starlette.applications import Starlette
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import JSONResponse
from starlette.routing import Mount, Route

counts = Counter()
REGION = {"type": "object", "properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}


class Events(EventStore):
    def __init__(self):
        self.events = []

    async def store_event(self, stream_id, message):
        self.events.append((stream_id, message))
        return str(len(self.events))

    async def replay_events_after(self, last_event_id, send_callback):
        stream = self.events[int(last_event_id) - 1][0]
        for number, (stream_id, message) in enumerate(self.events, 1):
            if number > int(last_event_id) and stream_id == stream and message is not None:
                await send_callback(EventMessage(message, str(number)))
        return stream


def done(name):
    counts[name] += 1
    return name


async def pings(context: Context) -> str:
    on_this_stream = ServerMessageMetadata(related_request_id=context.request_context.request_id)
    await context.session.send_request(types.PingRequest(), types.EmptyResult, metadata=on_this_stream)
    return done("pings")


async def closes_its_stream(context: Context) -> str:
    await context.close_sse_stream()
    await anyio.sleep(0.05)
    return done("closes_its_stream")


async def comes_back(context: Context) -> str | types.InputRequiredResult:
    return done("comes_back") if context.request_state == "later" else types.InputRequiredResult(request_state="later")


async def nested_header(o: dict) -> str:
    return done("nested_header")


def make_server():
    server = MCPServer("features")
    for tool in (pings, closes_its_stream, comes_back, nested_header):
        server.tool()(tool)
    server._tool_manager.get_tool("nested_header").parameters["properties"]["o"] = REGION
    return server


def counting_gzip(app):
    async def counted(scope, receive, send):
        async def sending(message):
            counts["gzip"] += (b"content-encoding", b"gzip") in message.get("headers", ())
            await send(message)

        await GZipMiddleware(app, minimum_size=1)(scope, receive, sending)

    return counted


root, mounted, zipped = servers = make_server(), make_server(), make_server()


@contextlib.asynccontextmanager
async def lifespan(_):
    async with contextlib.AsyncExitStack() as stack:
        for server in servers:
            await stack.enter_async_context(server.session_manager.run())
        yield


root_app = root.streamable_http_app(streamable_http_path="/")
routes = [
    Route("/counts", lambda _: JSONResponse(counts)),
    Mount("/mounted", mounted.streamable_http_app(streamable_http_path="/", event_store=Events(), retry_interval=200)),
    Mount("/zipped", counting_gzip(zipped.streamable_http_app(streamable_http_path="/", json_response=True))),
    *root_app.routes,
]
uvicorn.run(Starlette(routes=routes, lifespan=lifespan), host="127.0.0.1", port=int(sys.argv[1]), log_level="critical")
