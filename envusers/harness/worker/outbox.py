"""Sends a worker's events to the master, in order and in batches."""

import zlib
from collections.abc import Callable
from typing import Any

import gevent
import orjson
from gevent.event import Event

Events = list[tuple[Any, ...]]

_EVENTS_IN_A_MESSAGE = 1000
"""The master reads one message from each worker in turn, so a long one would keep all the others waiting."""
_MESSAGES_PER_S = 4000
"""The most that all workers together send in a second, unless messages are full. Each costs the master 0.1 ms."""
_SHORTEST_PAUSE_S = 0.001
_COMPRESSED_FROM_BYTES = 100_000


def packed(events: Events) -> bytes:
    """Return the events as JSON, which the master reads several times as fast as Locust's MessagePack.

    Long messages come when many episodes end at once. They wait in the master's memory, so they are compressed.
    """
    text = orjson.dumps(events)
    return text if len(text) < _COMPRESSED_FROM_BYTES else zlib.compress(text, 1)


def unpacked(data: bytes) -> Events:
    events: Events = orjson.loads(data if data.startswith(b"[") else zlib.decompress(data))
    return events


class Outbox:
    def __init__(self, send: Callable[[Events], None], workers: int) -> None:
        self._send = send
        self._pause_s = workers / _MESSAGES_PER_S
        self._events: Events = []
        self._pending = Event()
        self._closed = False
        self._sender = gevent.spawn(self._keep_sending)

    def post(self, *event: Any) -> None:
        if not self._events:
            self._pending.set()
        self._events.append(event)

    def close(self) -> None:
        """Return once every event has been sent."""
        self._closed = True
        self._pending.set()
        self._sender.join()
        # There are events left only if the sending greenlet has died. The master would wait for them for a minute.
        self._send_all()

    def _keep_sending(self) -> None:
        while self._events or not self._closed:
            self._pending.wait()
            self._pending.clear()
            self._send_all()
            if self._pause_s > _SHORTEST_PAUSE_S:
                gevent.sleep(self._pause_s)

    def _send_all(self) -> None:
        events, self._events = self._events, []
        for first in range(0, len(events), _EVENTS_IN_A_MESSAGE):
            self._send(events[first : first + _EVENTS_IN_A_MESSAGE])
