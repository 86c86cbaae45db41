"""Reads a stream of server-sent events."""

from collections.abc import Iterable, Iterator


def event_data(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The data of each server-sent event that has some."""
    partial, data = bytearray(), list[bytes]()
    for chunk in chunks:
        *lines, rest = chunk.split(b"\n")
        for piece in lines:
            line, partial = bytes(partial + piece).rstrip(b"\r"), bytearray()
            if line.startswith(b"data:"):
                data.append(line[5:])
            elif not line:
                if event := b"\n".join(data).strip():
                    yield event
                data = []
        partial += rest
