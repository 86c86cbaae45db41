"""Reads samples from an ``envusers agent`` on a server's machine."""

import os
from urllib.parse import SplitResult, urlsplit

from envusers.core.hosts import is_loopback
from envusers.monitor.tree import TreeSample
from envusers.transport.fetch import fetch, proxy_for

DEFAULT_PORT = 9646
TOKEN_VARIABLE = "ENVUSERS_AGENT_TOKEN"

_MAX_REPLY_BYTES = 64 * 1024


class MonitorError(Exception):
    """No sample could be had from an agent. The text gives the cause, and never the token."""


def read_token() -> str:
    """Return the token that agent and client share, or "" if there is none. Raises MonitorError if it is unusable."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise MonitorError(f"{TOKEN_VARIABLE} cannot be sent in an HTTP header; use printable ASCII characters only")
    return token


def fetch_sample(url: str, timeout_s: float) -> TreeSample:
    """Return the latest sample of the agent at ``url``, or raise MonitorError.

    ``url`` may be a bare host, which means HTTP on the agent's default port. Redirects are not followed, so the token
    goes nowhere else.
    """
    target = _sample_url(url)
    token = read_token()
    agent = f"the agent at {target.scheme}://{target.netloc}"
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    proxy = None if is_loopback(target.hostname or "") else proxy_for(target.geturl())
    try:
        status, body = fetch(target.geturl(), headers, timeout_s, _MAX_REPLY_BYTES, proxy=proxy)
    except TimeoutError:
        raise MonitorError(f"{agent} did not answer within {timeout_s:g} s") from None
    except OSError as error:
        raise MonitorError(f"cannot reach {agent}: {error.strerror}; is envusers agent running there?") from None
    if status == 401:
        problem = "refused the token" if token else "needs a token"
        raise MonitorError(f"{agent} {problem}; set {TOKEN_VARIABLE} to the value that it was started with")
    if status != 200:
        raise MonitorError(f"{agent} answered HTTP {status}; give the address that envusers agent prints")
    try:
        return TreeSample.from_json(body)
    except (ValueError, RecursionError):
        raise MonitorError(f"{agent} did not send a sample; give the address that envusers agent prints") from None


def _sample_url(url: str) -> SplitResult:
    url = url.strip()
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.port is None and "://" not in url:
            parts = parts._replace(netloc=f"{parts.netloc}:{DEFAULT_PORT}")
    except ValueError:
        parts = urlsplit("")
    if "@" in url:
        raise MonitorError(f"an agent's address takes no user or password; put the token in {TOKEN_VARIABLE}")
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise MonitorError(f"{url!r} is not an agent's address; write it as in http://env-host:{DEFAULT_PORT}")
    return parts._replace(path=parts.path.rstrip("/").removesuffix("/sample") + "/sample", fragment="")
