"""One asyncio task per session, all started together, on `websockets`. It keeps no statistics.

With one turn this is the burst of openenv-scaling, which leaves the library's compression on. The longer loops
turn it off, like the other peers.
"""

import asyncio
import json
import os

import websockets

TURNS, THINK_S = int(os.environ["TURNS"]), float(os.environ["THINK_S"])
BURST = float(os.environ["WAIT_S"]) > 0


async def call(socket, name, data):
    await socket.send(json.dumps({"type": name, "data": data}))
    assert json.loads(await socket.recv())["type"] == "observation"


async def session():
    options = {} if BURST else {"compression": None}
    async with websockets.connect(os.environ["URL"], open_timeout=120, **options) as socket:
        await call(socket, "reset", {})
        for _ in range(TURNS):
            if THINK_S:
                await asyncio.sleep(THINK_S)
            await call(socket, "step", {"wait_seconds": float(os.environ["WAIT_S"])})
        await socket.send(json.dumps({"type": "close"}))


async def main():
    await asyncio.gather(*(session() for _ in range(int(os.environ["SESSIONS"]))))


asyncio.run(main())
