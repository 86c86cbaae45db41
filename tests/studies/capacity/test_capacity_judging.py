import math
from dataclasses import replace

import pytest

from envusers.studies.capacity.limit import Saturation, diagnose, timeout_advice
from envusers.studies.capacity.search import (
    Trial,
    affordable_size,
    bracket,
    default_thresholds,
    is_confirmed,
    next_size,
)


def search(server, start=16, most=1000, affordable=math.inf):
    """`server` gives the trial for a size and the number of trials before it."""
    trials = []
    while size := next_size(trials, start, most, affordable):
        assert len(trials) < 40 and size <= min(most, affordable)
        trials.append(server(size, len(trials)))
    return trials


def up_to(limit, beyond="fail"):
    return lambda users, _: Trial(users, "pass" if users <= limit else beyond, users)


def capped(cap):
    return lambda users, _: Trial(users, "pass", users) if users <= cap else Trial(users, "fail", cap, "session_cap")


@pytest.mark.parametrize(
    ("cap", "sizes"),
    [(300, [16, 32, 64, 128, 256, 512, 300, 301, 300]), (32, [16, 32, 64, 33, 32]), (1, [16, 1, 2, 1])],
)
def test_a_cap_is_found_exactly_from_the_count_admitted(cap, sizes):
    trials = search(capped(cap))
    assert [trial.users for trial in trials] == sizes
    assert bracket(trials).users == cap and is_confirmed(trials)


@pytest.mark.parametrize("limit", [0, 1, 3, 16, 17, 100, 511, 512, 999])
def test_a_slow_server_is_bisected_to_within_five_percent(limit):
    trials = search(up_to(limit))
    assert limit / 1.05 <= bracket(trials).users <= limit
    assert is_confirmed(trials) == (limit > 0)


def test_the_search_ends_at_the_most_allowed():
    trials = search(up_to(5000), most=100)
    assert [trial.users for trial in trials] == [16, 32, 64, 100, 100]
    assert bracket(trials).high is None


@pytest.mark.parametrize("outcome", ["fail", "generator"])
def test_one_hiccup_does_not_become_the_limit(outcome):
    trials = search(lambda users, n: Trial(users, outcome, users) if n == 1 else up_to(400)(users, n))
    assert bracket(trials).users >= 380


def test_a_lucky_pass_is_not_the_answer():
    trials = search(lambda users, n: Trial(users, "pass", users) if n == 2 else up_to(50)(users, n))
    assert 47 <= bracket(trials).users <= 50


@pytest.mark.parametrize("outcome", ["generator", "invalid", "memory"])
def test_what_ended_the_search_is_not_mistaken_for_a_failure(outcome):
    found = bracket(search(up_to(100, outcome)))
    assert found.high.outcome == outcome and 80 <= found.users <= 100


def test_no_trial_is_larger_than_memory_allows():
    assert bracket(search(up_to(5000), affordable=90.5)).users == 90


@pytest.mark.parametrize(
    ("peak", "idle", "budget", "users"),
    [(300, 100, 1100, 50), (None, 100, 1100, math.inf), (300, None, 1100, math.inf), (90, 100, 1100, math.inf)],
)
def test_memory_is_projected_from_the_largest_trial(peak, idle, budget, users):
    assert affordable_size([Trial(10, "pass", 10, None, peak)], idle, budget) == users


def test_the_default_threshold_follows_one_sessions_turns():
    baseline = {"ops": {"reset": {"ms": {"p95": 900}}, "step": {"ms": {"p95": 100}}}}
    assert default_thresholds(baseline) == ["step.p95<450ms"]


BLOCKED = Saturation("tool_call", 21, 320, 47, 1.0, 2, 830, 2, 2, 40, 2)
POOL = replace(BLOCKED, per_second=1500, at_once=32, probe_loaded_ms=9, cpu_percent=25, busiest_cpu_percent=25)


@pytest.mark.parametrize(
    ("seen", "limit"),
    [
        (BLOCKED, "blocked_loop"),
        (replace(BLOCKED, machine_cpu_percent=100), "blocked_loop"),
        (replace(BLOCKED, cpu_percent=99, busiest_cpu_percent=99), "cpu"),
        (replace(BLOCKED, at_once=0.4, cpu_percent=36, busiest_cpu_percent=36, machine_cpu_percent=100), "cpu"),
        (replace(BLOCKED, at_once=0.1, cpu_percent=8, busiest_cpu_percent=8, machine_cpu_percent=100), "unknown"),
        (replace(BLOCKED, at_once=0.8, cpu_percent=20, busiest_cpu_percent=20, machine_cpu_percent=100), "unknown"),
        (replace(BLOCKED, at_once=0.8, cpu_percent=20, busiest_cpu_percent=20), "blocked_loop"),
        (replace(BLOCKED, cpu_percent=None, busiest_cpu_percent=None), "unknown"),
        (replace(POOL, probe_loaded_ms=300, machine_cpu_percent=100, threads=34), "worker_pool"),
        (replace(BLOCKED, machine_cpu_percent=100, threads=34), "blocked_loop"),
        (replace(BLOCKED, probe_loaded_ms=None), "unknown"),
        (replace(BLOCKED, probe_loaded_ms=110), "unknown"),
        (replace(BLOCKED, loaded_ms=25), "unknown"),
        (replace(BLOCKED, blocking_share=0.0), "unknown"),
        (replace(BLOCKED, blocking_share=0.9, machine_busy=True), "blocked_loop"),
        (replace(BLOCKED, at_once=1.4, cpu_percent=26, busiest_cpu_percent=26, machine_busy=True), "unknown"),
        (POOL, "worker_pool"),
        (replace(POOL, machine_cpu_percent=100), "worker_pool"),
        (replace(POOL, generator_failed=True), "unknown"),
    ],
)
def test_the_limit_follows_from_the_evidence(seen, limit):
    found, sentence = diagnose(seen)
    assert found == limit
    assert sentence.startswith("Cannot tell") == (limit == "unknown")


@pytest.mark.parametrize(("slowest_ms", "client_s"), [(5, 10), (9000, 60), (200_000, 1000)])
def test_timeouts_leave_room_above_the_slowest_call(slowest_ms, client_s):
    summary = {"ops": {"connect": {"ms": {"max": 3}}, "reset": {"ms": {"max": slowest_ms}}}}
    assert timeout_advice(summary) == {"connect_s": 10, "client_s": client_s}
