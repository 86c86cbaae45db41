import math
import random
import statistics
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envusers.core.errors import SetupError
from envusers.workload.think import MAX_THINK_S, exponential, lognormal, parse_think, sampled, uniform


def draws(think):
    rng = random.Random(1)
    return sorted(think.draw(rng) for _ in range(10_000))


def test_each_model_has_the_distribution_asked_for():
    times = draws(lognormal(4, 15))
    assert (times[5000], times[9000]) == pytest.approx((4, 15), rel=0.05)
    times = draws(uniform(1, 20))
    assert (times[0], times[-1]) == pytest.approx((1, 20), rel=0.01)
    assert statistics.mean(draws(exponential(5))) == pytest.approx(5, rel=0.05)
    assert set(draws(sampled([0.5, 2]))) == {0.5, 2}


def test_wait_time_draws_from_the_users_random_source():
    class User:
        wait_time = uniform(1, 20)
        rng = random.Random(7)

    assert User().wait_time() == User.wait_time.draw(random.Random(7))
    assert User().wait_time.description == "uniform 1-20 s"


def test_a_user_without_a_random_source_still_waits():
    assert 1 <= uniform(1, 2)(SimpleNamespace()) <= 2


@pytest.mark.parametrize(
    ("factory", "arguments"),
    [
        (uniform, (-1, 2)),
        (uniform, (3, 2)),
        (uniform, ("1", 2)),
        (lognormal, (4, 3)),
        (lognormal, (0, 3)),
        (exponential, (math.nan,)),
        (exponential, (math.inf,)),
        (sampled, ([],)),
        (sampled, ([1, -1],)),
        (sampled, ("times.csv",)),
    ],
)
def test_bad_arguments_are_refused(factory, arguments):
    with pytest.raises(SetupError, match=factory.__name__):
        factory(*arguments)


@pytest.mark.parametrize(
    ("spec", "description"),
    [
        ("lognormal:4,15", "lognormal, median 4 s, p90 15 s"),
        (" LogNormal : 400 MS , 1.5s ", "lognormal, median 0.4 s, p90 1.5 s"),
        ("exponential:.5", "exponential, mean 0.5 s"),
        ("uniform:0,0", "0 s"),
    ],
)
def test_specs_parse(spec, description):
    assert parse_think(spec).description == description


@pytest.mark.parametrize("spec", ["times.csv", r"C:\runs\times.csv", "c:times", "runs/12:30.txt", "lognormal.csv"])
def test_paths_are_left_to_the_caller(spec):
    assert parse_think(spec) is None


@pytest.mark.parametrize(
    "spec", ["lognormal:4", "lognorm:4,15", "lognormal", "lognormal(4, 15)", "lognormal:15,4", "lognormal:4,nan"]
)
def test_near_misses_show_a_valid_example(spec):
    with pytest.raises(SetupError, match="lognormal:4,15"):
        parse_think(spec)


NUMBERS = st.lists(st.floats(0, 1e5).map(str) | st.floats().map(str) | st.text(max_size=3), max_size=3).map(",".join)


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.text() | st.builds("{}:{}".format, st.sampled_from(["uniform", "lognormal", "exponential", "exp"]), NUMBERS))
def test_any_text_parses_or_is_a_path_or_names_the_mistake(spec):
    try:
        think = parse_think(spec)
    except SetupError as error:
        assert repr(spec) in str(error)
        assert "\n" not in str(error)
    else:
        assert think is None or 0 <= think.draw(random.Random(0)) <= MAX_THINK_S * 1.000001
