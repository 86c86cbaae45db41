import json

import pytest

from envusers.analysis.stacks import Frame, Stacks

LIB, SITE = "/usr/lib/python3.12", "/venv/lib/python3.12/site-packages"
WORKER = (Frame(f"{LIB}/threading.py", 1, "run"), Frame(f"{LIB}/concurrent/futures/thread.py", 81, "_worker"))
TASK = (*WORKER, Frame(f"{LIB}/concurrent/futures/thread.py", 58, "_WorkItem.run"))
LOOP = (
    Frame("/app/main.py", 9, "<module>"),
    Frame(f"{SITE}/uvicorn/server.py", 87, "Server.run"),
    Frame(f"{SITE}/uvicorn/_compat.py", 30, "asyncio_run"),
    Frame(f"{LIB}/asyncio/base_events.py", 1884, "_run_once"),
)
FRAMEWORK = Frame(f"{SITE}/openenv/core/http_server.py", 599, "handle")
STEP, QUERY = Frame("/app/env.py", 30, "step"), Frame("/app/db.py", 12, "query")
IDLE = {
    WORKER: 5000,
    (*LOOP, Frame(f"{LIB}/selectors.py", 468, "select")): 100,
    (WORKER[0], Frame("/app/janitor.py", 4, "sweep_every_minute")): 100,
}


def lines(everything, running):
    found = Stacks.from_recordings({**IDLE, **everything}, running).hot_lines()
    return [(Frame(line["file"], line["line"], line["function"]), line["share"], line["state"]) for line in found]


def test_an_idle_server_has_no_hot_line():
    assert lines({}, {(*LOOP, Frame(f"{LIB}/selectors.py", 468, "select")): 50}) == []


def test_time_in_a_library_goes_to_the_innermost_line_of_the_servers_own_code():
    waits = (*TASK, FRAMEWORK, STEP, QUERY, Frame(f"{SITE}/sqlalchemy/pool.py", 7, "get"))
    computes = (*TASK, FRAMEWORK, STEP, Frame(f"{LIB}/json/decoder.py", 3, "decode"))
    assert lines({waits: 75, computes: 25}, {computes: 24}) == [(QUERY, 0.75, "waiting"), (STEP, 0.25, "computing")]


def test_an_installed_server_is_told_from_its_framework_and_its_libraries():
    own = Frame(f"{SITE}/my_env/env.py", 5, "step")
    stack = (*TASK, FRAMEWORK, own, Frame(f"{SITE}/requests/api.py", 1, "get"))
    assert lines({stack: 20}, {}) == [(own, 1, "waiting")]


def test_waiting_on_the_event_loop_blocks_it():
    assert lines({(*LOOP, FRAMEWORK, STEP): 40}, {}) == [(STEP, 1, "blocking_loop")]


def test_the_event_loop_of_anyio_is_told_from_its_worker_threads():
    run = Frame(f"{SITE}/anyio/_backends/_asyncio.py", 9, "run")
    on_loop = (LOOP[0], Frame(f"{SITE}/anyio/_core/_eventloop.py", 7, "run"), run, LOOP[-1], STEP)
    on_thread = (WORKER[0], run, QUERY)
    assert lines({on_loop: 30, on_thread: 10}, {}) == [(STEP, 0.75, "blocking_loop"), (QUERY, 0.25, "waiting")]


def test_threads_that_queue_for_the_interpreter_are_computing():
    stack = (*TASK, STEP)
    assert lines({stack: 1600}, {stack: 50}) == [(STEP, 1, "computing")]


def test_stacks_survive_their_json_and_other_json_is_refused():
    stacks = Stacks.from_recordings({(*TASK, STEP): 30}, {(*TASK, STEP): 4})
    assert Stacks.load(json.dumps(stacks.dump())) == stacks
    with pytest.raises(ValueError, match="frames"):
        Stacks.load('{"stacks": [{"frames": [], "samples": 1, "running": 0}]}')


def test_a_pool_that_waits_in_a_built_in_function_outweighs_the_little_that_the_loop_does():
    assert lines({TASK: 90, (*LOOP, STEP): 10}, {(*LOOP, STEP): 10})[0] == (TASK[-1], 0.9, "waiting")
