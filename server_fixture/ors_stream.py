"""Writes ORS's server-sent events."""

import asyncio
from typing import Any, Self

import orjson
from aiohttp import web

from .ors_env import CallResult
from .validation import Json

_CHUNK_CHARACTERS = 4096
_HEADERS = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache"}


def text_blocks(*texts: str) -> list[Json]:
    return [{"text": text, "detail": None, "type": "text"} for text in texts if text]


class EventStream:
    """This is a reply whose events are sent one by one. Sending raises ConnectionError once the client has gone."""

    def __init__(self) -> None:
        self.response = web.StreamResponse(headers=_HEADERS)

    @classmethod
    async def open(cls, request: web.BaseRequest) -> Self:
        stream = cls()
        await stream.response.prepare(request)
        return stream

    async def send(self, event: str, data: str) -> None:
        await self.response.write(f"event: {event}\r\ndata: {data}\r\n\r\n".encode())

    async def ping_until_done(self, awaited: asyncio.Future[Any], interval_s: float) -> None:
        """Wait for the future, and send a comment at each interval meanwhile. Cancelling this does not cancel it."""
        while not awaited.done():
            await asyncio.wait([awaited], timeout=interval_s or None)
            if not awaited.done():
                await self.response.write(b": ping\r\n\r\n")

    async def send_result(self, name: str, result: CallResult, padding: str) -> None:
        """Send an ``error`` event if the server failed. Otherwise send the result as JSON, in pieces if it is long."""
        if result.outcome.status == 500:
            await self.send("error", result.outcome.detail)
            return
        text = orjson.dumps(_result_body(name, result, padding)).decode()
        for start in range(0, len(text), _CHUNK_CHARACTERS):
            end = start + _CHUNK_CHARACTERS
            await self.send("chunk" if end < len(text) else "end", text[start:end])


def _result_body(name: str, result: CallResult, padding: str) -> Json:
    outcome = result.outcome
    # ORS has no way to mark a tool's own refusal as an error, so a refusal is ordinary output without a reward.
    if outcome.ok or outcome.refused:
        blocks = text_blocks(outcome.detail or outcome.text, padding)
        output = {"blocks": blocks, "metadata": None, "reward": result.reward, "finished": result.finished}
        return {"ok": True, "output": output}
    if outcome.status == 404:
        return {"ok": False, "error": f"{name!r} is not a valid tool"}
    return {"ok": False, "error": f"Tool input validation error: {outcome.detail}"}
