import random

import pytest

from envusers.analysis.compare.calls import mean_interval, percentile_interval
from envusers.analysis.compare.changes import Limits, Side, fisher_p, ratio_change
from envusers.analysis.compare.judge import compare
from envusers.core.findings import finding
from envusers.core.histogram import Histogram
from envusers.core.settings import Settings
from envusers.core.tally import CallTally, Tally


def calls(seed=0, count=2000, scale=1.0, added_ms=0.0, **counts):
    rng = random.Random(seed)
    return CallTally(Histogram([added_ms + scale * rng.lognormvariate(4, 0.8) for _ in range(count)]), **counts)


def side(ops=None, *, tools=None, failed=0, verdict="pass", intervals=60, user=None, settings=None, **description):
    ops = {"tool_call": calls()} if ops is None else ops
    users = [{"name": "Agent", "protocol": "WS", "plan": "3 turns", "hosts": ["a"], **(user or {})}]
    return Side(
        {
            "plan": "1 step",
            "seed": 1,
            "users": users,
            "settings": Settings().model_dump() | (settings or {}),
            "data_digest": None,
            **description,
        },
        {
            "verdict": verdict,
            "findings": [finding("generator_lagged", "It lagged.")],
            "episodes": {"ok": 500 - failed, "failed": failed},
            "replies": {},
            "rl_steps": [],
            "server": {"pss_peak_bytes": None, "rss_peak_bytes": None},
        },
        Tally(ops, tools or {}),
        dict.fromkeys(ops, intervals),
    )


def changes(a, b, subject="tool_call", **limits):
    return [figure.change for figure in compare(a, b, Limits(**limits)).figures if figure.subject == subject]


def outcome(a, b):
    return compare(a, b, Limits()).outcome["verdict"]


@pytest.mark.parametrize("count", [20, 200, 2000])
def test_samples_of_one_distribution_are_no_regression_even_with_no_tolerance(count):
    sides = [side({"tool_call": calls(seed, count)}) for seed in range(10)]
    assert {compare(a, b, Limits(0, 0)).outcome["verdict"] for a in sides for b in sides} == {"pass"}


def test_a_known_delay_is_found_in_both_directions():
    a, b = side(), side({"tool_call": calls(1, scale=3)})
    assert changes(a, b) == ["worse"] * 5
    assert changes(b, a) == ["better"] * 5
    assert (outcome(a, b), outcome(b, a)) == ("fail", "pass")


def test_a_slow_tail_is_found_behind_an_unchanged_median():
    slow = calls(1)
    slow.ms.add([5000.0] * 60)
    assert changes(side(), side({"tool_call": slow}))[:3:2] == ["unchanged", "worse"]


def verifier(count, slow, slow_ms=3100.0, intervals=3):
    verify = CallTally(Histogram([105.0] * (count - slow) + [slow_ms] * slow))
    return side({"tool_call": calls(), "verify": verify}, intervals=intervals)


@pytest.mark.parametrize(("count", "slow"), [(192, 38), (256, 28), (256, 13), (40, 12)])
def test_a_share_of_slow_calls_is_a_regression_even_in_a_short_run(count, slow):
    comparison = compare(verifier(count, 0), verifier(count, slow), Limits())
    found = {figure.statistic: figure for figure in comparison.figures if figure.subject == "verify"}
    assert comparison.outcome["verdict"] == "fail"
    assert (found["calls over 480 ms"].after, found["calls over 480 ms"].change) == (slow / count, "worse")
    assert found["p50"].change == "unchanged" and found["p95"].change != "unchanged"


def test_a_higher_mean_is_a_regression_where_no_call_is_far_slower_than_usual():
    a, b = (verifier(200, slow, slow_ms=400.0, intervals=60) for slow in (0, 50))
    assert changes(a, b, "verify") == ["unchanged", "too few", "too few", "worse"]


def test_a_doubled_mean_that_may_be_noise_cannot_be_judged():
    comparison = compare(verifier(20, 0), verifier(20, 2), Limits())
    assert comparison.outcome["verdict"] == "invalid" and "noise: verify mean from" in comparison.outcome["reasons"][0]


def test_nothing_that_moved_beyond_the_limits_is_called_unchanged():
    sides = [side({"tool_call": calls(seed, 15 * seed**2, scale=1 + seed % 3 / 4)}) for seed in range(1, 6)]
    figures = [figure for a in sides for b in sides for figure in compare(a, b, Limits(0.1, 0)).figures]
    unchanged = [sorted((each.before, each.after)) for each in figures if each.change == "unchanged"]
    assert unchanged and "unclear" in {figure.change for figure in figures}
    assert all(high <= low * 1.1 for low, high in unchanged)


def test_the_interval_of_a_mean_is_three_standard_errors_wide():
    assert mean_interval(Histogram([100.0, 300.0] * 50)) == pytest.approx((169.85, 200, 230.15), rel=0.002)
    assert mean_interval(Histogram([100.0] * 12)) is None


def test_one_slow_tool_is_found():
    assert outcome(side(tools={"x": calls(1, 50)}), side(tools={"x": calls(2, 50, added_ms=500)})) == "fail"


def test_a_certain_change_passes_within_the_tolerance_or_the_floor():
    def steady(ms):
        return side({"tool_call": CallTally(Histogram([ms] * 2000))})

    assert changes(steady(100), steady(108))[0] == "unchanged"
    assert changes(steady(100), steady(108), tolerance=0.05)[0] == "worse"
    assert changes(steady(0.2), steady(1.5))[0] == "unchanged"
    assert changes(steady(0.2), steady(1.5), floor_ms=0.5)[0] == "worse"


@pytest.mark.parametrize(
    ("each_ms", "added_ms", "intervals", "change"),
    [(1, 0, 1, "unclear"), (1, 0, 60, "worse"), (0.5, 100, 1, "worse"), (10, 0, 1, "worse")],
)
def test_the_queue_of_one_burst_needs_a_larger_change(each_ms, added_ms, intervals, change):
    def burst(each_ms, added_ms):
        queue = Histogram([added_ms + each_ms * place for place in range(1, 201)])
        return side({"reset": CallTally(queue)}, intervals=intervals)

    assert changes(burst(0.5, 0), burst(each_ms, added_ms), "reset")[0] == change


@pytest.mark.parametrize(("percent", "fewest"), [(50, 13), (95, 210), (99, 1082)])
def test_an_interval_needs_enough_values(percent, fewest):
    assert percentile_interval(calls(count=fewest - 1).ms, percent) is None
    low, value, high = percentile_interval(calls(count=fewest).ms, percent)
    assert low <= value <= high


def test_too_few_turns_cannot_be_judged():
    few = side({"reset": calls(), "tool_call": calls(count=5)})
    assert outcome(few, few) == outcome(side({}), side({})) == "invalid"


def test_a_vanished_operation_is_never_better():
    a, without = side({"tool_call": calls(), "verify": calls()}), {"tool_call": calls()}
    assert set(changes(a, side(without), "verify")) == {"missing"}
    assert outcome(a, side(without)) == "invalid"
    assert outcome(a, side({**without, "verify": CallTally(unanswered=50)})) == "invalid"
    assert outcome(a, side(without, failed=500)) == "fail"


def test_failing_or_refusing_quickly_is_not_better():
    assert "better" not in changes(side(), side({"tool_call": calls(scale=0.1, failed=1500)}))
    assert outcome(side(), side({"tool_call": calls(scale=0.1, agent_errors=1500)})) == "fail"


def test_fishers_test_gives_the_value_of_the_tea_tasting_table():
    assert fisher_p((0, 4), (4, 4)) == pytest.approx(1 / 70)
    assert fisher_p((1, 4), (3, 4)) == pytest.approx(17 / 70)


@pytest.mark.parametrize(
    ("before", "after", "change"),
    [
        ((0, 100), (0, 100), "unchanged"),
        ((0, 100), (2, 100), "unclear"),
        ((0, 100), (10, 100), "worse"),
        ((10, 1000), (40, 1000), "worse"),
        ((40, 1000), (10, 1000), "better"),
        ((100_000, 10**6), (105_000, 10**6), "unchanged"),
        ((0, 100), (0, 0), "too few"),
    ],
)
def test_failure_ratios(before, after, change):
    assert ratio_change(before, after, 0.1) == change


@pytest.mark.parametrize(
    ("difference", "words"),
    [
        ({"plan": "2 steps"}, "differ in the plan. A: 1 step. B: 2 steps."),
        ({"user": {"plan": "9 turns"}}, "differ in the users"),
        ({"settings": {"reset_data": "tasks.jsonl"}}, "differ in --reset-data. A: not given. B: tasks.jsonl."),
        ({"verdict": "invalid", "failed": 400}, "Run B is invalid. It lagged."),
    ],
)
def test_other_workloads_and_invalid_runs_cannot_be_judged(difference, words):
    comparison = compare(side(), side(**difference), Limits())
    assert comparison.outcome["verdict"] == "invalid"
    assert words in comparison.outcome["reasons"][0]


def test_another_seed_or_server_is_the_same_workload():
    b = side(seed=2, user={"hosts": ["b"]}, settings={"seed": 2, "hosts": "b", "fixture": "--workers 2", "out": "b"})
    assert compare(side(), b, Limits()).outcome["findings"] == []


def codes(a, b, **options):
    return [each["code"] for each in compare(a, b, Limits(), **options).outcome["findings"]]


def played(rewards=(), *, seed=1, group_size=1, memory_mb=None, costs_s=(), slow=0, **others):
    run = side(seed=seed, **others)
    run.summary["server"]["rss_peak_bytes"] = memory_mb and memory_mb * 1e6
    run.summary["rl_steps"] = [{"env_cost_s": cost_s} for cost_s in costs_s]
    run.add({"outcome": "ok", "group": i // group_size, "reward": reward} for i, reward in enumerate(rewards))
    run.env_s = [2.5] * slow + [0.05] * (256 - slow)
    return run


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize(
    ("before", "after", "group_size", "found"),
    [
        ([1] * 6 + [0] * 26, [0] * 32, 1, ["returns_fell"]),
        ([1] * 4 + [0] * 28, [0] * 32, 1, ["comparison_unclear"]),
        ([1] * 8 + [0] * 24, [0] * 32, 8, []),
        ([1, 0] * 16, [0, 1, 0] * 11, 1, []),
        ([0] * 32, [1] * 32, 1, ["returns_rose"]),
        ([1] * 32, [None] * 32, 1, ["comparison_unclear"]),
    ],
)
def test_returns_are_judged_by_whole_groups(before, after, group_size, found, seed):
    assert codes(played(before, group_size=group_size), played(after, group_size=group_size, seed=seed)) == found


@pytest.mark.parametrize(("after_mb", "found"), [(403, ["more_memory"]), (165, []), (60, [])])
def test_memory_is_judged(after_mb, found):
    assert codes(played(memory_mb=140), played(memory_mb=after_mb)) == found


@pytest.mark.parametrize(
    ("costs_s", "slow", "found"),
    [
        ([0.3, 0.31, 0.29, 0.3], 0, ["slower"]),
        ([2.5, 0.09, 2.5, 0.1], 5, ["slower"]),
        ([2.5, 0.09, 2.5, 0.1], 2, ["comparison_unclear"]),
        ([0.3, 0.09, 0.1, 0.1], 0, []),
    ],
)
def test_the_cost_per_step_is_judged_by_the_steps_or_by_the_episodes(costs_s, slow, found):
    assert codes(played(costs_s=[0.09, 0.1, 0.08, 0.09]), played(costs_s=costs_s, slow=slow)) == found


def test_a_run_that_fails_where_its_baseline_passed_is_a_regression_however_few_episodes_failed():
    comparison = compare(side(), side(failed=2, verdict="fail"), Limits())
    assert (comparison.outcome["verdict"], comparison.headline) == ("fail", "B fails where A does not")
    waived = compare(side(), side(failed=2, verdict="fail"), Limits(), waive=["fails_now"])
    assert waived.outcome["verdict"] == "pass" and "waived" in waived.headline
    assert "episodes failed from 0% to 0.4%" in next(waived.sentences())
