"""A few tools on whichever MCP package is installed: `mcp_tools.py PORT http|sse [tasks|broken]`."""

import asyncio
import sys
from importlib.metadata import version
from importlib.util import find_spec

import uvicorn
from pydantic import BaseModel

port, transport, *extras = sys.argv[1:]
is_fastmcp, is_first_sdk = find_spec("fastmcp") is not None, version("mcp").startswith("1.")
if is_fastmcp:
    from fastmcp import FastMCP as Server
    from fastmcp.exceptions import ToolError
elif is_first_sdk:
    from mcp.server.fastmcp import FastMCP as Server
else:
    from mcp.server.mcpserver import MCPServer as Server
    from mcp.server.mcpserver.exceptions import ToolError

server = Server("library")
READS = {"annotations": {"readOnlyHint": True}}


class Book(BaseModel):
    title: str
    pages: int


@server.tool(**READS)
def find_books(title: str, limit: int = 3) -> list[Book]:
    if "broken" in extras:
        raise OSError(28, "No space left on device")
    return [Book(title=title, pages=100 * (1 + number)) for number in range(limit)]


@server.tool(**READS)
def pages_a_day(pages: float, days: float) -> float:
    return pages / days


@server.tool()
def tidy_up() -> str:
    raise SystemExit("a tool with no hints was called")


# The first SDK gives a refusal the same form as a crash, so no client could tell them apart.
if is_fastmcp or not is_first_sdk:

    @server.tool(annotations={"destructiveHint": False})
    def borrow(book_id: int) -> str:
        if book_id % 2:
            raise ToolError("that book is on loan")
        return "borrowed"


if "tasks" in extras:
    from fastmcp.utilities.tasks import TaskConfig
    from fastmcp_tasks import TasksExtension

    server.add_extension(TasksExtension())

    @server.tool(task=TaskConfig(mode="required"), **READS)
    async def summarise(title: str) -> str:
        await asyncio.sleep(0.2)
        return f"{title}, in short"


if is_fastmcp:
    app = server.http_app(transport=transport)
else:
    app = server.sse_app() if transport == "sse" else server.streamable_http_app()
uvicorn.run(app, host="127.0.0.1", port=int(port))
