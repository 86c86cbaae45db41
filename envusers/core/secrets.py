"""Keeps secrets out of logs, pages and run directories.

A secret is recognised by its name or by its form. One that has neither looks like any other value, so the values of
reset data and actions are never stored, and are also removed from the errors and logs that echo them.
"""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote

MASK = "[secret]"
ANY_MASK = r"\[secret\]|\[value of [^\]]*\]"
"""A pattern for whatever stands in the place of something removed."""
WITHHELD = "[holds a secret]"
"""This replaces the whole text of an option or of a quotation."""

# A name is matched as lower-case words joined by "_", whether it was written api_key, X-Api-Key or apiKey.
_SECRET_NAME = re.compile(
    r"secret|passw(?:or)?d|passphrase|credential|authori[sz]ation"
    r"|(?:api|access|private|signing|license|auth|app)keys?|(?:token|cookies?|bearer|jwt)$|(?:^|_)(?:pwd|pw|pass|auth)$"
    r"|(?<!sort)(?<!primary)(?<!foreign)(?<!cache)(?<!public)(?<!answer)(?<!missing)(?<!unknown)_keys?$"
)
_WORD_BREAK = re.compile(r"[\W_]+|(?<=[a-z\d])(?=[A-Z])")
# Well-known providers' keys, a JWT, a private key, an HTTP credential, and the password in a URL.
_SECRET_FORM = re.compile(
    r"(?<![A-Za-z\d])(?P<key>(?:sk-|[sr]k_live_|hf_|gh[pousr]_|github_pat_|glpat-|xox[abp]-|nvapi-|AIza)[\w-]{16,}"
    r"|AKIA[A-Z0-9]{16}|eyJ[\w-]{1,999}\.[\w-]+\.[\w-]+)"
    r"|PRIVATE KEY-----(?P<pem>[\w\s\\+/=]{16,})"
    r"|(?:Bearer|Basic) (?P<credential>(?![A-Za-z]{1,15}(?![\w~+/=-]))[\w.~+/=-]{12,})"
    r"|://[^/\s:@]{0,99}:(?P<password>[^/\s]{1,999})@"
)
# NAME=VALUE, "NAME": "VALUE", NAME: VALUE and --NAME VALUE. Quotes are escaped where JSON holds JSON.
_PAIR = re.compile(
    r"(?<![\w-])(?=(?P<name>[\w-]{2,60})(?P<joint>\\{0,7}[\"']?\s?[:=]\s?|(?P<space> ))"
    r"(?:\\{0,7}(?P<quote>[\"'])(?P<quoted>(?:(?!\\{0,7}(?P=quote)).){1,999})|(?P<bare>[^\s\"'\\&,;(){}<>\[\]]{1,999})))"
)
# Most text has none of these, and looking for them is many times quicker than the two patterns above.
_FORM_HINTS: tuple[str, ...] = (
    "sk-",
    "_live_",
    "hf_",
    "ghp_",
    "gho_",
    "ghu_",
    "ghs_",
    "ghr_",
    "_pat_",
    "glpat-",
    "xox",
    "nvapi-",
)
_FORM_HINTS += ("AIza", "AKIA", "eyJ", "KEY---", "Bearer ", "Basic ", "@")
_NAME_HINTS = ("key", "secret", "pass", "pw", "auth", "token", "cookie", "bearer", "jwt", "credential")
_NO_VALUE = re.compile(rf"{ANY_MASK}|None|null|[Tt]rue|[Ff]alse|\.\.\.|\$\w*|--.*|=")
_QUERY_VALUE = re.compile(r"(?<=\S[?&])[\w.-]{1,60}=([^\s\"'\\&]{8,})")
_NAME_WITH_JOINT = re.compile(r"(?<![\w-])([\w-]{2,60})\W{0,3}[:=]")
_AROUND_A_CUT = re.compile(r"(?<![^\s\"'])([^\s\"']{0,200}?)\.\.\.([^\s\"']*)")
_SHORTEST = 6
_SEARCHED = 2000
_MOST_VALUES = 200
_LABELS = frozenset({"scenario", "tool_name", "name", "type", "env_name", "split"})
"""The keys whose values name rows of the results, and so are stored."""


def secrets_in(data: object, *, named: bool = False) -> Iterator[str]:
    """Yield each secret at any depth: a value under a name such as `llm_api_key`, or one that stands within a text."""
    if isinstance(data, str):
        if named:
            yield data
        for start, end in _secret_spans(data[:_SEARCHED]):
            yield from {data[start:end], unquote(data[start:end])}
    elif isinstance(data, Mapping):
        for key, value in data.items():
            yield from secrets_in(value, named=named or _is_secret_name(key))
    elif isinstance(data, list | tuple):
        for item in data:
            yield from secrets_in(item, named=named)
    elif named and isinstance(data, int) and len(str(data)) >= _SHORTEST:
        yield str(data)


@lru_cache(maxsize=4096)
def _is_secret_name(key: object) -> bool:
    return _SECRET_NAME.search(_WORD_BREAK.sub("_", str(key)).strip("_").lower()) is not None


def _secret_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each secret that the text itself gives away, by its form or by the name before it."""
    for found in _SECRET_FORM.finditer(text) if any(map(text.__contains__, _FORM_HINTS)) else ():
        yield found.span(found.lastgroup or 0)
    for found in _PAIR.finditer(text) if any(map(text.lower().__contains__, _NAME_HINTS)) else ():
        if (found["space"] and not found["name"].startswith("--")) or not _is_secret_name(found["name"]):
            continue
        group = "quoted" if found["quote"] else "bare"
        # A word after a colon is usually prose, as in "invalid token: expired".
        is_prose = group == "bare" and ":" in found["joint"] and re.fullmatch(r"[A-Za-z]{1,15}\W?", found[group])
        if not is_prose and not _NO_VALUE.fullmatch(found[group]):
            yield found.span(group)


def may_hold_a_secret(text: str) -> bool:
    """Whether text that could not be parsed is unsafe to quote in an error message."""
    return any(map(_is_secret_name, _NAME_WITH_JOINT.findall(text))) or bool(_SECRET_FORM.search(text))


def worth_hiding(secrets: Iterable[str]) -> list[str]:
    """Return the secrets and their escaped forms, longest first. Hiding a very short one would garble other words."""
    forms = {form for secret in secrets if len(secret) >= _SHORTEST for form in _forms_of(secret)}
    return sorted(forms, key=len, reverse=True)


def _forms_of(secret: str) -> set[str]:
    """A server may quote a secret inside JSON, a Python literal or a URL."""
    literals = json.dumps(secret), json.dumps(secret, ensure_ascii=False), repr(secret)
    return {secret, quote(secret, safe="", errors="replace"), *(literal[1:-1] for literal in literals)}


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


def masks_for_values(data: object) -> dict[str, str]:
    """Map the texts in reset data or actions to words that name their keys, for `scrub`.

    Short words are left, because masking them would garble other text. Of very many texts only the most frequent are
    taken, since a secret is usually the same in every row.
    """
    counts = Counter(_texts_in(data, "")).most_common(_MOST_VALUES)
    masks = {form: f"[value of {key[:40]}]" for (key, text), _ in counts for form in _forms_of(text)}
    return dict(sorted(masks.items(), key=lambda item: -len(item[0])))


def _texts_in(data: object, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(data, str):
        if key not in _LABELS and len(data) >= (8 if data.isalpha() else _SHORTEST):
            yield key, data
    elif isinstance(data, Mapping):
        for name, value in data.items():
            yield from _texts_in(value, str(name))
    elif isinstance(data, list | tuple):
        for item in data:
            yield from _texts_in(item, key)


def digested(data: Any, masks: Mapping[str, str]) -> Any:
    """Replace the values from `masks_for_values` at any depth. Each keeps a digest, so data can still be compared."""
    if isinstance(data, str):
        for value, mask in masks.items():
            if value in data:
                data = data.replace(value, f"{mask[:-1]}, {_digest(value)}]")
    elif masks and isinstance(data, Mapping):
        return {key: digested(value, masks) for key, value in data.items()}
    elif masks and isinstance(data, list | tuple):
        return [digested(item, masks) for item in data]
    return data


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def scrub(text: str, secrets: Sequence[str] = (), values: Mapping[str, str] | None = None) -> str:
    """Mask `secrets`, the `values` from `masks_for_values`, and whatever else looks like a secret, anywhere in text."""
    values = values or {}
    for value, mask in values.items():
        if value in text:
            text = text.replace(value, MASK if value in secrets else mask)
    text = hide(text, secrets)
    if "..." in text and (known := [*secrets, *values]):
        text = _AROUND_A_CUT.sub(lambda found: _without_remnants(found[1], found[2], known), text)
    pieces, done = [], 0
    queries = [found.span(1) for found in _QUERY_VALUE.finditer(text)] if "?" in text else []
    for start, end in sorted([*_secret_spans(text), *queries]):
        if start >= done:
            pieces += [text[done:start], MASK]
        done = max(done, end)
    return "".join(pieces) + text[done:]


def _without_remnants(head: str, tail: str, known: Sequence[str]) -> str:
    """Pydantic and others quote a long input without its middle, which can leave the two ends of a secret."""
    if len(head) >= 4 and any(secret.startswith(head) for secret in known):
        head = MASK
    if len(tail) >= 4 and any(secret.endswith(tail) for secret in known):
        tail = MASK
    return f"{head}...{tail}"


def log_scrubber(data: object, secrets: Iterable[str], variables: Mapping[str, str]) -> Callable[[str], str]:
    """Return a function that takes lines of a server's log and gives them back without secrets.

    `data` is the reset data and actions that the server is sent, `secrets` are any others that are known, such as
    `Target.secrets`, and `variables` is the server's environment.
    """
    # PWD and OLDPWD are folders, and a log is of little use without its paths.
    in_variables = secrets_in({name: value for name, value in variables.items() if not name.endswith("PWD")})
    known, values = worth_hiding([*secrets, *secrets_in(data), *in_variables]), masks_for_values(data)
    return lambda text: scrub(text, known, values)


def without_credentials(urls: str) -> str:
    """Remove user names, passwords and queries from one URL or a list of them."""
    return re.sub(r"(?<![^/,\s])[^/,\s@]*@|\?[^,\s]*", "", urls)


def as_stored(value: Any) -> Any:
    """Return the value of an option, or a mapping of options, in the form in which it may be stored or shown.

    Inline JSON is reduced to its keys and a digest. URLs lose their credentials, and other text its secrets.
    """
    if isinstance(value, Mapping):
        return {name: as_stored(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_stored(each) for each in value]
    if not isinstance(value, str):
        return value
    if re.match(r"\s*(?:\[\s*)?\{\s*[\"'}]", value):
        return _keys_and_digest(value)
    is_url = not re.search(r"[^,]\s", value.strip()) and re.search(r"://|(?::\d+|/)\?|\w\?[\w.-]+=", value)
    return scrub(without_credentials(value) if is_url else value)


def _keys_and_digest(text: str) -> str:
    keys: dict[str, None] = {}
    with suppress(ValueError, TypeError, RecursionError):
        data = json.loads(text)
        keys = dict.fromkeys(key for row in (data if isinstance(data, list) else [data]) for key in row)
        text = json.dumps(data, sort_keys=True)
    names = scrub(", ".join(map(str, keys)))[:200]
    digest = _digest(text)
    return f"[JSON with the keys {names}; digest {digest}]" if keys else f"[JSON; digest {digest}]"
