"""What reading a Prometheus server and reading a replica's metrics page have in common."""

import ssl
from collections.abc import Mapping
from urllib.parse import SplitResult, urlsplit

from envusers.core.hosts import is_loopback
from envusers.servers.sample import MonitorError
from envusers.transport.fetch import fetch, proxy_for

_TIMEOUT_S = 5.0
_MOST_BYTES = 32 * 2**20


def address_of(url: str) -> SplitResult:
    try:
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts
    except ValueError:
        pass
    raise MonitorError("that is not an address: write it as in http://host:9090")


def get(address: SplitResult, headers: Mapping[str, str], ca_pem: str | None) -> tuple[int, bytes]:
    url = address.geturl()
    proxy = None if is_loopback(address.hostname or "") else proxy_for(url)
    try:
        tls = ssl.create_default_context(cadata=ca_pem) if ca_pem and address.scheme == "https" else None
        return fetch(url, headers, _TIMEOUT_S, _MOST_BYTES, proxy=proxy, tls=tls)
    except TimeoutError:
        raise MonitorError(f"it did not answer within {_TIMEOUT_S:g} s") from None
    except OSError as error:
        raise MonitorError(f"it cannot be reached ({error.strerror})") from None


def whole(value: float | None) -> int | None:
    return None if value is None else int(value)


def share(part: float | None, total: float | None) -> float | None:
    return part / total if part is not None and total else None
