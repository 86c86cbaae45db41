"""Failures inside ordinary observations, and whose fault they are."""

import pytest
from mock_server import MockServer, by_behaviour, kinds
from running import FAST, turns

from envusers.core.failures import remedy_for


def observing(moment, observation):
    message = {"type": "observation", "data": {"observation": observation, "reward": 0.0, "done": False}}
    return {moment: lambda peer, _: peer.reply(message)}


def erring(moment, code, words, **more):
    return {moment: lambda peer, _: peer.reply({"type": "error", "data": {"code": code, "message": words, **more}})}


def awm(reward_type, error=None):
    return observing("turn", {"reward_type": reward_type, "tool_name": "look", "error": error})


def tool_error(error_type, words):
    return observing("turn", {"tool_name": "look", "error": {"error_type": error_type, "message": words}})


SCHEMA = {"schema": {"action": {"properties": {"tool_name": {}, "arguments": {}}}}}
CRASH = {"execution_status": "error", "error_message": "Execution error: 'k'"}
CASES = {
    "awm-ok": (awm("tool_call_ok"), "ok"),
    "awm-invalid-args": (awm("invalid_args", "Input validation error"), "agent"),
    "awm-404": (awm("tool_not_found", "Status code: 404. Item not found"), "agent"),
    "awm-409": (awm("server_error", "Error calling look. Status code: 409"), "agent"),
    "awm-429": (awm("server_error", "Error calling look. Status code: 429"), "capacity"),
    "awm-408": (awm("server_error", "Error calling look. Status code: 408"), "timeout"),
    "awm-500": (awm("server_error", "Error calling look. Status code: 500"), "server_error"),
    "awm-500-misfiled": (awm("tool_not_found", "Status code: 500. Table not found"), "server_error"),
    "awm-dead-child": (awm("server_error", "All connection attempts failed"), "server_error"),
    "awm-timeout": (awm("timeout"), "timeout"),
    "awm-judge": (observing("turn", {"reward_type": "judge_error", "verify_result": CRASH}), "server_error"),
    "awm-child-gone": (awm("server_error", "Sub-environment is not running. Call reset() first."), "server_error"),
    "awm-reset-error": (observing("reset", {"reward_type": "reset_error", "error": "no"}), "reset_failed"),
    "awm-reset-warning": (observing("reset", {"reward_type": "reset_warning"}), "reset_failed"),
    "awm-no-child": (observing("list", {"tools": [], "error": "not running"}), "server_error"),
    "listing-failed": (observing("list", {"tools": [], "metadata": {"error": "boom"}}), "server_error"),
    "listed-but-unknown": (tool_error("tool_not_found", "Unknown tool: 'look'"), "server_error"),
    "wrong-type": (tool_error("execution_error", "1 validation error for call[look]"), "agent"),
    "crash": (tool_error("execution_error", "division by zero"), "server_error"),
    "slow-tool": (tool_error("timeout", "30 s"), "timeout"),
    "is-error": (observing("turn", {"result": {"is_error": True, "content": [{"text": "boom"}]}}), "server_error"),
    "in-metadata": (observing("turn", {"metadata": {"error": "CUDA out of memory"}}), "server_error"),
    "reset-metadata": (observing("reset", {"metadata": {"error": "no board"}}), "reset_failed"),
    "bad-output": (tool_error("invalid_args", "Output validation error: 3 is not a string"), "server_error"),
    "bare-error": (observing("turn", {"error": "database is down"}), "server_error"),
    "other-tool": (observing("turn", {"tool_name": "another"}), "protocol"),
    "bad-action": (erring("turn", "VALIDATION_ERROR", "no", errors=[{"loc": ["arguments"]}]) | SCHEMA, "agent"),
    "bad-observation": (erring("turn", "VALIDATION_ERROR", "no", errors=[{"loc": ["board"]}]) | SCHEMA, "server_error"),
    "illegal-move": (erring("turn", "EXECUTION_ERROR", "Invalid action: 9"), "agent"),
    "env-raised": (erring("turn", "EXECUTION_ERROR", "list index out of range"), "server_error"),
    "reset-raised": (erring("reset", "EXECUTION_ERROR", "boom"), "reset_failed"),
    "factory": (erring("reset", "FACTORY_ERROR", "no"), "reset_failed"),
    "full": (erring("reset", "CAPACITY_REACHED", "full", max_sessions=8), "capacity"),
    "session": (erring("turn", "SESSION_ERROR", "gone"), "session_lost"),
}


def test_in_band_errors_are_failures_or_agent_errors(cli):
    with MockServer({name: behaviour for name, (behaviour, _) in CASES.items()}) as server:
        run = cli.run("--hosts", server.hosts, "-u", len(CASES), *FAST, *turns(1))
    found = {name: "agent" if by_behaviour(run)[name]["agent_errors"] else kind for name, kind in kinds(run).items()}
    assert found == {name: kind for name, (_, kind) in CASES.items()}
    assert run.summary["agent_errors"] == sum(kind == "agent" for _, kind in CASES.values())
    assert run.summary["episodes"]["ok"] == 1 + run.summary["agent_errors"]
    failures = {name: episode["failure"] for name, episode in by_behaviour(run).items()}
    assert failures["awm-judge"]["detail"] == CRASH["error_message"]
    hints = {name: remedy_for(failure["code"], failure["phase"]) for name, failure in failures.items() if failure}
    assert "--action" in hints["env-raised"] and not hints["awm-child-gone"]
    assert "--reset-data" in hints["reset-raised"] and "--reset-data" in hints["awm-reset-error"]


@pytest.mark.parametrize(("options", "code"), [((), 3), (("--empty-args",), 0)])
def test_nothing_but_agent_errors_is_invalid_unless_asked_for(cli, options, code):
    with MockServer({"picky": awm("invalid_args", "Input validation error")}) as server:
        run = cli.run("--hosts", server.hosts, *FAST, *turns(3), *options)
    assert (run.code, run.summary["agent_errors"]) == (code, 3)
    assert [(row["tool"], row["words"], row["count"]) for row in run.summary["errors"]] == [
        ("look", "Input validation error", 3)
    ]
    assert [each["code"] for each in run.summary["findings"]] == ["mostly_errors" if code else "mostly_refused"]


def test_a_refused_verify_is_no_verifier_and_guessed_actions_are_noted(cli):
    run = cli.run("--verify", *FAST, *turns(1), "--fixture", "--env benchmark", "--seed", 1)
    assert (run.code, run.summary["ops"]["step"]["agent_errors"]) == (3, 0)
    assert "drop --verify" in run.summary["findings"][0]["remedy"]
    assert "generated from a schema" in run.words


def test_an_env_that_is_done_at_every_reset_does_not_pass(cli):
    over = {"type": "observation", "data": {"observation": {}, "done": True}}
    with MockServer({"over": {"reset": lambda peer, _: peer.reply(over)}}) as server:
        run = cli.run("--hosts", server.hosts)
    assert (run.code, run.summary["episodes"]["ok"], run.summary["turns"]["count"]) == (3, 1, 0)


def test_a_reused_session_whose_close_fails_or_is_never_answered_fails_the_run(cli):
    behaviours = {"rude": erring("close", "EXECUTION_ERROR", "no"), "deaf": {"close": lambda peer, _: peer.hang()}}
    with MockServer(behaviours) as server:
        run = cli.run("--hosts", server.hosts, "-u", 2, "--reuse-sessions", "--client-timeout", 3, *FAST, *turns(1))
    assert (run.code, run.summary["reasons"]) == (1, ["2 reused sessions failed to close."])


def test_legal_moves_go_into_the_field_that_the_schema_has_for_them(cli):
    schema = {"properties": {"note": {"type": "string"}, "column": {"type": "integer"}}, "required": ["column"]}
    legal = {"legal_actions": [41, 42]}
    game = {"schema": {"action": schema}, **observing("reset", legal), **observing("turn", legal)}
    with MockServer({"game": game}) as server:
        run = cli.run("--hosts", server.hosts, *FAST, *turns(20), "--seed", 1)
    steps = [message["data"] for _, message in server.messages if message["type"] == "step"]
    assert (run.code, len(steps)) == (0, 20)
    assert {tuple(step.items()) for step in steps} == {(("column", 41),), (("column", 42),)}


def test_benchmark_fails_an_episode_whose_session_hash_changes(cli):
    mixed = {**observing("reset", {"session_hash": "a"}), **observing("turn", {"session_hash": "b"})}
    with MockServer({"mixed": mixed}) as server:
        run = cli.run("benchmark", "--hosts", server.hosts, "--wait", 0)
    assert (run.code, kinds(run)) == (1, {"mixed": "session_lost"})
    assert server.messages[1][1]["data"] == {"wait_seconds": 0}
