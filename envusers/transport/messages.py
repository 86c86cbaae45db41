"""Encodes and decodes JSON messages, and names the failures that any transport can meet."""

import json
from http import HTTPStatus
from typing import Any

import orjson

from envusers.core.errors import EnvFailure, FailureKind
from envusers.core.failures import status_code
from envusers.core.text import size

ENCODING = orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY
_STATUSES = frozenset(HTTPStatus)
_KIND_OF_STATUS: dict[int, FailureKind] = {
    **dict.fromkeys((429, 503), "capacity"),
    **dict.fromkeys((401, 403, 407), "connect"),
}


def encode(message: object) -> bytes:
    """A TypeError here means that the locustfile passed something that is not JSON."""
    return orjson.dumps(message, option=ENCODING)


def parse_json(data: bytes | bytearray | str) -> Any:
    """Return the JSON value that a server sent. Raises EnvFailure if the data is not JSON."""
    try:
        return orjson.loads(data)
    except ValueError:
        try:
            # Python servers can write a bare NaN, which only the standard parser reads.
            return json.loads(data if isinstance(data, str) else data.decode())
        except (ValueError, RecursionError):
            raise malformed("the reply is not valid JSON", data or "it is empty") from None


def decode(data: bytes | bytearray | str) -> dict[str, Any]:
    """Return the JSON object that a server sent. Raises EnvFailure for anything else."""
    if not isinstance(message := parse_json(data), dict):
        raise malformed("the reply is not a JSON object", data)
    return message


def malformed(reason: str, detail: object = "") -> EnvFailure:
    return EnvFailure("protocol", reason, detail)


def too_large(limit: int) -> EnvFailure:
    return malformed("the reply is over --max-reply-size", f"the limit is {size(limit)}")


def status_failure(status: int, detail: object, *, otherwise: FailureKind) -> EnvFailure:
    """The failure for an unexpected HTTP status. `otherwise` is its kind if the status does not tell."""
    reason = f"HTTP {status}" if status in _STATUSES else "an unknown HTTP status"
    kind = _KIND_OF_STATUS.get(status, otherwise)
    if 300 <= status < 400:
        kind, reason = "connect", f"{reason}, a redirect, which is not followed"
    return EnvFailure(kind, reason, detail, code=status_code(status if status in _STATUSES else 0))


def unexpected_status(status: int, body: bytes) -> EnvFailure:
    """The failure for a reply that should have had a 2xx status."""
    return status_failure(status, body, otherwise="server_error" if status >= 500 else "protocol")


def json_of(status: int, body: bytes) -> dict[str, Any]:
    """The JSON object of a 2xx reply. Any other reply is a failure."""
    if not 200 <= status < 300:
        raise unexpected_status(status, body)
    return decode(body)
