"""Request headers: the user's own from the environment, and how they combine with ours."""

import re
from collections.abc import Mapping

import orjson

from envusers.core.errors import SetupError
from envusers.core.versions import version
from envusers.transport.messages import malformed

USER_AGENT = {"User-Agent": f"envusers/{version('envusers')}"}
"""Common firewalls block a request that names no client."""

_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_VALUE = re.compile(r"[\x20-\x7e]*")
_WRITTEN_APART = frozenset({"cookie", "content-length", "transfer-encoding"})


def auth_headers(environment: Mapping[str, str], token_header: str | None = None) -> dict[str, str]:
    """Read ENVUSERS_TOKEN and ENVUSERS_HEADERS. A mistake is described without its text, which is secret."""
    text = environment.get("ENVUSERS_HEADERS", "").strip()
    try:
        pairs = (
            orjson.loads(text).items()
            if text.startswith("{")
            else [line.split(":", 1) for line in text.splitlines() if line.strip()]
        )
        headers = {name.strip(): value.strip() for name, value in pairs}
        if token := environment.get("ENVUSERS_TOKEN", "").strip():
            headers[token_header or "Authorization"] = token if token_header else f"Bearer {token}"
        if not all(_is_valid(name, value) for name, value in headers.items()):
            raise ValueError
    except (ValueError, AttributeError):
        raise SetupError(
            "ENVUSERS_HEADERS or ENVUSERS_TOKEN is malformed: give one 'Name: value' a line, in ASCII, "
            "or a JSON object of strings"
        ) from None
    return headers


def value_of(headers: Mapping[str, str], lower_name: str) -> str:
    return next((value for name, value in headers.items() if name.lower() == lower_name), "")


def header_lines(*layers: Mapping[str, str]) -> bytes:
    """Write each header once. A later layer replaces a header of an earlier one, however its name is capitalised.

    Cookies and the body's length are left out, because the connection writes them for each request.
    """
    lines = {}
    for layer in layers:
        for name, value in layer.items():
            if not _is_valid(name, value):
                # A value often comes from the server, such as a session's id, and a line break would end the header.
                raise malformed("a header cannot be sent, because it is not plain ASCII text", name)
            if (lower_name := name.lower()) not in _WRITTEN_APART:
                lines[lower_name] = f"{name}: {value}\r\n"
    return "".join(lines.values()).encode()


def _is_valid(name: str, value: str) -> bool:
    return bool(_NAME.fullmatch(name) and _VALUE.fullmatch(value))
