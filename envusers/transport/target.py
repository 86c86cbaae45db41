"""A server, and everything that this process needs in order to reach it."""

import contextlib
import functools
import itertools
import logging
import os
import socket
import ssl
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import orjson

from envusers.core.errors import SetupError
from envusers.core.official_client import OfficialClient
from envusers.core.options import split_list
from envusers.core.settings import Settings
from envusers.transport.address import Address
from envusers.transport.fetch import fetch, proxy_for
from envusers.transport.headers import auth_headers
from envusers.transport.replica_names import wanted_headers

LONGEST_IDLE_S = 4.0
"""An HTTP connection that has been idle for this long is replaced, because uvicorn closes it at 5 s."""

_LARGEST_SIDE_REPLY = 16 * 2**20


class Target:
    """One server, shared by all sessions of a process.

    Creating it raises SetupError for a bad header or certificate.
    """

    def __init__(self, address: Address, settings: Settings, ca_pem: str | None = None) -> None:
        self.address = address
        self.name = settings.env or str(address)
        self.settings = settings
        self.headers = auth_headers(os.environ)
        self._headers_by_token_header: dict[str | None, dict[str, str]] = {None: self.headers}
        self.replica_headers = wanted_headers(settings.replica_header)
        self.proxy = _proxy_for(address)
        self.tls = _tls_context(ca_pem) if address.tls else None
        self.facts: dict[str, Any] = {}
        """What the client class learnt about the server before the run."""
        self.idle_limit_s = LONGEST_IDLE_S
        """An HTTP connection that has been idle for longer is replaced."""
        self.endpoint: tuple[int, Any] = (socket.AF_INET, (address.hostname, address.port))
        """The address family, and the first address that accepts connections."""
        self.peers: Iterator[Any] = itertools.repeat(self.endpoint[1])
        """This gives the address for each new connection."""
        self.notes: list[str] = []
        """Sentences for the summary about how the server is reached."""
        self.imitated: OfficialClient | None = None
        """With --official-client, this is the client whose pings and reuse of connections are copied."""
        self.resource = functools.lru_cache(maxsize=256)(address.resource)
        """This is `Address.resource`, which is too slow to repeat for every call."""
        self.sources: Iterator[str] | None = None
        if address.query:
            # At --loglevel DEBUG, `requests` logs each URL that it fetches.
            logging.getLogger("urllib3.connectionpool").addFilter(lambda record: "?" not in record.getMessage())

    def headers_with_token_in(self, token_header: str | None) -> dict[str, str]:
        """The user's headers, for a protocol that expects ENVUSERS_TOKEN in this header and not as a bearer token."""
        if token_header not in self._headers_by_token_header:
            self._headers_by_token_header[token_header] = auth_headers(os.environ, token_header)
        return self._headers_by_token_header[token_header]

    @property
    def secrets(self) -> list[str]:
        """Text that must not be repeated, even when a server echoes it."""
        # A bearer token replaces the user's own Authorization header, which is sent if the token goes elsewhere.
        values = [*self.headers.values(), *self.headers_with_token_in("X-API-Key").values()]
        values += [*(value for _, value in parse_qsl(self.address.query)), self.address.query]
        return [part for value in values for part in (value, value.rpartition(" ")[2])]

    def reach(self) -> None:
        """Resolve the name once, and keep the addresses that accept a connection. Raises SetupError."""
        hop = self.proxy or urlsplit(self.address.origin)
        port = hop.port or (443 if hop.scheme == "https" else 80)
        via = f" through the proxy at {hop.hostname}:{port}" if self.proxy else ""
        problem: OSError = OSError("no address")
        try:
            candidates = socket.getaddrinfo(hop.hostname, port, type=socket.SOCK_STREAM)
        except OSError as error:
            raise SetupError(f"cannot resolve {self.name}{via} ({error.strerror}): check the host's name") from None
        # A name's IPv4 and IPv6 addresses are usually the same servers, so only the first family that works is used.
        for family in dict.fromkeys(candidate[0] for candidate in candidates):
            peers = list(dict.fromkeys(candidate[4] for candidate in candidates if candidate[0] == family))
            problems = _try_to_connect(family, peers, min(self.settings.connect_timeout, 10))
            if working := [peer for peer in peers if peer not in problems]:
                self.endpoint = (family, working[0])
                # Each worker starts at an address of its own, so that workers with few sessions spread them too.
                self.peers = itertools.islice(itertools.cycle(working), os.getpid() % len(working), None)
                self.sources = _source_addresses(self.settings.source_addresses, family)
                self.notes = _describe_addresses(str(hop.hostname), working, list(problems))
                return
            problem = problems[peers[0]]
        raise SetupError(
            f"cannot reach {self.name}{via} ({problem.strerror or problem}): start the server or correct --host; "
            "with no host, the bundled server is used"
        )

    def get_json(self, route: str, timeout_s: float) -> Any:
        """GET a route such as `/schema` beside the load. Returns None unless the server answers with JSON in time."""
        try:
            status, body = self._get(route, timeout_s)
            return orjson.loads(body) if status == 200 else None
        except (OSError, ValueError):
            return None

    def status_of(self, route: str, timeout_s: float) -> int | None:
        """GET a route beside the load. Returns None unless the server answers in time."""
        try:
            return self._get(route, timeout_s)[0]
        except OSError:
            return None

    def _get(self, route: str, timeout_s: float) -> tuple[int, bytes]:
        url, proxy = self.address.origin + self.address.route(route), self.proxy and self.proxy.geturl()
        return fetch(url, self.headers, timeout_s, _LARGEST_SIDE_REPLY, proxy=proxy, tls=self.tls)


def _try_to_connect(family: int, peers: list[Any], timeout_s: float) -> dict[Any, OSError]:
    """Return the error of each address that accepts no connection."""
    problems = {}
    for peer in peers:
        try:
            with socket.socket(family) as probe:
                probe.settimeout(timeout_s)
                probe.connect(peer)
        except OSError as error:
            problems[peer] = error
        else:
            # One address works, so the run need not wait long for the others.
            timeout_s = min(timeout_s, 2.0)
    return problems


def _describe_addresses(name: str, working: list[Any], failing: list[Any]) -> list[str]:
    if len(working) + len(failing) == 1:
        return []
    used, unused = (", ".join(peer[0] for peer in peers) for peers in (working, failing))
    note = f"{name} has {len(working) + len(failing)} addresses. Connections went to {used}"
    note += " in turn." if len(working) > 1 else "."
    return [note + (f" No connection could be made to {unused} at the start." if failing else "")]


def _proxy_for(address: Address) -> Any:
    if address.loopback:
        return None
    proxy = proxy_for(address.origin)
    if not proxy:
        return None
    try:
        url = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        if url.scheme == "http" and url.hostname and url.port != 0:
            return url
    except ValueError:
        pass
    raise SetupError(f"only http:// proxies are supported: add {address.hostname} to no_proxy")


def _tls_context(ca_pem: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cadata=ca_pem)
    except (ssl.SSLError, ValueError, TypeError):
        raise SetupError("--ca-file holds no certificate: give a PEM file with BEGIN CERTIFICATE in it") from None


def _source_addresses(option: str | None, family: int) -> Iterator[str] | None:
    """Cycles through the addresses that this machine has, so that one list can serve all workers."""
    if not option:
        return None
    usable = []
    for address in split_list(option):
        with socket.socket(family) as probe, contextlib.suppress(OSError):
            probe.bind((address, 0))
            usable.append(address)
    if not usable:
        raise SetupError(f"none of --source-addresses {option} is an address of this machine that can reach the server")
    return itertools.cycle(usable)
