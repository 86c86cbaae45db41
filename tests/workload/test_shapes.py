"""The schedulers are told the time, so these tests are tables with no waiting."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envusers.analysis.steps import StepTotals
from envusers.core.errors import SetupError
from envusers.core.settings import Settings
from envusers.workload.schedule import Schedule, choose_schedule
from envusers.workload.shapes import scheduler_for


def staffed(users, workers=1, **schedule):
    scheduler = scheduler_for(Schedule(**schedule), ["A"])
    for user in range(users):
        scheduler.join(user % workers, user, "A", 1, 0.0)
    scheduler.expect([users])
    return scheduler


def described(scheduler):
    totals = StepTotals(scheduler.schedule)
    totals.add(scheduler.ended)
    return totals.describe(scheduler.completed[0])


def told(scheduler, verb, now_s=0.0):
    """The episodes that get `verb` now."""
    return sorted(c[2] for commands in scheduler.advance(now_s).values() for c in commands if c[0] == verb)


@pytest.mark.parametrize(
    ("options", "context", "shape", "steps"),
    [
        ({}, {}, "batch", 1),
        ({"rl_steps": 3}, {"timed": True}, "batch", 3),
        ({}, {"timed": True}, "pool", None),
        ({}, {"steered": True}, "pool", None),
        ({"episodes": 5}, {}, "pool", None),
        ({"keep": 2, "rl_steps": 2}, {}, "oversample", 2),
        ({"shape": "lockstep"}, {"timed": True}, "lockstep", None),
    ],
)
def test_the_shape_follows_from_the_options(options, context, shape, steps):
    schedule = choose_schedule(Settings(**options), seed=0, **{"timed": False, "steered": False, **context})
    assert (schedule.shape, schedule.steps) == (shape, steps)


@pytest.mark.parametrize(
    "options", [{"episodes": 5, "rl_steps": 2}, {"shape": "pool", "hold": True}, {"shape": "oversample"}]
)
def test_options_of_different_shapes_are_refused(options):
    with pytest.raises(SetupError, match="--"):
        choose_schedule(Settings(**options), seed=0, timed=False, steered=False)


def test_a_step_waits_for_every_user_and_the_next_for_the_slowest_and_the_trainer():
    scheduler = scheduler_for(Schedule("batch", steps=2, train_time_s=5), ["A"])
    scheduler.join(0, 0, "A", 1, 0)
    scheduler.expect([2])
    assert told(scheduler, "start") == []
    scheduler.join(0, 1, "A", 1, 0)
    assert told(scheduler, "start") == [0, 1]
    for index, now_s in ((0, 1), (1, 3)):
        scheduler.end(index, "ok", {}, now_s)
        scheduler.ready(0, index, now_s)
        assert told(scheduler, "start", now_s) == []
    assert scheduler.due_s == 8
    assert told(scheduler, "start", 8) == [2, 3]


def test_permits_are_global_and_come_back_from_a_lost_worker():
    scheduler = staffed(6, workers=2, shape="batch", steps=9, reset_concurrency=2)
    assert told(scheduler, "go") == [0, 1]
    scheduler.release(0, 1)
    assert told(scheduler, "go") == [2]
    scheduler.lose(1, 2)
    assert told(scheduler, "go") == [4]
    for index in (0, 2, 4):
        scheduler.end(index, "ok", {}, 3)
    assert Counter(record["outcome"] for record in scheduler.ended) == {"ok": 3, "incomplete": 3}
    assert scheduler.finished


def test_a_failure_does_not_hang_the_hold_barrier():
    scheduler = staffed(3, shape="batch", steps=1, hold=True)
    scheduler.advance(0)
    scheduler.wait(0, 1)
    scheduler.wait(1, 1)
    assert (scheduler.advance(1), scheduler.queued) == ({}, 2)
    scheduler.end(2, "failed", {}, 2)
    assert (scheduler.advance(2), scheduler.queued) == ({0: [("go_all",)]}, 0)


def test_oversampling_keeps_exactly_the_first_good_ones():
    scheduler = staffed(5, shape="oversample", steps=1, keep=2)
    scheduler.advance(0)
    for index, outcome in enumerate(("failed", "ok", "ok")):
        scheduler.end(index, outcome, {"think_s": index}, index + 0.5)
    assert told(scheduler, "abort") == [3, 4]
    assert scheduler.end(3, "ok", {"think_s": 3}, 4)["outcome"] == "aborted"
    scheduler.end(4, "aborted", {"think_s": 0.1, "think_planned_s": 1.5}, 4)
    step = described(scheduler)
    assert (step["wall_s"], step["ideal_s"], step["held_by"]["index"]) == (2.5, 1.5, 2)


def test_arrivals_that_find_no_free_user_are_missed_and_timed_from_when_they_were_due():
    scheduler = staffed(1, shape="pool", arrival_rate=10)
    assert told(scheduler, "start") == []
    assert told(scheduler, "start", scheduler.due_s) == [0]
    due_s = scheduler.due_s
    assert scheduler.end(0, "ok", {}, 50)["late_s"] == 0
    scheduler.ready(0, 0, 50)
    scheduler.advance(50)
    assert scheduler.end(1, "ok", {}, 51)["late_s"] == 50 - due_s
    scheduler.stop(100)
    assert scheduler.missed == scheduler.never_started + 1 == pytest.approx(1000, rel=0.1)


def test_queueing_that_the_generator_caused_is_not_the_envs_cost():
    scheduler = staffed(2, shape="batch", steps=1, reset_concurrency=1)
    for index in (0, 1):
        scheduler.advance(index * 4)
        scheduler.end(index, "ok", {"op_s": {"reset": 1.0}}, index * 4 + 4)
    step = described(scheduler)
    assert (step["env_cost_s"], step["split_s"]["queue"], step["split_s"]["generator"]) == (2, 1, 6)


SCHEDULES = st.sampled_from(
    [
        Schedule("batch", steps=3, hold=True, reset_concurrency=2),
        Schedule("oversample", steps=3, keep=2, reset_concurrency=3),
        Schedule("lockstep", steps=2, reset_concurrency=1),
        Schedule("pool", episodes=12, reset_concurrency=2),
    ]
)


@settings(max_examples=300)
@given(SCHEDULES, st.randoms(use_true_random=True))
def test_every_episode_gets_one_outcome_and_nothing_hangs_under_any_order_of_faults(schedule, rng):
    scheduler = scheduler_for(schedule, ["A", "B"])
    users = {(user % 3, user) for user in range(6)}
    for worker, user in sorted(users):
        scheduler.join(worker, user, "AB"[user % 2], 1, 0)
    scheduler.expect([3, 3])
    active, now_s = set(), 0
    while not scheduler.finished and users:
        now_s += 1
        for worker, commands in scheduler.advance(now_s).items():
            active |= {command[2] for command in commands if command[0] in ("go", "abort")}
            if ("go_all",) in commands:
                active |= {index for index, episode in scheduler.running.items() if episode.user.worker == worker}
        assert scheduler.queued == sum(episode.waiting_since_s is not None for episode in scheduler.running.values())
        active &= set(scheduler.running)
        assert len(scheduler._permits) <= schedule.reset_concurrency
        assert active
        index, dice = rng.choice(sorted(active)), rng.random()
        episode = scheduler.running[index]
        worker, user = episode.user.worker, episode.user.id
        if dice < 0.02:
            users = {key for key in users if key[0] != worker}
            scheduler.lose(worker, now_s)
        elif dice < 0.05:
            users.remove((worker, user))
            scheduler.leave(worker, user, now_s)
        elif dice < 0.06:
            scheduler.stop(now_s)
            for key in users:
                scheduler.leave(*key, now_s)
            users = set()
        elif dice < 0.5 and schedule.shape != "pool" and not episode.aborted:
            active.remove(index)
            scheduler.wait(index, now_s)
        else:
            scheduler.end(index, rng.choice(["ok", "ok", "failed"]), {}, now_s)
            scheduler.ready(worker, user, now_s)
    assert len({record["index"] for record in scheduler.ended}) == len(scheduler.ended) == scheduler.started > 0
