"""Plays the whole search against servers that are functions, with no process and no waiting."""

import itertools
import random
from types import SimpleNamespace

import pytest
from fake_runs import fake_context, spec_of, summary_of

from envusers.core.findings import finding
from envusers.core.histogram import Histogram
from envusers.core.tally import CallTally
from envusers.servers.fleet import Fleet
from envusers.servers.sample import TreeSample
from envusers.studies.base import play
from envusers.studies.capacity import failures
from envusers.studies.capacity.drive import CapacityData
from envusers.studies.capacity.options import CapacityOptions
from envusers.studies.capacity.study import STUDY

REFUSED = ("connect", "capacity", "session_limit")
RAISED = ("step", "server_error", "env_raised")
TOO_MANY = ("verify", "capacity", "http_429")
DROPPED = ("connect", "connect", "connect")
TIMED_OUT = ("step", "timeout", "reply_timeout")


class Server:
    """`fails` is given an episode, and returns its phase, kind and code of failure or None."""

    def __init__(self, fails, findings=lambda users: ()):
        self.fails, self.findings, self.played, self.now, self.sizes = fails, findings, itertools.count(), 0.0, set()

    def sleep(self, seconds):
        self.now += seconds

    def __call__(self, run):
        spec, settings, peak = run.spec, run.spec.settings, 0
        self.sizes.add(spec.users)
        for step in range(1, (settings.rl_steps or 1) + 1):
            run.waiting_before = step if spec.gated else None
            yield
            if run.stopped:
                break
            records = [self.episode(spec, place, step, len(run.episodes) + place) for place in range(spec.users)]
            run.episodes += records
            peak = max(peak, sum(each.get("failure", {}).get("phase") != "connect" for each in records))
        measured = {"sessions_peak": peak, "turns": len(run.episodes), "findings": list(self.findings(spec.users))}
        summary = summary_of(spec, run.episodes, [("step", CallTally(Histogram([1.0])))], **measured)
        return summary | {"rl_steps": [{}] * (len(run.episodes) // spec.users)}

    def episode(self, spec, place, step, index):
        settings = spec.settings
        age_s = (settings.think_min or 0) * settings.max_turns
        self.now += 0.01
        facts = {"place": place, "users": spec.users, "before": next(self.played), "age_s": age_s, "now": self.now}
        failure = self.fails(SimpleNamespace(**facts, starts=min(spec.users, settings.reset_concurrency)))
        record = {"index": index, "user": "Agent", "step": step, "group": index, "outcome": "ok", "queue_s": 0}
        record |= {"start_s": 0, "end_s": age_s, "turns": settings.max_turns, "turns_planned": settings.max_turns}
        if failure:
            words = {"reason": "it failed", "detail": "", "turn": 1}
            record |= {
                "outcome": "failed",
                "failure": dict(zip(("phase", "kind", "code"), failure, strict=True)) | words,
            }
        return record


@pytest.fixture
def search(tmp_path, monkeypatch):
    def searched(server, *, must_hold=None, processes=1, replicas=1, answers=lambda timeout_s=0: True, **options):
        server = server if isinstance(server, Server) else Server(server)
        monkeypatch.setattr(failures, "time", SimpleNamespace(monotonic=lambda: server.now))
        monkeypatch.setattr("envusers.studies.capacity.runs.time", failures.time)
        context = fake_context(
            tmp_path,
            server,
            spec_of(**options),
            sessions=lambda: (None, None),
            fleet=Fleet(replicas, "the number of replicas is unknown: give --replicas"),
            sample=lambda fresh: TreeSample(processes=processes),
            sources=SimpleNamespace(interval_s=0),
            unwatched="it is a fake",
            is_local=False,
            spare_bytes=lambda: None,
            memory_is_short=bool,
            answers=answers,
            where_it_waits=lambda: "app.py:7 in step",
        )
        context.sleep = server.sleep
        result = play(STUDY, CapacityOptions(max_users=200, target=512), context, CapacityData(must_hold=must_hold))
        return result | {"codes": [each["code"] for each in result["findings"]]}

    return searched


def cap(sessions):
    return lambda episode: REFUSED if episode.place >= sessions else None


def at_random(chance, seed, failure=RAISED):
    rng = random.Random(seed)
    return lambda episode: failure if rng.random() < chance else None


def per_minute(calls, failure):
    accepted = []

    def fails(episode):
        if sum(at > episode.now - 60 for at in accepted) >= calls:
            return failure
        return accepted.append(episode.now)

    return fails


@pytest.mark.parametrize(("must_hold", "verdict", "severity"), [(None, "info", "note"), (64, "fail", "fail")])
def test_a_cap_is_an_answer_alone_and_a_failure_in_a_larger_study(search, must_hold, verdict, severity):
    result = search(cap(30), must_hold=must_hold)
    assert (result["max_sessions"], result["limit"], result["replicas"]) == (30, "session_cap", 18)
    assert (result["verdict"], result["codes"], result["findings"][0]["severity"]) == (
        verdict,
        ["session_cap"],
        severity,
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("chance", "failure"), [(0.01, RAISED), (0.3, RAISED), (0.05, DROPPED), (0.02, TIMED_OUT)])
def test_random_errors_are_no_number_of_sessions(search, chance, failure, seed):
    result = search(at_random(chance, seed, failure))
    assert (result["limit"], result["replicas"], result["codes"]) == ("errors", None, ["episodes_failed"])


@pytest.mark.parametrize("failure", [TOO_MANY, RAISED, ("reset", "capacity", "http_429")])
def test_a_rate_limit_is_named_with_or_without_its_status(search, failure):
    result = search(per_minute(60, failure), must_hold=32)
    assert (result["limit"], result["replicas"], result["codes"], result["verdict"]) == (
        "rate_limit",
        None,
        ["rate_limit"],
        "fail",
    )


@pytest.mark.parametrize(
    ("fails", "limit", "code"),
    [
        (lambda each: RAISED if each.before > 100 else None, "worn_out", "server_worn_out"),
        (lambda each: TIMED_OUT if each.before > 100 else None, "frozen", "server_frozen"),
        (lambda each: DROPPED if each.starts > 10 and each.place >= 10 else None, "burst", "burst_dropped"),
        (lambda each: RAISED if each.place else None, "not_concurrent", "does_not_work"),
    ],
)
def test_other_limits_give_no_replicas(search, fails, limit, code):
    result = search(fails)
    assert (result["limit"], result["replicas"], result["sizing"], result["codes"]) == (limit, None, None, [code])


def test_a_rate_limit_that_earlier_load_has_used_up_is_named(search):
    result = search(lambda each: TOO_MANY if each.now < 30 else None)
    assert result["codes"] == ["rate_limit"] and "not measured" in result["findings"][0]["message"]


def test_sessions_that_die_at_an_age_are_told_from_a_full_server(search):
    result = search(lambda each: RAISED if each.age_s > 20 else None, think_min=10, think_max=10)
    assert (result["limit"], result["codes"], len(result["trials"])) == ("session_age", ["session_age_limit"], 1)


def test_a_server_that_freezes_after_the_trials_is_not_sized(search):
    answers = iter([True])
    result = search(cap(30), answers=lambda timeout_s=0: next(answers, False))
    assert (result["limit"], result["replicas"]) == ("frozen", None) and "app.py:7" in result["reasons"][0]


def test_errors_that_need_many_sessions_are_a_limit(search):
    result = search(lambda each: RAISED if each.place >= 40 else None)
    assert 38 <= result["max_sessions"] <= 40 and result["replicas"] == 16


def test_a_kill_by_the_kernel_is_a_limit_of_memory(search):
    server = Server(
        lambda each: RAISED if each.place >= 40 else None, lambda n: [finding("server_oom_kill", "Killed.")] * (n > 40)
    )
    result = search(server)
    assert result["limit"] == "memory" and "Killed." in result["answer"]


def test_a_cap_that_shrinks_is_noticed(search):
    assert "capacity_shrank" in search(lambda each: REFUSED if each.place >= 40 - each.before // 30 else None)["codes"]


def test_every_run_plays_whole_groups(search):
    result = search(server := Server(cap(30)), group_size=4)
    assert result["max_sessions"] == 28 and {size % 4 for size in server.sizes} == {0}


@pytest.mark.parametrize(("count", "replicas"), [(3, 32), (None, None)])
def test_a_fleet_is_never_called_one_replica(search, count, replicas):
    result = search(cap(48), replicas=count)
    assert (result["max_sessions"], result["replicas"], result["landings"][0]["steps"]) == (48, replicas, 40)
    assert any("--replicas" in sentence for sentence in result["answer"]) == (count is None)


@pytest.mark.parametrize("seed", range(5))
def test_workers_that_sessions_reach_by_chance_hold_fewer_than_their_slots(search, seed):
    rng, taken = random.Random(seed), []

    def fails(episode):
        taken[:] = [*taken[: episode.place], worker := rng.randrange(3)]
        return REFUSED if taken.count(worker) > 16 else None

    result = search(fails, processes=4)
    assert (result["limit"], result["codes"]) == ("uneven_spread", ["uneven_spread"])
    assert 16 <= result["sizing"]["sessions_per_replica"] <= 26


def test_no_limit_is_to_be_raised_while_other_replicas_are_idle(search):
    server = Server(cap(16), lambda n: [finding("uneven_spread", "Two were idle.", refused=1)] * (n > 16))
    result = search(server, replicas=3, must_hold=32)
    assert (result["codes"], result["replicas"], result["verdict"]) == (["uneven_spread"], None, "fail")
    assert "limit" not in result["findings"][0]["remedy"]
