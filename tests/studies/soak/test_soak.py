import json

import pytest
from released_keys import assert_has_released_keys
from running import FAST, turns

from envusers.cli.main import main

SMALL = ("--waves", 2, "-u", 10, "--cache-life", 0, *turns(1), *FAST)
QUICK_PINGS = "--ping-interval 0.5 --ping-timeout 2"


def soak(cli, *arguments, name="episodes"):
    process = cli.run(name, *SMALL, *arguments, command="soak")
    result = json.loads((process.out / "soak.json").read_text())
    return process, result, {leak["resource"]: leak for leak in result["leaks"]}


def test_a_healthy_server_is_not_accused(cli):
    process, result, _ = soak(
        cli, "--endings", "normal,mid_call,silent", "--fixture", f"--isolation process {QUICK_PINGS}"
    )
    assert (process.code, result["format"], result["leaks"]) == (0, 1, [])
    assert {each["code"] for each in result["warnings"]} <= {"machine_busy"}
    assert result["endings"] == ["normal", "mid_call", "silent"] and result["silence"]["ended"]
    page = (process.out / "report.html").read_text()
    assert "No leak of" in page and "soak: the bundled demo server at" in page
    assert "This answer is about the bundled demo server" in process.output


def test_memory_is_measured_and_the_ending_that_keeps_slots_named(cli):
    server = "--leak-memory 100kB --leak-slots-on rst --leak-slots-on mid_call --tool-delay 0.2 --max-sessions 500"
    process, _, leaks = soak(cli, "-u", 20, "--endings", "fin,rst,mid_call", "--settle", 0.6, "--fixture", server)
    assert process.code == 1 and set(leaks) == {"memory", "slots"}
    assert leaks["memory"]["per_episode"] == pytest.approx(100_000, rel=0.25) and leaks["memory"]["every_ending"]
    assert (leaks["slots"]["endings"], leaks["slots"]["per_episode"]) == (["rst", "mid_call"], 1)
    assert leaks["slots"]["runs_out_at_step"] and "whose ending is rst or mid_call" in process.output
    assert f"uses up {leaks['slots']['limit']} in" in (process.out / "soak.json").read_text()
    assert_has_released_keys("soak.json", json.loads((process.out / "soak.json").read_text()))


def test_descriptors_threads_zombies_and_rising_latency_are_found(cli):
    server = "--leak-descriptors --leak-threads --isolation process --zombies --slowdown-per-reset 12ms"
    _, _, leaks = soak(cli, "--waves", 4, "--endings", "normal", "--settle", 0.6, "--fixture", server)
    for resource in ("descriptors", "threads", "zombies"):
        assert leaks[resource]["per_episode"] == pytest.approx(1, abs=0.2)
    assert leaks["latency"]["per_episode"] == pytest.approx(12, rel=0.25)


def test_sessions_that_outlast_their_clients_are_warned_of_but_are_no_leak(cli):
    server = "--max-sessions 14 --ping-timeout 0 --keep-cancelled --tool-delay 1"
    endings = ("--endings", "mid_call,silent", "--silent-wait", 0)
    process, result, _ = soak(cli, *endings, "--processes", 2, "--fixture", server)
    assert result["verdict"] != "fail" and (result["leaks"], result["endings"]) == ([], ["mid_call"])
    warnings = {each["code"] for each in result["warnings"]} - {"machine_busy"}
    assert warnings == {"silent_sessions_kept", "cancelled_calls_kept"}
    assert (result["silence"]["sessions"], result["silence"]["admitted"]) == (10, 4)
    assert "Cannot tell whether silent sessions leak" in " ".join(process.output.split())


def test_a_replay_asks_with_its_logged_calls_whether_closed_sessions_are_kept(cli):
    calls = [{"name": "save_note", "arguments": {"text": "mine"}}, {"name": "list_notes", "arguments": {}}]
    options = ("--replay", cli.write("log.jsonl", json.dumps({"calls": calls})), "--endings", "normal", "-u", 2)
    process, result, leaks = soak(cli, *options, "--fixture", "--free-session-on never", name="nemo_gym")
    assert (process.code, "sessions" in leaks, result["not_tested"]) == (1, True, [])


def test_failed_episodes_are_no_pass(cli):
    process, result, _ = soak(cli, "-u", 1, "--fixture", "--error-rate 1", name="vector")
    assert (process.code, result["leaks"], result["endings"]) == (1, [], ["normal"])
    assert "were not tried: a vector env has no connection" in process.output


def test_an_ending_that_the_protocol_lacks_is_refused(cli):
    process = cli.run("mcp_tools", "--mcp-dialect", "handshake", "--endings", "rst", command="soak")
    assert process.code == 2 and "outlive their connections" in process.output
    assert "choose from normal, close, mid_call" in " ".join(process.output.split())


def test_the_shape_is_the_soaks_own(capsys):
    assert main(["soak", "--abort-style", "rst"]) == 2
    assert "--endings" in capsys.readouterr().err
