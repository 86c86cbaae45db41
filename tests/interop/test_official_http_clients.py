"""The official clients of ORS, NeMo Gym and SWE-ReX drive the bundled server."""

import json
import os
import subprocess

from envusers.server_fixture.shop_tools import TOOLS
from interop import real_servers
from servers import serve


def run_client(name, *arguments, variables=None):
    command = [real_servers.interpreter(name), real_servers.HERE / f"official_{name.replace('-', '_')}.py", *arguments]
    # The clients get no proxy settings, so that they connect straight to the loopback address.
    environment = {"PATH": os.environ["PATH"], **real_servers.NO_UPDATES_OR_TELEMETRY, **(variables or {})}
    finished = subprocess.run(command, capture_output=True, text=True, timeout=150, env=environment)
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout.splitlines()[-1])


def test_the_ors_client_lists_plays_joins_long_results_and_resumes_dropped_calls():
    with serve("--env", "ors", "--auth-token", "key", "--reply-size", "10kB", "--disconnect-rate", 1) as server:
        seen, stats = run_client("ors", server.url, "key"), server.stats()
    assert "not a valid tool" in seen.pop("unknown_tool")
    assert seen == {
        "splits": ["train", "test"],
        "tasks": [16, 16, 2],
        "tools": list(TOOLS),
        "prompt": "Put at least one product in the cart.",
        "outputs": [[1, False], [0, True]],
        "ordered": [1],
        "task_tools": len(TOOLS),
    }
    assert (stats["served"]["tool_call"], stats["resumed_calls"]) == (3, 3)
    assert (stats["ended"]["close"], stats["total_sessions"], stats["unauthorized"]) == (2, 0, 0)
    assert stats["pings"] > 0


def test_the_nemo_gym_client_gets_rewards_that_depend_on_its_calls():
    with serve("--env", "nemo-gym") as server:
        assert run_client("nemo-gym", variables=real_servers.nemo_gym_config(server.port)) == [1, 0, 1]
        stats = server.stats()
    assert (stats["sessions_opened"], stats["total_sessions"], stats["agent_errors"]) == (3, 0, 2)


def test_the_swe_rex_client_runs_commands_and_raises_the_servers_exceptions():
    with serve("--env", "swe-rex", "--auth-token", "key") as server:
        assert run_client("swe-rex", server.url, "key") == [
            *(True, "", "1", "NonZeroExitCodeError", "BashIncorrectSyntaxError", "CommandTimeoutError"),
            *("text", "text", "SessionDoesNotExistError"),
        ]
        assert server.stats()["ended"]["close"] == 1
