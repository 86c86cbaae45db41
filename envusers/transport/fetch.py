"""A GET request that is not part of the load. It has a deadline and a size limit, and follows no redirect."""

import ssl
from collections.abc import Mapping
from time import monotonic
from typing import Any

import requests
import urllib3

from envusers.transport.clock import at_most


def fetch(
    url: str,
    headers: Mapping[str, str],
    timeout_s: float,
    most_bytes: int,
    *,
    proxy: str | None = None,
    tls: ssl.SSLContext | None = None,
) -> tuple[int, bytes]:
    """Return the status and the body, which is cut off soon after `most_bytes`. Raises TimeoutError or OSError."""
    deadline = monotonic() + timeout_s
    with requests.Session() as session, at_most(timeout_s):
        session.trust_env = False
        if url.startswith("https:"):
            session.mount("https://", _SharedTls(tls or ssl.create_default_context()))
        proxies = {"all": proxy} if proxy else None
        try:
            with session.get(
                url, headers=headers, proxies=proxies, timeout=timeout_s, allow_redirects=False, stream=True
            ) as response:
                body = bytearray()
                while len(body) <= most_bytes and (chunk := response.raw.read1(2**16, decode_content=True)):
                    # Outside Locust nothing is patched, so `at_most` cannot interrupt a reply that trickles in.
                    if monotonic() > deadline:
                        raise TimeoutError
                    body += chunk
                return response.status_code, bytes(body)
        except (requests.Timeout, urllib3.exceptions.ReadTimeoutError):
            pass
        except (requests.RequestException, urllib3.exceptions.HTTPError, ValueError) as error:
            raise OSError(None, _first_cause(error)) from None
    raise TimeoutError


def proxy_for(url: str) -> str | None:
    """The proxy that the environment variables name for this URL."""
    proxy: str | None = requests.utils.select_proxy(url, requests.utils.get_environ_proxies(url))
    return proxy


def _first_cause(error: BaseException) -> str:
    """Return the innermost error's text. The libraries wrap it several times, in texts that repeat the URL."""
    while (cause := error.__cause__ or error.__context__) is not None:
        error = cause
    return getattr(error, "strerror", None) or type(error).__name__


class _SharedTls(requests.adapters.HTTPAdapter):
    def __init__(self, context: ssl.SSLContext) -> None:
        self._context = context
        super().__init__()

    def build_connection_pool_key_attributes(self, *args: Any, **kwargs: Any) -> Any:
        host, _ = super().build_connection_pool_key_attributes(*args, **kwargs)
        return host, {"ssl_context": self._context}

    def cert_verify(self, conn: Any, url: str, verify: Any, cert: Any) -> None:
        """Do nothing, because the context verifies. The default would load more certificates into it."""
