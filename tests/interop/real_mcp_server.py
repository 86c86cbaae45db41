"""A server on the official `mcp` package, 1.x or 2.x: `real_mcp_server.py PORT [faulty]`."""

import sys
from importlib.metadata import version

import mistakes
import uvicorn

if version("mcp").startswith("1."):
    from mcp.server.fastmcp import Context
    from mcp.server.fastmcp import FastMCP as Server
    from mcp.server.fastmcp.exceptions import ToolError
else:
    from mcp.server.mcpserver import Context
    from mcp.server.mcpserver import MCPServer as Server
    from mcp.server.mcpserver.exceptions import ToolError

server = Server("sums")


@server.tool()
def add(a: int, b: int) -> int:
    return a + b


@server.tool()
async def shout(text: str, context: Context) -> str:
    await context.info("about to shout")
    return text.upper()


@server.tool()
def crash() -> float:
    return 1 / 0


if sys.argv[2:] == ["faulty"]:

    @server.tool()
    def play(kind: str) -> str:
        return mistakes.play(kind, ToolError("no such order"))


uvicorn.run(server.streamable_http_app(), host="127.0.0.1", port=int(sys.argv[1]), log_level="critical")
