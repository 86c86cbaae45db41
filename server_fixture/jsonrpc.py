"""Reads and builds JSON-RPC 2.0 messages, for both OpenEnv's dialect and standard MCP."""

from typing import Any

from .validation import Json, parse

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
SERVER_ERROR = -32000


class RpcError(Exception):
    """This is a JSON-RPC error. Standard MCP sends it with the HTTP status ``status``, and OpenEnv always with 200."""

    def __init__(self, code: int, message: str, data: object = None, status: int = 200) -> None:
        super().__init__(message)
        self.code = code
        self.data = data
        self.status = status

    def reply(self, request: object = None) -> Json:
        request_id = request.get("id") if isinstance(request, dict) else None
        error = {"code": self.code, "message": str(self), "data": self.data}
        return {"jsonrpc": "2.0", "id": request_id, "error": error}


def decode(text: str | bytes) -> Any:
    try:
        return parse(text)
    except ValueError as error:
        raise RpcError(PARSE_ERROR, f"Parse error: {error}", status=400) from None


def method_and_params(request: object) -> tuple[str, Json]:
    if isinstance(request, dict) and request.get("jsonrpc") == "2.0":
        method, params = request.get("method"), request.get("params") or {}
        if isinstance(method, str) and isinstance(params, dict):
            return method, params
    raise RpcError(INVALID_REQUEST, "Invalid request: expected one JSON-RPC 2.0 request", status=400)


def tool_and_arguments(params: Json) -> tuple[str, Json]:
    name, arguments = params.get("name"), params.get("arguments") or {}
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise RpcError(INVALID_PARAMS, "Invalid params: 'name' must be a string and 'arguments' an object")
    return name, arguments


def success(request: Json, result: Json) -> Json:
    return {"jsonrpc": "2.0", "id": request.get("id"), "result": result}


def text_content(text: str, padding: str) -> list[Json]:
    """Return the ``content`` list of a tool's result."""
    return [{"type": "text", "text": part} for part in (text, padding) if part]
