import pytest

from envusers.analysis.replay import ReplayTotals, ranking_changed


def record(index, logged, live, outcome="ok", size=1):
    replay = {"file": "log", "line": index + 1, "group": index - index % size, "group_size": size}
    replay |= {"logged_reward": logged, "reward": live, "departure": None}
    return {"index": index, "outcome": outcome, "replay": replay}


@pytest.mark.parametrize(
    ("logged", "live", "changed"),
    [
        ([0, 1, 1], [0.5, 3, 3], False),
        ([0.1, 0.1], [0.10000000149, 0.1], False),
        ([0, 1], [1, 0], True),
        ([0, 1], [0, 0], True),
        ([1, 0, 1], [1, 0, 0.5], True),
    ],
)
def test_a_ranking_changes_with_the_order_or_the_ties(logged, live, changed):
    assert ranking_changed(zip(logged, live, strict=True)) is changed


def test_only_ok_episodes_with_a_logged_reward_are_compared():
    totals = ReplayTotals()
    assert (totals.summarise()["mismatch_ratio"], list(totals.findings(has_threshold=False))) == (None, [])
    totals.add([record(0, 0.1, 0.10000000149), record(1, 0, None), record(2, 1, None), record(3, 1, 0)])
    totals.add([record(4, None, 1), record(5, 1, 0, "failed"), record(6, 1, 0, "aborted"), {"outcome": "incomplete"}])
    summary = totals.summarise()
    assert (summary["compared"], summary["mismatched"], summary["mismatch_ratio"]) == (4, 2, 0.5)
    assert [mismatch["line"] for mismatch in summary["mismatches"]] == [3, 4]
    assert [each["code"] for each in totals.findings(has_threshold=True)] == ["reward_differs_from_log"]


def test_groups_are_judged_on_the_episodes_that_they_have():
    totals = ReplayTotals()
    totals.add([record(0, 0, 0, size=3), record(3, 1, 0, size=3), record(1, 1, 1, size=3), record(6, 1, 0, size=3)])
    totals.add([record(2, 1, 0, "failed", size=3), record(4, 0, 0, size=3)])
    summary = totals.summarise()
    assert (summary["groups_compared"], summary["groups_reranked"]) == (2, 1)


@pytest.mark.parametrize(
    ("live", "has_threshold", "found"),
    [
        ((0, 0), False, ("rewards_lost", "fail")),
        ((None, 0), False, ("rewards_lost", "fail")),
        ((None, None), False, ("rewards_lost", "invalid")),
        ((0, 0), True, ("reward_differs_from_log", "warning")),
        ((3, 1), False, ("reward_differs_from_log", "warning")),
    ],
)
def test_lost_rewards_fail_unless_a_threshold_judges_them(live, has_threshold, found):
    totals = ReplayTotals()
    totals.add([record(0, 3, live[0]), record(1, 0, live[1])])
    assert [(each["code"], each["severity"]) for each in totals.findings(has_threshold=has_threshold)] == [found]
