"""Refuses the requests that a page of another site can make a browser send to the web UI."""

import socket
from collections.abc import Iterable
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

from flask import Response, request

from envusers.core.hosts import is_loopback
from envusers.core.text import one_line


def guard_against_other_sites(web_ui: Any, allowed_hosts: Iterable[str]) -> None:
    """`allowed_hosts` are the names, beside its own, under which the UI is reached, such as that of a proxy."""
    bound = web_ui.host or "*"
    names = {_hostname(host) for host in (bound, *allowed_hosts)}
    if not is_loopback(bound):
        names.add(socket.gethostname().lower())

    def refuse_other_hosts() -> Response | None:
        """A site that points its own DNS name at this machine is same-origin to the browser, and only Host tells."""
        name = _hostname(request.headers.get("Host", ""))
        if is_loopback(name) or (name and name in names) or (_is_address(name) and not is_loopback(bound)):
            return None
        words = f"This UI does not answer to {one_line(name, 80)!r}. If it is yours, add --web-allow-host NAME."
        return Response(words, 403, mimetype="text/plain")

    web_ui.app.before_request(refuse_other_hosts)
    web_ui.app.before_request(_refuse_other_origins)


def _hostname(host: str) -> str:
    """Return the name in `name`, `name:port` or a URL."""
    try:
        return (urlsplit(host if "://" in host else f"//{host}").hostname or "").rstrip(".")
    except ValueError:
        return ""


def _is_address(name: str) -> bool:
    try:
        ip_address(name)
    except ValueError:
        return False
    return True


def _refuse_other_origins() -> Any:
    """Refuse a POST from another site in the same browser. Scripts send neither header, so they are accepted."""
    if request.method in ("GET", "HEAD", "OPTIONS"):
        return None
    # This header is preferred, because it is also right behind a proxy that changes the Host header.
    if site := request.headers.get("Sec-Fetch-Site"):
        foreign = site not in ("same-origin", "none")
    else:
        foreign = request.origin is not None and request.origin.partition("://")[2] != request.host
    return ({"success": False, "message": "a page of another origin cannot control this UI"}, 403) if foreign else None
