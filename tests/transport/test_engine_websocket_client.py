"""The engine's shortcuts for small messages give the same frames as the websockets library."""

import itertools
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from websockets.frames import Frame, Opcode
from websockets.protocol import Protocol, Side

from envusers.core.errors import EnvFailure
from envusers.transport.engine_websocket_client import WebsocketClientEngine, _Frames
from envusers.transport.messages import too_large

SIZES = [0, 1, 2, 3, 124, 125, 126, 127, 128, 300, 65_535, 65_536]


def engine_reading(reads, limit=10**6):
    engine, reads, sent = object.__new__(WebsocketClientEngine), iter(reads), []
    engine.socket = SimpleNamespace(recv=lambda: next(reads), send=sent.append, sent=sent)
    engine._frames, engine._fragments, engine._limit = _Frames(engine.socket, b"", limit), None, limit
    return engine


def from_server(text):
    return Frame(Opcode.TEXT, text).serialize(mask=False)


@given(st.lists(st.sampled_from(SIZES), min_size=1, max_size=4), st.sets(st.integers(1, 400), max_size=3), st.data())
def test_messages_are_the_same_however_the_reads_cut_them(sizes, cuts, data):
    texts = [b"\x81" * size for size in sizes]
    frames = [from_server(text) for text in texts]
    stream = b"".join(frames)
    cuts |= data.draw(st.sets(st.sampled_from([*itertools.accumulate(map(len, frames))])))
    ends = sorted({0, len(stream), *(cut for cut in cuts if cut < len(stream))})
    engine = engine_reading(stream[start:end] for start, end in itertools.pairwise(ends))
    assert [engine.receive() for _ in texts] == texts
    assert not engine.has_unread


def test_a_small_message_is_held_to_the_size_limit():
    with pytest.raises(EnvFailure) as raised:
        engine_reading([from_server(b"x" * 100)], limit=99).receive()
    assert raised.value.reason == too_large(99).reason


@pytest.mark.parametrize("size", SIZES)
def test_a_server_reads_what_is_sent(size):
    engine, server = engine_reading([]), Protocol(Side.SERVER)
    engine.send(b"x" * size)
    server.receive_data(*engine.socket.sent)
    assert server.events_received() == [Frame(Opcode.TEXT, b"x" * size)]
