"""Reads samples from an ``envusers agent`` on a server's machine."""

import hashlib
import hmac
import os
import re
from dataclasses import replace
from functools import cache
from urllib.parse import SplitResult, urlsplit

from envusers.analysis.stacks import Stacks
from envusers.core.hosts import is_loopback
from envusers.core.text import one_line
from envusers.servers.sample import MonitorError, TreeSample
from envusers.transport.fetch import fetch, proxy_for

DEFAULT_PORT = 9646
TOKEN_VARIABLE = "ENVUSERS_AGENT_TOKEN"
SCHEME = "Envusers-HMAC"

_MAX_SAMPLE_BYTES = 64 * 1024
_MAX_STACKS_BYTES = 32 * 2**20


def read_token() -> str:
    """Return the token that agent and client share, or "" if there is none."""
    return os.environ.get(TOKEN_VARIABLE, "").strip()


def proof(token: str, challenge: str, route: str) -> str:
    """Return the Authorization header that answers an agent's challenge."""
    return f"{SCHEME} {hmac.digest(_signing_key(token), f'{challenge} {route}'.encode(), 'sha256').hex()}"


@cache
def _signing_key(token: str) -> bytes:
    """Scrypt slows down whoever guesses at a recorded proof."""
    return hashlib.scrypt(os.fsencode(token), salt=b"envusers agent", n=2**14, r=8, p=1)


def fetch_sample(url: str, timeout_s: float, *, fresh: bool = False) -> TreeSample:
    """Return the latest sample of the agent at ``url``, or a ``fresh`` one. Raises MonitorError.

    ``url`` may be a bare host, which means HTTP on the agent's default port.
    """
    agent, status, body = _get(url, "/sample", "fresh=1" * fresh, timeout_s, _MAX_SAMPLE_BYTES)
    if status != 200:
        raise MonitorError(f"{agent} answered HTTP {status}; give the address that envusers agent prints")
    try:
        sample = TreeSample.from_json(body)
    except (ValueError, RecursionError):
        raise MonitorError(f"{agent} did not send a sample; check the address and its version") from None
    # The agent knows the server's port, if anything, and we know the name of its machine.
    where = _agent_url(url).netloc
    machine = re.sub(r":\d+$", "", where)
    named = [each._replace(name=machine + each.name if each.name else where) for each in sample.replicas]
    return replace(sample, replicas=tuple(named))


def fetch_stacks(url: str, timeout_s: float) -> Stacks:
    """Have the agent at ``url`` record the server's stacks for a few seconds. Raises MonitorError."""
    agent, status, body = _get(url, "/stacks", "", timeout_s, _MAX_STACKS_BYTES)
    if status == 404:
        raise MonitorError(f"{agent} does not offer them: start it with --stacks")
    if status != 200:
        raise MonitorError(f"{agent} answered: {one_line(body)}")
    try:
        return Stacks.load(body)
    except ValueError:
        raise MonitorError(f"{agent} sent something other than stacks") from None


def _get(url: str, route: str, query: str, timeout_s: float, most_bytes: int) -> tuple[str, int, bytes]:
    """Return words that name the agent, the status and the body."""
    base = _agent_url(url)
    target = base._replace(path=base.path + route, query="&".join(filter(None, (base.query, query))))
    token = read_token()
    agent = f"the agent at {target.scheme}://{target.netloc}"
    proxy = None if is_loopback(target.hostname or "") else proxy_for(target.geturl())
    try:
        status, body = fetch(target.geturl(), {}, timeout_s, most_bytes, proxy=proxy)
        if status == 401 and token:
            headers = {"Authorization": proof(token, body.decode(errors="replace"), route)}
            status, body = fetch(target.geturl(), headers, timeout_s, most_bytes, proxy=proxy)
    except TimeoutError:
        raise MonitorError(f"{agent} did not answer within {timeout_s:g} s") from None
    except OSError as error:
        raise MonitorError(f"cannot reach {agent}: {error.strerror}; is envusers agent running there?") from None
    if status == 401:
        problem = "refused the token" if token else "needs a token"
        raise MonitorError(f"{agent} {problem}; set {TOKEN_VARIABLE} to its own value, and run the same envusers there")
    return agent, status, body


def _agent_url(url: str) -> SplitResult:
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
    return parts._replace(path=parts.path.rstrip("/").removesuffix("/sample"), fragment="")
