import pytest

from envusers.analysis.python_env import Sightings, env_findings
from envusers.core.histogram import Histogram


@pytest.mark.parametrize(
    ("seen", "wait_ms", "codes"),
    [
        ([], 5, []),
        ([], 80, ["env_calls_wait"]),
        ([("env_blocks_loop", "a.py:1", 2, 9.0)], 5, []),
        ([("env_blocks_loop", "a.py:1", 3, 0.06)], 5, []),
        ([("env_blocks_loop", "a.py:1", 30, 3.0)], 80, ["env_blocks_loop"]),
        ([("env_shares_random", "a.py:1", 1, 0.0)], 80, ["env_shares_random", "env_calls_wait"]),
    ],
)
def test_only_what_repeats_and_matters_is_a_finding(seen, wait_ms, codes):
    sightings = Sightings()
    for each in seen:
        sightings.add(*each)
    measures = {"step_in_env_ms": Histogram([30.0] * 100), "step_wait_ms": Histogram([float(wait_ms)] * 100)}
    assert [each["code"] for each in env_findings(sightings, measures)] == codes


def test_the_place_that_lost_the_most_time_is_named():
    sightings = Sightings()
    for each in (("often.py:1", 50, 1.0), ("long.py:2", 2, 4.0), ("long.py:2", 2, 4.0)):
        sightings.add("env_holds_gil", *each)
    [found] = env_findings(sightings, {})
    assert found["data"] == {"count": 54, "place": "long.py:2"}
