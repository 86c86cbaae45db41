"""Reads a stream of server-sent events, as the HTML standard defines it."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple


class Event(NamedTuple):
    name: str
    """This is `message` if the server named none."""
    data: str
    id: str | None = None
    retry_ms: int | None = None


def read_events(chunks: Iterable[bytes]) -> Iterator[Event]:
    """Yield each event once it is whole. Comments are skipped, and only one space is removed after a field's colon."""
    fields: dict[str, str] = {}
    data: list[str] = []
    for lines in _lines(chunks):
        for line in lines:
            if line:
                name, _, value = line.partition(":")
                if name == "data":
                    data.append(value.removeprefix(" "))
                elif name in ("event", "id", "retry"):
                    fields[name] = value.removeprefix(" ")
            elif fields or data:
                retry = fields.get("retry")
                retry_ms = int(retry) if retry and retry.isdecimal() and len(retry) < 10 else None
                yield Event(fields.get("event") or "message", "\n".join(data), fields.get("id"), retry_ms)
                fields, data = {}, []


def _lines(chunks: Iterable[bytes]) -> Iterator[list[str]]:
    """Yield the lines that each chunk completes. A line ends with CR, LF or both."""
    unfinished: list[bytes] = []
    after_cr = False
    for chunk in chunks:
        if after_cr:
            chunk = chunk.removeprefix(b"\n")
        after_cr = chunk.endswith(b"\r")
        if end := len(chunk) if chunk.endswith(b"\n") else max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1:
            unfinished.append(chunk[:end])
            text = b"".join(unfinished).decode(errors="replace").removeprefix("\ufeff")
            unfinished, chunk = [], chunk[end:]
            if "\r" in text:
                text = text.replace("\r\n", "\n").replace("\r", "\n")
            yield text.split("\n")[:-1]
        if chunk:
            unfinished.append(chunk)
