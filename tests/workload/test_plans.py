import random

import pytest

from envusers.core.settings import Settings
from envusers.workload.plans import Inputs, make_template
from envusers.workload.think import lognormal, uniform


def think(wait_time, **options):
    user_class = type("Agent", (), {"turns": 3, "reset_data": None, "wait_time": wait_time})
    return make_template(user_class, Settings(**options), Inputs(), seed=1).think


@pytest.mark.parametrize(
    ("wait_time", "options", "range_s"),
    [
        (uniform(0.1, 0.2), {"think_max": 2}, (0.1, 2)),
        (uniform(0.1, 0.2), {"think_min": 0}, (0, 0.2)),
        (uniform(0.1, 0.2), {"think_min": 5}, (5, 5)),
        (uniform(3, 9), {"think_max": 0}, (0, 0)),
        (lognormal(4, 15), {"think_min": 1, "think_max": 2}, (1, 2)),
        (lambda user: 3, {"think_max": 2}, (1, 2)),
    ],
)
def test_one_think_option_keeps_the_other_end_of_the_class(wait_time, options, range_s):
    assert think(wait_time, **options).range_s == range_s


def test_one_think_option_limits_a_model_that_has_no_ends():
    model, rng = think(lognormal(4, 15), think_max=10), random.Random(1)
    times = sorted(model.draw(rng) for _ in range(2000))
    assert (times[1000], times[-1]) == (pytest.approx(4, rel=0.1), 10) and times[0] < 1
    assert model.description == "lognormal, median 4 s, p90 15 s, at most 10 s"
