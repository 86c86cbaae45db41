"""Reads a stream of server-sent events."""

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
    fields, data = dict[str, str](), list[str]()
    for line in _lines(chunks):
        name, _, value = line.partition(":")
        if name == "data":
            data.append(value.removeprefix(" "))
        elif name in ("event", "id", "retry"):
            fields[name] = value.removeprefix(" ")
        elif not line and (fields or data):
            retry = fields.get("retry", "")
            retry_ms = int(retry) if retry.isdecimal() and len(retry) < 10 else None
            yield Event(fields.get("event") or "message", "\n".join(data), fields.get("id"), retry_ms)
            fields, data = {}, []


def event_data(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The data of each server-sent event that has some."""
    return (event.data.encode() for event in read_events(chunks) if event.data.strip())


def _lines(chunks: Iterable[bytes]) -> Iterator[str]:
    partial = bytearray()
    for chunk in chunks:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            line, partial = partial + end, bytearray()
            yield line.decode(errors="replace").removesuffix("\r").removeprefix("\ufeff")
        partial += rest
