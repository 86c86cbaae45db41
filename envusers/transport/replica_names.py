"""Reads from a response's headers which replica a load balancer has sent the request to."""

import re
from collections.abc import Mapping
from functools import lru_cache

from envusers.core.text import as_label

USUAL_HEADERS = frozenset(
    f"x-{name}".encode()
    for name in (
        *("upstream", "upstream-addr", "upstream-address", "upstream-server", "upstream-host", "backend"),
        *("backend-server", "served-by", "server", "server-name", "replica", "replica-id", "proxied-replica", "pod"),
        *("pod-name", "instance", "instance-id", "hostname"),
    )
)
_NO_SERVER = (502, 503, 504)
_ADDRESS = re.compile(r"\S+:\d+|unix:\S+")


def wanted_headers(given: str | None) -> frozenset[bytes]:
    return frozenset([given.strip().lower().encode()]) if given else USUAL_HEADERS


def replicas_in(headers: Mapping[bytes, bytes], wanted: frozenset[bytes], status: int) -> tuple[str, ...]:
    """The replicas that were tried, in order. The last one answered, and the balancer gave up on any before it."""
    if wanted.isdisjoint(headers):
        return ()
    return _read(headers[min(wanted.intersection(headers))], status in _NO_SERVER)


def replicas_in_head(head: bytes, wanted: frozenset[bytes], status: int) -> tuple[str, ...]:
    lines = (line.partition(b":") for line in head.split(b"\r\n")[1:])
    return replicas_in({name.lower(): value for name, _, value in lines}, wanted, status)


@lru_cache(maxsize=1024)
def _read(value: bytes, failed: bool) -> tuple[str, ...]:
    """nginx lists each address that it tried, and gives the name of the whole group when none was left to try."""
    text = value[:1000].decode("latin-1").strip()
    parts = re.split(r", | : ", text)
    if (addresses := tuple(filter(_ADDRESS.fullmatch, parts))) and (failed or len(addresses) == len(parts)):
        return tuple(map(as_label, addresses))
    return () if failed or not text else (as_label(text),)
