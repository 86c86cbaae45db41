import random

import pytest

from envusers.analysis.odd_replies import ReplyHistory, growth_between, is_empty


@pytest.mark.parametrize(
    ("observation", "empty"),
    [
        ({}, True),
        ({"tool_name": "search", "result": "", "error": None}, True),
        ({"tool_name": "search", "result": {"content": [{"type": "text", "text": "[]"}], "is_error": False}}, True),
        ({"text": " ", "turn": 3}, True),
        ({"content": [{"type": "text", "text": "ok"}]}, False),
        ({"board": [[0, 0], [0, 1]]}, False),
        ({"stdout": "4", "stderr": ""}, False),
    ],
)
def test_an_empty_reply_is_told_from_its_envelope(observation, empty):
    assert is_empty(observation) == empty


def findings_of(chance, *, steps=4, users=32, kind="errors", seed=0, tasks_differ=False):
    """`chance` gives the share of odd replies from the second, the open sessions, the turn and the episode's luck."""
    rng, history, second = random.Random(seed), ReplyHistory(), 0
    for step in range(steps):
        sessions = users(step) if callable(users) else users
        episodes = [(rng.randint(3, 12), rng.random()) for _ in range(sessions)]
        for turn in range(1, 13):
            for luck in (luck for turns, luck in episodes if turn <= turns):
                tool = rng.choice(("search", "buy"))
                history.add([(tool, turn, "count", 1)])
                if rng.random() < chance(second, sessions, turn, luck):
                    history.add([(tool, turn, kind, 1)])
            second += 1
            history.close_interval(second, sum(turn <= turns for turns, _ in episodes))
    started = sum(map(users, range(steps))) if callable(users) else users * steps
    return list(history.findings(started, tasks_differ=tasks_differ))


def test_errors_that_begin_in_mid_run_are_the_servers():
    [found] = findings_of(lambda second, *_: 0.6 if second >= 24 else 0.05)
    assert (found["code"], found["severity"]) == ("errors_grow", "fail")
    assert "in the first 24 s" in found["message"]


def test_empty_replies_that_come_with_load_are_the_servers():
    [found] = findings_of(lambda _, sessions, *__: sessions > 16, users=lambda step: (8, 64)[step % 2], kind="empty")
    assert found["code"] == "replies_turn_empty" and "sessions open" in found["message"]


@pytest.mark.parametrize(("late", "severity"), [(0.6, "warning"), (1, "fail")])
def test_other_tasks_may_explain_all_but_a_total_change(late, severity):
    found = findings_of(lambda second, *_: late * (second >= 24), tasks_differ=True)
    assert [each["severity"] for each in found] == [severity]


@pytest.mark.parametrize(
    "chance",
    [
        lambda *_: 0.3,
        lambda second, sessions, turn, luck: turn > 5,
        lambda second, sessions, turn, luck: luck < 0.3,
        lambda second, *_: second < 24,
    ],
    ids=["steady", "late turns", "whole episodes", "falling"],
)
@pytest.mark.parametrize(("steps", "users"), [(1, 64), (4, 2), (6, 16)])
def test_what_a_policy_explains_is_no_finding(chance, steps, users):
    assert [each for seed in range(5) for each in findings_of(chance, steps=steps, users=users, seed=seed)] == []


@pytest.mark.parametrize(("errors", "codes"), [(300, ["errors_grow"]), (30, [])])
def test_two_runs_are_compared(errors, codes):
    alone, loaded = (
        {"episodes": {"started": started}, "replies": {"note": {"count": 10 * started, "errors": odd, "empty": 0}}}
        for started, odd in ((8, 4), (32, errors))
    )
    assert [each["code"] for each in growth_between(alone, loaded, "alone", "under load")] == codes
