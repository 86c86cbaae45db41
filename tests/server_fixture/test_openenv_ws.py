import pytest
from servers import wait_for
from websockets.exceptions import InvalidStatus


@pytest.mark.parametrize(
    ("message", "code"),
    [
        ("{", "INVALID_JSON"),
        ({"type": "dance"}, "UNKNOWN_TYPE"),
        ({"type": "state", "id": 1}, "VALIDATION_ERROR"),
        ({"type": "close", "data": {}}, "VALIDATION_ERROR"),
        ({"type": "reset", "data": None}, "VALIDATION_ERROR"),
        ({"type": "step"}, "VALIDATION_ERROR"),
        ({"type": "step", "data": {"wait_seconds": "long"}}, "VALIDATION_ERROR"),
        ({"type": "step", "data": {"type": "list_tools"}}, "VALIDATION_ERROR"),
    ],
)
def test_a_bad_message_is_refused_and_the_session_goes_on(benchmark_server, connect, message, code):
    session = connect(benchmark_server)
    assert session.ask(message)["data"]["code"] == code
    assert session.state() == {"episode_id": None, "step_count": 0}


@pytest.mark.parametrize("message", [b"{}", "[]"])
def test_binary_frames_and_non_objects_end_the_session(benchmark_server, connect, message):
    session = connect(benchmark_server)
    assert session.ask(message)["data"]["code"] == "SESSION_ERROR"
    assert session.close_code() == 1000


def test_a_wrong_path_gets_403(benchmark_server, connect):
    with pytest.raises(InvalidStatus, match="403"):
        connect(benchmark_server, "/ws/")


def test_compression_is_accepted(benchmark_server, connect):
    assert "permessage-deflate" in connect(benchmark_server).connection.response.headers["Sec-WebSocket-Extensions"]


def test_pipelined_steps_are_answered_in_order(benchmark_server, connect):
    session = connect(benchmark_server)
    identity = session.reset()["observation"]["session_hash"]
    for wait_s in (0.05, -1, 0.01, float("nan")):
        session.send({"type": "step", "data": {"wait_seconds": wait_s}})
    for count, waited_s in enumerate((0.05, 0, 0.01, 0), start=1):
        reply = session.receive()["data"]
        seen = reply["observation"]
        assert (seen["waited_seconds"], seen["step_count"], seen["session_hash"]) == (waited_s, count, identity)
        assert reply["reward"] == 1 / (1 + waited_s)


def test_a_full_server_refuses_after_the_handshake_and_close_frees_the_slot_before_teardown(start, connect):
    server = start("--env benchmark --max-sessions 1 --done-delay 600")
    first, second = connect(server), connect(server)
    refusal = second.receive()["data"]
    assert (refusal["code"], refusal["active_sessions"], refusal["max_sessions"]) == ("CAPACITY_REACHED", 1, 1)
    assert second.close_code() == 1000
    first.send({"type": "close"})
    wait_for(lambda: server.stats()["served"]["close"])
    assert "observation" in connect(server).reset()
    stats = server.stats()
    assert (stats["sessions_opened"], stats["sessions_refused"], stats["peak_sessions"]) == (2, 1, 1)


def test_only_a_pong_to_our_ping_keeps_a_session_alive(start, connect, connect_bare):
    server = start("--env benchmark --ping-interval 0.05 --ping-timeout 0.5")
    polite, deaf = connect(server), connect_bare(server)
    polite.send({"type": "step", "data": {"wait_seconds": 0.8}})

    def chatter_until_dropped():
        deaf.send("unsolicited", opcode=0xA)
        deaf.send({"type": "state"})
        return b"\x03\xf3keepalive ping timeout" in deaf.socket.recv(65536)

    wait_for(chatter_until_dropped)
    assert polite.receive()["type"] == "observation"
    assert server.stats()["ended"]["ping_timeout"] == 1


@pytest.mark.parametrize("mode", ["thread --threads 1", "blocking", "cpu"])
def test_wait_modes_that_serve_one_step_at_a_time(start, connect, mode):
    server = start(f"--env benchmark --reply-size 20kB --wait-mode {mode}")
    sessions = [connect(server), connect(server)]
    for session in sessions:
        session.send({"type": "step", "data": {"wait_seconds": 0.05}})
    first, second = (session.receive()["data"]["observation"] for session in sessions)
    assert len(first["padding"]) == 20_000
    assert abs(first["timestamp"] - second["timestamp"]) > 0.01
    service = server.stats()["service_ms"]
    assert service["count"] == 2
    assert min(service["p50"], service["mean"]) > 49
