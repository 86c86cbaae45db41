import random

import pytest

from envusers.analysis.replicas import NOT_NAMED, ReplicaTotals
from envusers.core.histogram import Histogram
from envusers.core.server_figures import ReplicaSample
from envusers.core.tally import CallTally
from envusers.transport.replica_names import replicas_in_head, wanted_headers


def play(totals, name, episodes, turn_ms=lambda: 5.0, *, at_s=10.0, failure=None, scenario=None, host="lb"):
    record = {"host": host, "replica": name, "outcome": "failed" if failure else "ok", "end_s": at_s}
    record |= {"scenario": scenario, "failure": failure and {"kind": failure, "code": failure}}
    totals.add_episodes([record] * episodes)
    if not failure:
        totals.add_calls(host, name, "step", CallTally(Histogram([turn_ms() for _ in range(3 * episodes)])))
        totals.add_answer(host, name, "step", at_s)
        totals.count_sessions(host, name, episodes)
        totals.count_sessions(host, name, -episodes)


def found(totals):
    return [(each["code"], each.get("data", {}).get("about")) for each in totals.findings()]


@pytest.mark.parametrize("episodes", [6, 48, 600])
def test_a_healthy_fleet_with_random_landing_and_mixed_tools_has_no_finding(episodes):
    rng = random.Random(episodes)
    for _ in range(200):
        totals = ReplicaTotals(3, episodes)
        landed = [rng.choice("abc") for _ in range(episodes)]
        for name in set(landed):
            play(totals, name, landed.count(name), lambda: rng.choice((2, 900)) * rng.lognormvariate(0, 0.3))
        assert found(totals) == []


@pytest.mark.parametrize(("base_ms", "slow"), [(5, "c"), (1000, "c"), (5, "bc")])
def test_replicas_that_are_400_ms_slower_are_named(base_ms, slow):
    totals, rng = ReplicaTotals(), random.Random(0)
    for name in "abc":
        play(totals, name, 8, lambda name=name: base_ms * rng.uniform(0.9, 1.1) + 400 * (name in slow))
    assert found(totals) == [("replica_slow", name) for name in slow]


def test_replicas_that_played_different_scenarios_are_not_compared():
    totals = ReplicaTotals()
    play(totals, "a", 20, scenario="easy")
    play(totals, "b", 20, lambda: 500, scenario="hard")
    assert found(totals) == []


def test_a_replica_is_lost_only_if_it_stayed_silent_or_dropped_everything_while_others_answered():
    def fleet(*events):
        totals = ReplicaTotals()
        for name, episodes, at_s, failure in events:
            play(totals, name, episodes, at_s=at_s, failure=failure)
        return [name for code, name in found(totals) if code == "replica_lost"]

    start = [("a", 8, 1, None), ("b", 8, 1, None)]
    assert fleet(*start, ("a", 2, 2, "timeout"), ("b", 8, 3, None)) == ["a"]
    assert fleet(*start, ("a", 8, 2, "disconnected"), ("a", 8, 9, None), ("b", 8, 9, None)) == ["a"]
    assert fleet(*start, ("a", 2, 2, "disconnected"), ("a", 8, 3, None), ("b", 8, 3, None)) == []
    assert fleet(*start, ("a", 8, 2, "disconnected"), ("b", 8, 2, "disconnected")) == []
    assert fleet(*start, ("a", 8, 2, "server_error"), ("b", 8, 3, None)) == []


def test_a_replica_that_the_balancer_passes_over_is_a_warning_while_no_episode_fails():
    totals = ReplicaTotals()
    for at_s in (1, 2):
        totals.add_passed_over("a", at_s)
    play(totals, "b", 30)
    assert [(each["code"], each["severity"]) for each in totals.findings()] == [("replica_lost", "warning")]


@pytest.mark.parametrize(
    ("given", "demand", "landed", "words"),
    [
        (3, 48, {"a": (16, 32)}, "2 replicas got no session at all"),
        (None, 48, {"a": (16, 32)}, "sent every session to a"),
        (None, 32, {"a": (16, 2), "b": (8, 0), "c": (6, 0)}, "have room for 48 and the run asked for 32"),
        (3, 48, {"a": (48, 0)}, "a got 48 of 48, and the least used got 0"),
        (1, 48, {"a": (16, 32)}, None),
        (None, 60, {"a": (16, 4), "b": (16, 4), "c": (16, 4)}, None),
    ],
)
def test_the_spread_is_blamed_only_if_the_fleet_had_room(given, demand, landed, words):
    totals = ReplicaTotals(given, demand)
    for name, (taken, refused) in landed.items():
        play(totals, name, taken)
        play(totals, name, refused, failure="capacity")
    assert [words in each["message"] for each in totals.findings()] == [True] * bool(words)


def test_memory_goes_to_the_replica_of_the_same_address_and_every_episode_has_a_row():
    totals = ReplicaTotals()
    totals.addresses = {"env1:9100": "10.0.0.1:9100", "pod-b": "10.0.0.2"}
    totals.add_samples([ReplicaSample("env1:9100", 100, 1), ReplicaSample("pod-b", 200, 1), ReplicaSample("c", 3, 1)])
    for name in ("10.0.0.1:8000", "10.0.0.2:8000", None):
        play(totals, name, 2)
    rows = [(row["name"], row["episodes"], row["memory_bytes"]) for row in totals.rows()]
    assert rows == [("10.0.0.1:8000", 2, 100), ("10.0.0.2:8000", 2, 200), ("c", 0, 3), (NOT_NAMED, 2, None)]
    totals.add_samples([ReplicaSample("pod-b", 10, 5)])
    assert found(totals) == [("replica_lost", "10.0.0.2:8000")]


def test_a_replica_that_is_down_from_the_start_is_named_if_others_are_seen():
    totals = ReplicaTotals()
    totals.add_samples([ReplicaSample("a", None, None), ReplicaSample("b", None, None)])
    assert found(totals) == []
    totals.add_samples([ReplicaSample("a", 10, 1)])
    assert found(totals) == [("replica_lost", "b")]


def test_one_unnamed_server_has_no_rows_and_its_restart_is_noticed():
    totals = ReplicaTotals()
    play(totals, None, 5)
    totals.add_samples([ReplicaSample("a:1", 10, 1), ReplicaSample("a:1", None, None), ReplicaSample("a:1", 10, 2)])
    assert (totals.rows(), found(totals)) == ([], [("server_restarted", "a:1")])


@pytest.mark.parametrize(
    ("line", "option", "status", "names"),
    [
        (b"X-UPSTREAM:  10.0.0.1:80 ", None, 101, ("10.0.0.1:80",)),
        (b"X-Upstream: 10.0.0.1:80, [::1]:80", None, 101, ("10.0.0.1:80", "[::1]:80")),
        (b"X-Upstream: env", None, 502, ()),
        (b"X-Upstream: 10.0.0.1:80, env", None, 502, ("10.0.0.1:80",)),
        (b"X-Upstream: a:1\r\nFly-Machine: =b, c", "fly-machine", 200, ("'=b, c",)),
        (b"X-Request-Id: 7", None, 200, ()),
    ],
)
def test_replicas_are_read_from_a_header(line, option, status, names):
    assert replicas_in_head(b"HTTP/1.1 0 X\r\n" + line, wanted_headers(option), status) == names
