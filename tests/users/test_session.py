"""A session's counting and blame, with a client that follows a script and a clock that the test moves."""

import re
from types import SimpleNamespace

import pytest
from gevent import GreenletExit

from envusers.analysis.blame import UserRules
from envusers.core.errors import EnvFailure
from envusers.core.settings import Settings
from envusers.core.text import one_line
from envusers.harness.worker.recorder import Recorder
from envusers.protocols import jsonrpc, vector
from envusers.protocols.client import Client
from envusers.protocols.openenv_replies import read_step
from envusers.protocols.replies import Reply
from envusers.transport import clock as clock_module
from envusers.transport.clock import Aborted, CallClock, Expired
from envusers.users import session as session_module
from envusers.users.session import Session, SessionBusyError
from envusers.workload.tools import Tool

LOOK = Tool("look", {"type": "object", "properties": {"k": {"type": "integer"}}})


class ScriptedClient(Client):
    keeps_deadline = True
    outlives_connection = False

    def __init__(self):
        super().__init__(SimpleNamespace(name="h", facts={}), CallClock())
        self.did = []

    def close(self):
        self.did.append("close")

    def drop(self, *, reset=False):
        self.did.append("rst" if reset else "drop")


class Rig:
    def __init__(self, monkeypatch):
        self.now_s, self.posted, self.reported, self.failures = 100.0, [], [], []
        monkeypatch.setattr(clock_module, "perf_counter", lambda: self.now_s)
        self.run = SimpleNamespace(
            settings=Settings(client_timeout=5),
            recorder=Recorder(),
            quote=lambda words, _: one_line(words, 300, ["hunter2hunter2"]),
            blame_rules=UserRules(),
            has_rules=False,
            post=lambda *event: self.posted.append(event),
        )
        self.client = ScriptedClient()
        server = SimpleNamespace(target=self.client.target)
        self.session = Session(self.run, server, self.client, lambda *row: self.reported.append(row))
        self.session.episodes = [
            SimpleNamespace(
                refusal_expected=False,
                turn=1,
                add_call=lambda *_: None,
                fail=lambda failure, phase: self.failures.append((failure.kind, phase)),
            )
        ]
        self.session.tools = [LOOK]
        self.session.connect()

    def call(self, answer, op="tool_call", arguments=("look", {"k": 1}), seconds=0.25):
        def method(*_):
            self.session.clock.sending()
            self.now_s += seconds
            if isinstance(answer, BaseException):
                raise answer
            return answer() if callable(answer) else answer

        return self.session.call(op, None, method, *arguments)

    def calls(self, op="tool_call"):
        return self.run.recorder.calls[op, None, "h", None]

    def rulings(self):
        return [(row["evidence"], row["words"]) for row in self.run.recorder.errors.summarise()]


@pytest.fixture
def rig(monkeypatch):
    return Rig(monkeypatch)


def observed(observation, of_tool=True):
    return lambda: read_step({"observation": observation}, of_tool=of_tool)


def test_a_call_is_counted_and_reported_once_with_its_latency(rig):
    assert rig.call(Reply({"a": 1}, 2.0)).reward == 2
    assert (rig.calls().latencies_ms, rig.calls().failed) == ([250], 0)
    assert [row[:2] for row in rig.reported] == [("connect", 0), ("tool_call", 250)]


def test_the_time_spent_on_blame_is_not_latency(rig, monkeypatch):
    def slow_judge(*arguments):
        rig.now_s += 9
        return judge(*arguments)

    judge = session_module.judge_reply
    monkeypatch.setattr(session_module, "judge_reply", slow_judge)
    assert rig.call(observed({"error": "no"}), arguments=("look", {"k": "x"})).agent_error == "no"
    assert (rig.calls().latencies_ms, rig.calls().agent_errors, rig.failures) == ([250], 1, [])


def test_a_timeout_fails_the_episode_and_the_connection_is_dropped_without_a_close_message(rig):
    with pytest.raises(EnvFailure, match="--client-timeout"):
        rig.call(Expired(), seconds=5)
    rig.session.release()
    assert (rig.failures, rig.calls().failed, rig.client.did) == ([("timeout", "tool_call")], 1, ["drop"])


@pytest.mark.parametrize(("words", "kind"), [("division by zero", "server_error"), ("HTTP 429", "capacity")])
def test_after_an_error_in_a_reply_the_session_is_closed_properly(rig, words, kind):
    with pytest.raises(EnvFailure):
        rig.call(observed({"error": words}))
    rig.session.release()
    assert (rig.failures, rig.client.did[0]) == ([(kind, "tool_call")], "close")
    assert words not in repr(rig.reported[1][4].detail)


@pytest.mark.parametrize("stop", [Aborted(), GreenletExit()])
def test_a_call_that_is_given_up_is_unanswered_and_has_no_latency(rig, stop):
    with pytest.raises(type(stop)):
        rig.call(stop, seconds=3)
    assert (rig.calls().unanswered, rig.calls().latencies_ms, rig.failures) == (1, [], [])
    assert rig.run.recorder.longest_unanswered_s == {"tool_call": 3}


def test_a_crash_in_a_reset_is_a_failed_reset(rig):
    with pytest.raises(EnvFailure):
        rig.call(EnvFailure("server_error", "raised"), "reset", ({},))
    assert rig.failures == [("reset_failed", "reset")]


def test_a_second_call_is_refused_while_one_is_in_flight(rig):
    with pytest.raises(SessionBusyError):
        rig.call(lambda: rig.call(Reply({})))
    assert rig.failures == [("user_error", "tool_call")]


def test_a_session_is_counted_as_open_exactly_once(rig):
    rig.session.admit()
    rig.session.admit()
    rig.session.release("rst")
    rig.session.release("rst")
    assert (rig.posted, rig.client.did[0]) == ([("sessions", 1, "h", None), ("sessions", -1, "h", None)], "rst")


LOCKED = {"success": False, "error": "database is locked"}
AS_TEXT = {"content": [{"type": "text", "text": '{"success": false, "error": "database is locked"}'}]}


@pytest.mark.parametrize(
    ("answer", "ruling", "agent_errors"),
    [
        (observed({"result": {"content": [], "structured_content": LOCKED}}), "error_field", 1),
        (lambda: jsonrpc._read_call({"id": 1, "result": AS_TEXT}, 1), "error_field", 1),
        (observed({"success": False}), "no_success", 0),
        (observed({"result": '{"ok": false}'}), "no_success", 0),
        (observed({"result": {"status": "error", "message": "sold out"}}), "no_success", 0),
        (observed({"result": {"metadata": {"error": "sold out"}}}), "error_field", 1),
        (observed({"result": "Error: database is locked"}), "error_text", 0),
        (lambda: read_step({"observation": {"text": "Error: the pool is empty"}}), "error_text", 0),
        (lambda: read_step({"observation": {"task": "Error: fix this", "text": "Go on"}}), None, 0),
        (observed({"result": "Errors in the log: 0"}), None, 0),
        (observed({"result": {"content": [], "structured_content": {"error": 0.25, "success": True}}}), None, 0),
    ],
)
def test_an_error_inside_an_ordinary_reply_is_counted(rig, answer, ruling, agent_errors):
    rig.call(answer)
    assert ([key for key, _ in rig.rulings()], rig.calls().agent_errors) == ([ruling] * bool(ruling), agent_errors)


def test_each_env_of_a_batch_is_judged_by_its_own_action_and_result(rig):
    def batch(info):
        results = [{"observation": {}, "done": False, "info": each} for each in ({}, info)]
        return dict(enumerate(map(vector._read_result, results)))

    rig.client.target.facts["action_schema"] = {"required": ["move"]}
    crash = {"error": "KeyError: 'board'"}
    replies = rig.call(batch(crash), "step", ({0: {"move": 1}, 1: {}},))
    assert [reply.agent_error for reply in replies.values()] == [None, crash["error"]]
    with pytest.raises(EnvFailure):
        rig.call(batch(crash), "step", ({0: {}, 1: {"move": 1}},))
    assert [key for key, _ in rig.rulings()] == ["breaks_schema", "exception"]
    assert (rig.calls("step").agent_errors, rig.calls("step").failed) == (1, 1)


def test_an_observation_that_is_sent_as_a_json_rpc_result_is_judged_as_on_the_websocket(rig):
    error = {"error_type": "execution_error", "message": "database is locked: hunter2hunter2"}
    with pytest.raises(EnvFailure):
        rig.call(
            lambda: jsonrpc._read_call({"id": 1, "result": {"tool_name": "look", "error": error, "done": False}}, 1)
        )
    assert rig.rulings() == [("valid_call", "database is locked: [secret]")]


@pytest.mark.parametrize("pattern", ['"status": "broken"', '"status":"broken"', "broken|error"])
def test_the_user_can_name_what_marks_a_failure(rig, pattern):
    rig.run.blame_rules, rig.run.has_rules = UserRules(server=[re.compile(pattern)]), True
    rig.call(observed({"status": "fine", "error": None}, of_tool=False), "step", ({},))
    with pytest.raises(EnvFailure, match="--server-error"):
        rig.call(observed({"status": "broken"}, of_tool=False), "step", ({},))
    assert (rig.calls("step").failed, len(rig.calls("step").latencies_ms)) == (1, 2)
