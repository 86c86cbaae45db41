"""Finds secrets in users' data, so that they can be kept out of logs, pages and run directories."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import quote

MASK = "[secret]"
WITHHELD = "[holds a secret]"
"""This replaces the whole text of an option or of a quotation."""

# The words of a name may be joined in any way, as in api_key, X-Api-Key, apiKey and "API key".
_SECRET_NAME = (
    r"(?:api|access|private|secret|signing|license|subscription|auth|app|openai|anthropic)[\W_]?keys?"
    r"|secret|passw(?:or)?d|passphrase|credential|authori[sz]ation|(?:token|cookies?|bearer|jwt)(?![\w-])"
)
# These are the forms of well-known providers' keys, of a JWT, of an HTTP credential and of a URL with a password.
_SECRET_FORM = (
    r"(?:sk-|hf_|gh[pousr]_|github_pat_|glpat-|xox[abp]-|nvapi-|AIza)[\w-]{16,}|AKIA[A-Z0-9]{16}"
    r"|eyJ[\w-]+\.[\w-]+\.[\w-]+|Bearer [\w.~+/-]{16,}|[a-z+]{2,20}://[^/\s:@]*:[^/\s@]+@"
)
_NAME, _FORM = re.compile(_SECRET_NAME, re.I), re.compile(_SECRET_FORM)
_NAME_WITH_VALUE = re.compile(rf"(?:{_SECRET_NAME})\w{{0,40}}\W{{0,3}}[:=]", re.I)
_SHORTEST = 6


def secrets_in(data: object, *, named: bool = False) -> Iterator[str]:
    """Yield each text, at any depth, that has the form of a key or lies under a name such as `llm_api_key`."""
    if isinstance(data, str):
        if named or _FORM.match(data):
            yield data
    elif isinstance(data, dict):
        for key, value in data.items():
            yield from secrets_in(value, named=named or _is_secret_name(key))
    elif isinstance(data, list | tuple):
        for item in data:
            yield from secrets_in(item, named=named)
    elif named and isinstance(data, int) and len(str(data)) >= _SHORTEST:
        yield str(data)


@lru_cache(maxsize=4096)
def _is_secret_name(key: object) -> bool:
    return _NAME.search(str(key)) is not None


def may_hold_a_secret(text: str) -> bool:
    """Whether text that could not be parsed is unsafe to quote in an error message."""
    return bool(_NAME_WITH_VALUE.search(text) or _FORM.search(text))


def worth_hiding(secrets: Iterable[str]) -> list[str]:
    """Return the secrets and their escaped forms, longest first. Hiding a very short one would garble other words."""
    forms = {form for secret in secrets if len(secret) >= _SHORTEST for form in _forms_of(secret)}
    return sorted(forms, key=len, reverse=True)


def _forms_of(secret: str) -> tuple[str, ...]:
    """A server may quote a secret inside JSON, a Python literal or a URL."""
    literals = json.dumps(secret), json.dumps(secret, ensure_ascii=False), repr(secret)
    return secret, quote(secret, safe="", errors="replace"), *(literal[1:-1] for literal in literals)


def hide(data: Any, secrets: Sequence[str]) -> Any:
    """Mask each of `secrets` in text, or in plain data at any depth."""
    if isinstance(data, str):
        for secret in secrets:
            data = data.replace(secret, MASK)
    elif isinstance(data, dict):
        return {hide(key, secrets): hide(value, secrets) for key, value in data.items()}
    elif isinstance(data, list | tuple):
        return [hide(item, secrets) for item in data]
    return data


def without_credentials(urls: str) -> str:
    """Remove user names, passwords and queries from one URL or a list of them."""
    return re.sub(r"(?<![^/,\s])[^/,\s@]*@|\?[^,\s]*", "", urls)
