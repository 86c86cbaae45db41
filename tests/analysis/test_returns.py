import itertools
import random

import pytest

from envusers.analysis.change_point import find_change_point
from envusers.analysis.drops import SessionDrops
from envusers.analysis.returns import ReturnHistory, StepReturns


def episode(index, reward, *, group_size=1, step_size=None, start_s=0.0, length_s=1.0, **more):
    step = index // step_size + 1 if step_size else None
    start_s = step or start_s
    times = {"start_s": start_s, "end_s": start_s + length_s}
    place = {"index": index, "group": index // group_size, "step": step}
    return {"user": "Agent", "outcome": "ok", "reward": reward, **place, **times, **more}


def shifts(episodes, group_size=1, all_ended=True):
    history = ReturnHistory(group_size)
    for each in sorted(episodes, key=lambda each: each["end_s"]):
        history.add(each)
    return [each["message"] for each in history.warnings(all_ended=all_ended)]


def grouped_run(rng, steps, groups, solve_rate, zero_from_step=None):
    """Each group of 8 has a task of its own difficulty, so its episodes are far from independent."""
    for group in range(steps * groups):
        chance = rng.betavariate(solve_rate, 1 - solve_rate)
        working = zero_from_step is None or group // groups + 1 < zero_from_step
        for index in range(8 * group, 8 * group + 8):
            yield episode(index, float(working and rng.random() < chance), group_size=8, step_size=8 * groups)


def test_the_chance_of_a_change_is_exact():
    orders = [[i in ones for i in range(9)] for ones in itertools.combinations(range(9), 4)]
    chances = [find_change_point(order, {2, 4, 6}).chance for order in orders]
    for chance in chances:
        assert sum(other <= chance for other in chances) / len(orders) == pytest.approx(chance)
    assert find_change_point([True] * 4 + [False] * 5, {2, 4, 6}).position == 4


@pytest.mark.parametrize("solve_rate", [0.01, 0.1, 0.5])
def test_steady_and_sparse_rewards_raise_no_warning(solve_rate):
    rng = random.Random(1)
    assert not any(shifts(grouped_run(rng, 8, 8, solve_rate), 8) for _ in range(25))


def test_rewards_that_become_zero_are_placed_at_their_step():
    (message,) = shifts(grouped_run(random.Random(1), 8, 32, 0.5, zero_from_step=6), 8)
    assert "to 0 at about RL step 6," in message
    assert "768 of 768 from then on" in message


def test_a_large_shift_is_reported_and_a_small_one_is_not():
    rng = random.Random(1)
    for later, reported in ((0.5, True), (0.97, False)):
        run = [episode(i, rng.gauss(1 if i < 600 else later, 0.01)) for i in range(1000)]
        assert bool(shifts(run)) == reported


def test_the_short_episodes_that_alone_end_before_a_stop_are_no_shift():
    rng = random.Random(1)
    lengths = [rng.choice((1, 20)) for _ in range(1000)]
    started = [episode(i, float(s > 1), start_s=i / 10, length_s=s) for i, s in enumerate(lengths)]
    ended = [each for each in started if each["end_s"] < 100]
    assert shifts(ended)
    assert not shifts(ended, all_ended=False)


def test_tasks_or_classes_with_other_returns_are_no_shift():
    within_each_step = [episode(i, float(i % 64 < 32), step_size=64) for i in range(64)]
    by_scenario = [episode(i, float(i < 50), scenario=f"scenario {i // 25}") for i in range(100)]
    by_class = [episode(i, float(i < 50), user=f"Class{i // 50}") for i in range(100)]
    assert shifts(within_each_step) == shifts(by_scenario) == shifts(by_class) == []


def test_a_group_is_all_zero_only_by_the_returns_of_its_ok_episodes():
    rewards = [0.0, 0.0, 1.0, -1.0, None, None, 0.0, 5.0, 0.0]
    episodes = [episode(i, reward, group_size=2) for i, reward in enumerate(rewards)]
    episodes[7]["outcome"] = "failed"
    history = ReturnHistory(2)
    assert history.all_zero_groups() is None
    for each in episodes:
        history.add(each)
    assert history.all_zero_groups() == 3
    step = StepReturns()
    step.add(episodes[4:6])
    assert (step.mean, step.all_zero_groups) == (None, None)
    step.add(episodes[:4])
    assert (step.mean, step.all_zero_groups) == (0.0, 1)


@pytest.mark.parametrize("drop_rate", [0, 0.02, 0.3])
@pytest.mark.parametrize("all_drop", [False, True])
def test_sessions_that_drop_together_are_told_from_those_that_drop_at_random(drop_rate, all_drop):
    rng, episodes = random.Random(1), []
    for _ in range(64):
        start_s = 0.0
        while start_s < 60:
            length_s, dropped = rng.uniform(1, 5), rng.random() < drop_rate
            if all_drop and start_s < 30 < start_s + length_s:
                length_s, dropped = 30.01 - start_s, True
            failure = {"kind": "disconnected", "phase": "think"} if dropped else None
            episodes.append(episode(0, None, start_s=start_s, length_s=length_s, failure=failure))
            start_s += length_s
    drops = SessionDrops()
    for each in sorted(episodes, key=lambda each: each["end_s"]):
        drops.add(each)
    assert [each["code"] for each in drops.warnings(64)] == ["sessions_dropped_together"] * all_drop
