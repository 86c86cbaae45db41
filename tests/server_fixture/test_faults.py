import json
from collections import Counter

import psutil
import pytest
from servers import wait_for
from websockets.exceptions import ConnectionClosed, InvalidMessage

GET_CART = {"type": "step", "data": {"type": "call_tool", "tool_name": "get_cart"}}


def test_faults_are_seeded_and_counted(start, connect):
    def outcome(session):
        while session.reset()["observation"]["reward_type"] == "reset_error":
            yield "reset_error"
        try:
            error = session.call("get_cart").get("error", "")
            yield "error" if "Status code: 500" in error else "ok"
        except json.JSONDecodeError:
            yield "malformed"
        except ConnectionClosed:
            yield "disconnect"

    def run():
        server = start("--seed 5 --error-rate .2 --disconnect-rate .2 --malformed-rate .2 --reset-error-rate .2")
        return [seen for _ in range(25) for seen in outcome(connect(server))], server.stats()

    outcomes, stats = run()
    assert len(set(outcomes)) == 5
    assert Counter(stats["faults"]) == Counter(seen for seen in outcomes if seen != "ok")
    assert stats["served"]["tool_call"] == 25
    assert run()[0] == outcomes


def test_a_hung_call_ends_with_its_client_even_if_cancelled_calls_are_kept(start, connect, http):
    server = start("--hang-rate 1 --keep-cancelled")
    session = connect(server)
    session.reset()
    session.send(GET_CART)
    wait_for(lambda: server.stats()["in_flight"] == 1)
    session.connection.close()
    with pytest.raises(TimeoutError):
        http(server, "/step", {"action": GET_CART["data"]}, timeout_s=0.1)
    wait_for(lambda: (stats := server.stats())["faults"]["hang"] == 2 and not stats["in_flight"])
    assert server.stats()["total_sessions"] == 0


@pytest.mark.parametrize(("options", "held"), [("", 0), ("--keep-cancelled", 1)])
def test_a_call_whose_client_left(start, connect, connect_bare, options, held):
    server = start(f"--env benchmark {options}")
    leaving = connect_bare(server)
    leaving.send({"type": "step", "data": {"wait_seconds": 600}})
    wait_for(lambda: server.stats()["in_flight"])
    leaving.fin()
    assert leaving.socket.recv(1) == b""
    connect(server).close()
    wait_for(lambda: (stats := server.stats())["total_sessions"] == stats["in_flight"] == held)


def test_slots_leak_only_on_the_chosen_endings(start, connect, connect_bare):
    server = start("--leak-slots-on rst --leak-slots-on silent --ping-interval 0.3 --ping-timeout 0.3")
    endings = [
        ("close", lambda: connect(server).close(), 0),
        ("fin", lambda: connect_bare(server).fin(), 0),
        ("rst", lambda: connect_bare(server).rst(), 1),
        ("ping_timeout", lambda: connect_bare(server), 2),
    ]
    for name, end, leaked in endings:
        end()
        wait_for(lambda name=name: server.stats()["ended"][name] == 1)
        assert server.stats()["total_sessions"] == leaked


@pytest.mark.parametrize(
    ("options", "leaks"),
    [("", 0), ("--leak-memory 1MB --leak-memory-on close --leak-descriptors --leak-threads", 1)],
)
def test_resources_return_to_a_flat_level_unless_they_leak(start, connect, options, leaks):
    server = start(f"--session-memory 2MB {options}")
    process = psutil.Process(server.process.pid)
    idle_descriptors = process.num_fds()

    def wave(number):
        sessions = [connect(server, compression=None) for _ in range(10)]
        for session in sessions:
            session.reset()
            session.close()
        wait_for(lambda: process.num_fds() == idle_descriptors + 10 * number * leaks)
        return process.memory_info().rss, process.num_threads()

    (rss_before, threads_before), (rss_after, threads_after) = wave(1), wave(2)
    assert rss_after - rss_before == pytest.approx(10e6 * leaks, abs=2e6)
    assert threads_after - threads_before == 10 * leaks


def test_zombies(start, connect):
    server = start("--isolation process --zombies")
    session = connect(server)
    session.reset()
    session.close()
    tree = psutil.Process(server.process.pid).children(recursive=True)
    wait_for(lambda: psutil.STATUS_ZOMBIE in [process.status() for process in tree])
    server.process.terminate()
    server.process.wait(10)
    assert not any(process.is_running() for process in tree)


def test_idle_sessions_are_dropped_but_busy_ones_are_not(start, connect, http):
    server = start("--env benchmark --idle-timeout 0.3")
    http(server, "/mcp", {"jsonrpc": "2.0", "id": 1, "method": "openenv/session/create"})
    session = connect(server)
    assert "observation" in session.step(wait_seconds=0.4)
    assert session.close_code() is None
    wait_for(lambda: server.stats()["ended"]["server"] == server.stats()["field_faults"]["idle_drop"] == 2)


def test_after_a_late_reply_each_reply_answers_the_previous_request(start, connect):
    session = connect(start("--env benchmark --late-reply-rate 1"))
    session.send({"type": "step", "data": {}})
    assert session.ask({"type": "state"})["type"] == "observation"
    assert session.ask({"type": "reset"})["type"] == "state"


def test_a_burst_beyond_the_limit_is_dropped_and_so_is_a_large_message(start, connect):
    server = start("--accept-burst 1 --max-message 1kB")
    starting = connect(server, compression=None)
    with pytest.raises((InvalidMessage, ConnectionClosed, ConnectionError)):
        connect(server)
    starting.reset()
    assert "observation" in connect(server).reset()
    assert server.stats()["field_faults"]["burst_drop"] == 1

    starting.send({"type": "reset", "data": {"scenario": "x" * 1000}})
    assert starting.close_code() == 1009
    wait_for(lambda: server.stats()["ended"]["server"] == 1)


def test_shared_state_and_silent_resets_show_only_in_company(start, connect):
    server = start("--shared-state --silent-reset-rate 1 --slow-verify-rate 1 --slow-verify-delay 0.01")
    first = connect(server)
    first.reset(episode_id="mine")
    first.call("save_note", text="secret")
    assert first.state() == {"episode_id": "mine", "step_count": 1}

    second = connect(server)
    second.reset()
    assert "secret" in second.call("list_notes")["tool_result"]
    first.call("get_cart")
    state = first.state()
    assert state["episode_id"] != "mine"
    assert state["step_count"] == 0

    first.close()
    second.close()
    third = connect(server)
    third.reset()
    assert third.call("list_notes")["tool_result"] == "[]"
    third.call("verify")
    counted = server.stats()["field_faults"]
    assert (counted["silent_reset"], counted["slow_verify"]) == (2, 1)


def test_only_a_session_that_ends_during_a_call_leaks_on_mid_call(start_in_thread, connect_bare):
    server = start_in_thread("--env benchmark --leak-slots-on mid_call")
    connect_bare(server).rst()
    leaving = connect_bare(server)
    leaving.send({"type": "step", "data": {"wait_seconds": 600}})
    wait_for(lambda: server.stats()["in_flight"])
    leaving.rst()
    wait_for(lambda: server.stats()["ended"]["rst"] == 2)
    assert server.stats()["total_sessions"] == server.stats()["ended_mid_call"] == 1


def test_rewards_become_zero_under_load_and_after_some_resets(start_in_thread, connect):
    server = start_in_thread("--env benchmark --zero-rewards-above 1 --zero-rewards-after 1")
    session = connect(server)
    session.reset()
    rewards = [session.step()["reward"]]
    other = connect(server)
    rewards.append(other.step()["reward"])
    other.close()
    rewards.append(session.step()["reward"])
    session.reset()
    rewards.append(session.step()["reward"])
    assert rewards == [1, 0, 1, 0]
    assert server.stats()["field_faults"]["zero_reward"] == 2


@pytest.mark.parametrize(("options", "faulty"), [("", False), ("--ignore-seed --reset-keeps-state", True)])
def test_a_second_reset_with_the_same_seed(start_in_thread, connect, options, faulty):
    session = connect(start_in_thread(options))
    session.reset()
    session.call("save_note", text="left over")
    session.call("done")
    budgets = {session.reset(seed=7)["observation"]["budget"] for _ in range(5)}
    assert (len(budgets) > 1) == faulty
    assert ("left over" in session.call("list_notes")["tool_result"]) == faulty


def test_each_reset_slows_later_turns_and_one_turn_drops_every_session(start_in_thread, connect):
    server = start_in_thread("--env benchmark --slowdown-per-reset 10ms --drop-all-after 2")
    sessions = [connect(server) for _ in range(3)]
    for session in sessions:
        session.reset()
    sessions[0].step()
    assert server.stats()["service_ms"]["mean"] >= 29
    sessions[0].send({"type": "step", "data": {}})
    assert [session.close_code() for session in sessions] == [None] * 3
    assert "observation" in connect(server).step()


def test_the_cpu_time_of_a_child_that_has_exited_is_credited_to_its_parent(start, connect):
    server = start("--isolation process --episode-cpu 0.1 --max-open-files 100")
    session = connect(server)
    session.reset()
    session.close()
    process = psutil.Process(server.process.pid)
    (fork_server,) = process.children()
    wait_for(lambda: (times := fork_server.cpu_times()).children_user + times.children_system >= 0.08)
    assert process.rlimit(psutil.RLIMIT_NOFILE)[0] == 100
