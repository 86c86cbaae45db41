"""The host process, reached with its client and without Locust."""

import contextlib
import socket
from pathlib import Path

import gevent
import psutil
import pytest

from envusers.core.errors import EnvFailure, SetupError
from envusers.core.settings import Settings
from envusers.protocols.lone_session import lone_session
from envusers.protocols.python_env import PythonEnvClient
from envusers.servers.server import open_server

ENVS = Path(__file__).with_name("sample_envs.py")


def place(comment):
    lines = ENVS.read_text().splitlines()
    return f"sample_envs.py:{next(n for n, line in enumerate(lines, 1) if line.endswith(f'# {comment}'))} in "


@contextlib.contextmanager
def host(name, **options):
    settings = Settings.from_options({"env": name if ":" in name else f"{ENVS}:{name}", **options})
    with open_server(settings, None, watch=False) as server:
        yield server.inspect(PythonEnvClient)[0]


@contextlib.contextmanager
def episode(target, timeout_s=20, **row):
    with lone_session(PythonEnvClient, target, timeout_s) as session:
        session.call(session.client.reset, row)
        yield session


def move(session, text):
    return session.call(session.client.step, {"text": text})


def failure_of(session, text):
    with pytest.raises(EnvFailure) as caught:
        move(session, text)
    return caught.value.code, caught.value.detail


def test_a_crash_fails_the_sessions_of_its_process_with_its_line_and_the_next_session_plays():
    with host("Troubled", env_runner="serial") as target:
        for text, words in (("exit", "exited with code 7"), ("segfault", "killed by SIGSEGV")):
            with episode(target) as bystander, episode(target) as session:
                code, detail = failure_of(session, text)
                assert code == "env_died" and words in detail and place(text) in detail
                assert failure_of(bystander, "fine") == (code, detail)
        with episode(target) as session:
            code, detail = failure_of(session, "raise")
            assert code == "env_raised" and "KeyError: 'missing'" in detail and place("raise") in detail
            assert move(session, "loop").observation["main"] is True


@pytest.mark.parametrize(
    ("runner", "text", "code"),
    [("serial", "hang", "env_hung"), ("threads", "hang", "reply_timeout"), ("threads", "regex", "env_hung")],
)
def test_a_hang_is_named_by_its_line_and_the_next_session_plays(runner, text, code):
    with host("Troubled", env_runner=runner) as target:
        with episode(target) as session:
            session._timeout_s = 0.5
            found, detail = failure_of(session, text)
        assert found == code and place(text) in detail
        with episode(target) as session:
            assert move(session, "end")[1:3] == (1, True)


def test_processes_keep_sessions_apart_and_are_used_again():
    with host("Troubled", env_runner="processes") as target:
        with episode(target) as one, episode(target) as other, episode(target) as doomed:
            pids = {move(each, "alarm").observation["pid"] for each in (one, other)}
            assert failure_of(doomed, "exit")[0] == "env_died"
            assert len(pids) == 2 and move(one, "fine").reward == 1
            assert target.get_json("/stats", 5) == {"total_sessions": 2}
        with episode(target) as later:
            assert move(later, "fine").observation["pid"] in pids
    assert not any(map(psutil.pid_exists, pids))


def test_the_wait_for_a_thread_is_reported_apart_and_signals_fail_there():
    with host("Troubled", env_workers=1) as target, episode(target) as one, episode(target) as other:
        move(one, "sleep")
        assert one.client.times_s[0] >= 0.15 and one.client.times_s[1] < 1e-6
        gevent.joinall([gevent.spawn(move, each, "sleep") for each in (one, other)], raise_error=True)
        in_env_s, wait_s = max((each.client.times_s for each in (one, other)), key=sum)
        assert wait_s > 0.05 and in_env_s >= 0.15
        assert failure_of(one, "alarm")[0] == "env_off_main_thread"


def test_an_async_env_runs_on_the_loop_and_a_stuck_await_is_named():
    with host("Waiting") as target, episode(target) as session:
        assert target.facts["runner"] == "asyncio"
        assert session.call(session.client.step, {"seconds": 0}).reward == 0.5
        session._timeout_s = 0.3
        with pytest.raises(EnvFailure) as caught:
            session.call(session.client.step, {"seconds": 60})
        assert caught.value.code == "reply_timeout" and place("await") in caught.value.detail


def test_a_tool_class_lists_its_tools_refuses_by_raising_and_is_scored():
    with host("Shop", env_kwargs='{"price": 10}') as target, episode(target, budget=30) as session:
        client = session.client
        tools = {tool.name: tool.input_schema for tool in client.list_tools()}
        assert tools.keys() == {"buy", "look"} and tools["buy"]["required"] == ["item"]
        assert tools["buy"]["properties"] == {"item": {"enum": ["tea", "jam"]}, "count": {"type": "integer"}}
        assert session.call(client.call_tool, "buy", {"item": "tea", "count": 3}).observation == {"result": "3 tea"}
        with pytest.raises(EnvFailure) as caught:
            session.call(client.call_tool, "buy", {"item": "tea", "count": 4})
        assert (caught.value.mark, caught.value.detail) == ("refusal", "That costs too much.")
        assert session.call(client.verify_episode, {}).reward == 3


def test_a_factory_is_told_from_a_reward_function_and_a_stranger_gets_no_session():
    with host("make_board") as target, episode(target) as session:
        assert target.facts["action_schema"]["properties"] == {"column": {"type": "integer"}}
        assert session.call(session.client.step, {"column": 2}).observation == {"column": 2}
        with socket.create_connection(target.endpoint[1], 5) as stranger:
            stranger.sendall(b"0" * 32 + b'["open", [], 0, 5]\n')
            assert stranger.recv(100).startswith(b"HTTP/1.0 403")


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("Shopp", {}, "has no 'Shopp'; did you mean 'Shop'?"),
        ("no_such_package.envs:Shop", {"env_runner": "processes"}, "No module named 'no_such_package'.*--env-python"),
        ("Shop", {"env_kwargs": '{"cost": 1}'}, "unexpected keyword argument 'cost'"),
        ("Shop", {"env_kwargs": "[1]"}, "must be a JSON object"),
        ("Shop", {"env_python": "no-such-python"}, "--env-python: there is no program"),
    ],
)
def test_an_env_that_cannot_be_played_says_why(name, options, words):
    with pytest.raises(SetupError, match=words), host(name, **options):
        pass


def test_the_resets_of_other_sessions_are_not_taken_for_a_steps_use_of_random():
    seen = []

    def play(target):
        with lone_session(PythonEnvClient, target, 20) as session:
            for seed in range(20):
                for method, argument in ((session.client.reset, {"seed": seed}), (session.client.step, {"action": 1})):
                    session.call(method, argument)
                    seen.extend(session.client.sightings or ())

    with host("Maze") as target:
        gevent.joinall([gevent.spawn(play, target) for _ in range(3)], raise_error=True)
    assert seen == []
