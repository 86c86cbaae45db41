"""A scripted OpenAI chat endpoint on loopback, for envs that call the model themselves."""

import asyncio
import contextlib
import json
import secrets
from typing import Any

Message = dict[str, Any]


class ChatEndpoint:
    """Each episode is a model of its own, so that one client and its connections can serve them all, as in training."""

    def __init__(self) -> None:
        self.episodes: dict[str, asyncio.Queue[tuple[Message, asyncio.Future[Message]]]] = {}
        """For each model's name: the requests, each with the future that takes the reply."""

    async def start(self) -> str:
        """Returns the base URL."""
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=2**16 - 1)
        return f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}/v1"

    def new_model(self) -> str:
        self.episodes[name := f"scripted-{secrets.token_hex(8)}"] = asyncio.Queue()
        return name

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, ValueError, asyncio.CancelledError):
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).lower()
                length = int(head.partition(b"\r\ncontent-length:")[2].partition(b"\r\n")[0] or 0)
                status, kind, body = await self._answer(json.loads(await reader.readexactly(length) or "{}"))
                writer.write(
                    f"HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\n\r\n".encode()
                )
                writer.write(body.encode())

    async def _answer(self, request: Message) -> tuple[str, str, str]:
        if (requests := self.episodes.get(request.get("model", ""))) is None or "messages" not in request:
            return "404 Not Found", "application/json", '{"error": {"message": "envusers scripts only the policy"}}'
        requests.put_nowait((request, reply := asyncio.get_running_loop().create_future()))
        message = {"role": "assistant", **await reply}
        choice = {"index": 0, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        whole = {"id": f"chat-{secrets.token_hex(8)}", "created": 0, "model": request["model"], "usage": usage}
        if not request.get("stream"):
            body = {**whole, "object": "chat.completion", "choices": [{**choice, "message": message}]}
            return "200 OK", "application/json", json.dumps(body)
        body = {**whole, "object": "chat.completion.chunk", "choices": [{**choice, "delta": message}]}
        return "200 OK", "text/event-stream", f"data: {json.dumps(body)}\n\ndata: [DONE]\n\n"
