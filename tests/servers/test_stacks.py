import json
import subprocess

import pytest

from envusers.analysis.stacks import Frame
from envusers.servers.remote import TOKEN_VARIABLE, MonitorError, fetch_stacks
from envusers.servers.stacks import StacksUnavailable, read_folded, record_stacks

AGENT = "import sys; from envusers.cli.agent import main; sys.exit(main(sys.argv[1:]))"
LOCKED = """
    import concurrent.futures, threading
    lock = threading.Lock()
    def step(password):
        with lock:
            pass
    lock.acquire()
    pool = concurrent.futures.ThreadPoolExecutor(4)
    [pool.submit(step, "secret-variable") for _ in range(4)]
    print()
    input()
"""


def test_the_agent_serves_stacks_only_if_asked_and_without_variables_or_arguments(start, monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    server = start(LOCKED, "--token=secret-argument")
    plain, willing = (
        start(AGENT, "--server-pid", server.pid, "--port", 0, *more).ready.removeprefix("listening on ")
        for more in ([], ["--stacks"])
    )
    with pytest.raises(MonitorError, match="start it with --stacks"):
        fetch_stacks(plain, 60)
    stacks = fetch_stacks(willing, 60)
    assert stacks.hot_lines() == [{"file": "<string>", "line": 5, "function": "step", "share": 1, "state": "waiting"}]
    assert "secret" not in json.dumps(stacks.dump())


def test_a_server_that_is_not_python_is_named():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as server, pytest.raises(StacksUnavailable) as caught:
        record_stacks([{"name": "cat", "pid": server.pid, "proxy": False}])
    assert "is not a Python program" in str(caught.value)


def test_a_command_line_is_dropped_even_if_it_looks_like_a_frame():
    text = 'py-spy> Sampling\nprocess 7:"python a;key (s3cret:1);b";step (/app/env.py:30) 12\nprocess 7:"python" 3\n'
    assert read_folded(text) == {(Frame("/app/env.py", 30, "step"),): 12}
