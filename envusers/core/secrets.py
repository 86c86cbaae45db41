"""Finds secrets in users' data, so that they can be kept out of logs, pages and run directories."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

MASK = "[secret]"
WITHHELD = "[holds a secret]"
"""Stands for the whole of an option's text."""

_SECRET_KEY = re.compile(
    r"(?:api|access|private|secret)_?key|token$|secret|passw(?:or)?d|credential|^authorization$", re.I
)
_SHORTEST = 6


def secrets_in(data: object) -> Iterator[str]:
    """The texts under keys such as `llm_api_key`, at any depth."""
    if isinstance(data, dict):
        for key, value in data.items():
            if isinstance(value, str) and _SECRET_KEY.search(str(key)):
                yield value
            else:
                yield from secrets_in(value)
    elif isinstance(data, list | tuple):
        for item in data:
            yield from secrets_in(item)


def worth_hiding(secrets: Iterable[str]) -> list[str]:
    """Longest first, without those so short that hiding them would garble ordinary words."""
    return sorted({secret for secret in secrets if len(secret) >= _SHORTEST}, key=len, reverse=True)


def hide(data: Any, secrets: Sequence[str]) -> Any:
    """Text, or plain data at any depth, with each of `secrets` masked."""
    if isinstance(data, str):
        for secret in secrets:
            data = data.replace(secret, MASK)
    elif isinstance(data, dict):
        return {hide(key, secrets): hide(value, secrets) for key, value in data.items()}
    elif isinstance(data, list | tuple):
        return [hide(item, secrets) for item in data]
    return data


def without_credentials(urls: str) -> str:
    """One URL or a list of them, less user names, passwords and queries."""
    return re.sub(r"(?<![^/,\s])[^/,\s@]*@|\?[^,\s]*", "", urls)
