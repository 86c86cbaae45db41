"""Drive a server with the official `mcp` client, 1.x or 2.x, and print what came back: official_mcp.py URL."""

import asyncio
import contextlib
import json
import sys

import mcp
from mcp.client.streamable_http import streamable_http_client


@contextlib.asynccontextmanager
async def connect(url):
    if hasattr(mcp, "Client"):
        async with mcp.Client(url) as client:
            yield client
    else:
        async with streamable_http_client(url) as (read, write, _), mcp.ClientSession(read, write) as session:
            await session.initialize()
            yield session


async def main(url):
    names, cursor = [], None
    async with connect(url) as client:
        while cursor or not names:
            page = (await client.list_tools(cursor=cursor)).model_dump(by_alias=True)
            names += [tool["name"] for tool in page["tools"]]
            cursor = page["nextCursor"]
        calls = [("add_to_cart", {"product_id": 1}), ("get_cart", {}), ("add_to_cart", {})]
        results = [(await client.call_tool(*call)).model_dump(by_alias=True) for call in calls]
    cart = json.loads(results[1]["content"][0]["text"])
    return {"tools": names, "errors": [result["isError"] for result in results], "cart_size": len(cart["items"])}


if __name__ == "__main__":
    print(json.dumps(asyncio.run(main(sys.argv[1]))))
