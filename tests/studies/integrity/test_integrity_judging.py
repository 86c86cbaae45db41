import uuid

import pytest

from envusers.studies.integrity.compare import compare
from envusers.studies.integrity.examples import example_of, excerpts
from envusers.studies.integrity.resets import judge_reuse, judge_seed
from envusers.studies.integrity.trace import comparable, make_marker, markers_in, really_differs


def call(op, turn, observation, reward=None, request=None):
    reply = {"observation": observation, "reward": reward, "done": False}
    return {"op": op, "turn": turn, "is_turn": op == "step", "request": request, "reply": reply, "foreign": []}


def trace(*calls, late_call=None, script=0, seed=None):
    return {"script": script, "seed": seed, "calls": list(calls), "late_call": late_call, "replay": None}


def steps(count, observation=lambda i: {"x": 1}, reward=lambda i: 1):
    return [trace(call("step", 1, observation(i), reward(i))) for i in range(count)]


def states(*looks):
    return trace(*(call("state", turn, {"episode_id": i, "step_count": n}) for turn, (i, n) in enumerate(looks)))


def test_equal_replies_are_compared_and_pass():
    found = compare(steps(2), [*steps(10), trace()])
    assert (found.mismatches, found.compared, found.rewards_compared, found.sessions_compared) == ([], 20, 10, 10)


@pytest.mark.parametrize(
    ("loaded", "field"),
    [
        (steps(10, reward=lambda i: 0), "step.reward"),
        (steps(10, lambda i: {"x": 2}), "step.observation.x"),
        (steps(10, lambda i: {}), "step.observation(keys)"),
    ],
)
def test_what_differs_only_under_load_is_a_mismatch(loaded, field):
    assert [mismatch.field for mismatch in compare(steps(40), loaded).mismatches] == [field] * 10


def test_a_field_that_varies_alone_is_left_out():
    found = compare(steps(40, lambda i: {"x": i == 39}), steps(10, lambda i: {"x": True}))
    assert (found.mismatches, found.varying) == ([], ["step.observation.x"])


def test_a_rare_difference_may_be_chance():
    found = compare(steps(40), steps(10, reward=lambda i: int(i > 0)))
    assert (len(found.mismatches), len(found.unconfirmed)) == (0, 1)


@pytest.mark.parametrize(("name", "ignored"), [("pid", ()), ("elapsed_ms", ()), ("load", ["observation.lo*"])])
def test_incidental_and_ignored_fields_are_left_out(name, ignored):
    assert not compare(steps(40, lambda i: {name: 1}), steps(10, lambda i: {name: 2}), ignored).mismatches


@pytest.mark.parametrize("alone", [steps(1), steps(4, lambda i: {"x": i}, lambda i: i)])
def test_nothing_is_compared_that_was_not_the_same_twice(alone):
    assert compare(alone, steps(10)).compared == 0


def test_replies_to_different_requests_are_not_compared():
    found = compare(steps(40), [trace(call("step", 1, {"x": 2}, request="other"))] * 10)
    assert (found.mismatches, found.compared) == ([], 0)


@pytest.mark.parametrize(
    ("alone", "loaded", "fields"),
    [
        ([("a", 0), ("a", 1)], [("b", 0), ("b", 1)], []),
        ([("a", 0), ("a", 1)], [("b", 0), ("c", 0)], ["episode_id"]),
        ([(None, 1), (None, 2)], [(None, 1), (None, 0)], ["step_count"]),
        ([("a", 0), ("b", 1)], [("c", 0), ("d", 1)], []),
    ],
)
def test_one_silent_reset_is_enough(alone, loaded, fields):
    found = compare([states(*alone)], [states(*loaded)])
    assert [(m.kind, m.field) for m in found.mismatches] == [("silent_reset", field) for field in fields]


def test_a_late_reply_counts_even_alone():
    late = {"turn": 2, "op": "step", "request": None}
    [mismatch] = compare([trace(call("step", 1, {}), late_call=late)], []).mismatches
    assert (mismatch.kind, example_of(mismatch)["calls"][-1]) == ("late_reply", late)


@pytest.mark.parametrize(
    ("one", "other"),
    [("a" * 300 + "X" + "b" * 300, "a" * 300 + "Y" + "b" * 300), ("a" * 300, "a" * 301), ("a b", "a\nb"), ("1", 1)],
)
def test_excerpts_keep_the_part_that_differs(one, other):
    first, second = excerpts(one, other)
    assert first != second and len(first) < 90


def test_markers_are_found_at_any_depth_and_masked():
    one, other = make_marker("salt", 1), make_marker("salt", 2)

    def reply(marker):
        return {"json": f'[{{"text": "{marker.upper()}"}}]', marker: "x" * 5000 + marker, "many": [marker] * 500}

    assert markers_in([reply(one), other]) == sorted([one, other])
    assert comparable(reply(one)) == comparable(reply(other))
    assert comparable(reply(one))["json"] == [{"text": "<marker>"}]
    assert len(str(comparable(reply(one)))) < 300


def resets(observation):
    """Four scripts, played twice each. `observation` is given the seed and the number of the play."""
    return [
        trace(call("reset", 0, observation(i % 4, i), request={"seed": i % 4}), script=i % 4, seed=i % 4)
        for i in range(8)
    ]


@pytest.mark.parametrize(
    ("observation", "effect"),
    [
        pytest.param(lambda seed, i: {"target": seed}, "repeatable", id="seeded"),
        pytest.param(lambda seed, i: {"target": 1}, "none", id="no randomness"),
        pytest.param(lambda seed, i: {"target": i * 37 % 11}, "ignored", id="a random number"),
        pytest.param(lambda seed, i: {"task_id": f"task {i * 37 % 11}"}, "ignored", id="a random task"),
        pytest.param(lambda seed, i: {"session_id": i * 37 % 11, "pid": -i}, "none", id="ids"),
        pytest.param(lambda seed, i: {"text": f"Box {uuid.UUID(int=i)} is up at 10:00:0{i}"}, "none", id="ids in text"),
        pytest.param(lambda seed, i: {"now": 1.7e9 + i % 3, "served": i}, "none", id="a clock and a counter"),
    ],
)
def test_a_seed_is_ignored_only_if_the_task_itself_varies(observation, effect):
    assert judge_seed(resets(observation), ()).effect == effect


def test_a_seed_that_is_ignored_may_show_only_after_a_move():
    plays = [trace(call("reset", 0, {}), call("step", 1, {"mine": i == 1}), seed=7) for i in range(2)]
    assert judge_seed(plays, ()).example == {
        "seed": 7,
        "turn": 1,
        "field": "step.observation.mine",
        "values": [False, True],
    }


def test_the_seed_is_not_judged_by_an_ignored_field_or_when_none_was_sent():
    assert judge_seed(resets(lambda seed, i: {"joke": i * 37 % 11}), ["joke"]).effect == "none"
    assert judge_seed([trace(call("reset", 0, {"x": -i}, request={})) for i in range(8)], ()).effect is None


@pytest.mark.parametrize(
    ("reset", "step", "counts"),
    [
        ({"task": 0, "reset_count": 9}, {"x": 1}, [0, 0, 0]),
        ({"task": 0, "reset_count": 1}, {"x": 2}, [10, 0, 0]),
        ({"task": 5, "reset_count": 1}, {"x": 2}, [0, 10, 0]),
    ],
)
def test_a_reused_session_keeps_state_if_equal_resets_lead_to_other_replies(reset, step, counts):
    alone = [trace(call("reset", 0, {"task": 0, "reset_count": 1}), call("step", 1, {"x": 1})) for _ in range(40)]
    reused = [trace(call("reset", 0, reset), call("step", 1, step)) for _ in range(10)]
    assert list(map(len, judge_reuse(alone, reused, ()))) == counts


@pytest.mark.parametrize(("other", "differs"), [("1 note at 1798687567.97", False), ("2 notes at 1798687563.78", True)])
def test_a_time_inside_a_text_is_no_difference(other, differs):
    assert really_differs("step.observation.text", "1 note at 1798687563.78", other) == differs
