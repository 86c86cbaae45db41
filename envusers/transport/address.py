"""Reads a server's address in the forms in which people type it."""

import re
from dataclasses import dataclass, replace
from urllib.parse import quote, urlsplit

from envusers.core.errors import SetupError
from envusers.core.hosts import is_loopback

_TLS_OF_SCHEME = {"http": False, "ws": False, "https": True, "wss": True}
URL_SAFE = "/%:@!$&'()*+,;=?~"


@dataclass(frozen=True)
class Address:
    hostname: str
    port: int
    tls: bool
    path: str
    """This has no slash at its end."""
    query: str = ""
    ends_with_slash: bool = False
    """Whether the path was typed with a slash at its end."""

    @property
    def typed_path(self) -> str:
        return self.path + "/" * self.ends_with_slash

    @property
    def netloc(self) -> str:
        name = f"[{self.hostname}]" if ":" in self.hostname else self.hostname
        return name if self.port == (443 if self.tls else 80) else f"{name}:{self.port}"

    @property
    def origin(self) -> str:
        return f"http{'s' * self.tls}://{self.netloc}"

    @property
    def loopback(self) -> bool:
        """Whether a connection to it stays on this machine. One to the wildcard address reaches loopback too."""
        return is_loopback(self.hostname) or self.hostname in ("0.0.0.0", "::") or self.hostname.endswith(".localhost")

    def at(self, hostname: str) -> "Address":
        return replace(self, hostname=hostname)

    def route(self, route: str, query: str = "") -> str:
        """The request target for one of the server's routes, below any path prefix."""
        return self.with_query(re.sub(r"/(ws|mcp)$", "", self.path) + route, query)

    def resource(self, route: str) -> str:
        """The request target for a route that may have a query, and characters that a URL must escape."""
        path, _, query = quote(route, URL_SAFE + "[]", errors="replace").partition("?")
        return self.route(path, query)

    def with_query(self, path: str, query: str = "") -> str:
        joined = "&".join(filter(None, (self.query, query)))
        return f"{path}?{joined}" if joined else path

    def __str__(self) -> str:
        """This is for display. The query is left out, since it may hold a token."""
        return self.origin + self.path


def parse_address(host: str) -> Address:
    """Accepts a missing scheme, a trailing slash, a path prefix, and `/ws` already there. Raises SetupError."""
    text = host.strip()
    if "@" in text.partition("?")[0].split("://")[-1].partition("/")[0]:
        raise SetupError("the host holds a user name or password, which Locust would show: use ENVUSERS_HEADERS")
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        tls, hostname = _TLS_OF_SCHEME[url.scheme], (url.hostname or "").encode("idna").decode()
        if not re.fullmatch(r"[\w.:%-]+", hostname) or url.port == 0:
            raise ValueError(hostname)
        path, query = quote(url.path.rstrip("/"), URL_SAFE), quote(url.query, URL_SAFE)
        return Address(hostname, url.port or (443 if tls else 80), tls, path, query, url.path.endswith("/"))
    except (KeyError, ValueError):
        shown = text.partition("?")[0]
        raise SetupError(f"{shown!r} is not a host: write it as http://127.0.0.1:8000 or wss://name/prefix") from None
