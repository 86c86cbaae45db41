import pytest

from envusers.analysis.thresholds import parse_thresholds
from envusers.analysis.upper_bounds import undecided_thresholds, upper_bound_warnings
from envusers.core.histogram import Histogram
from envusers.core.tally import CallTally


def ops_with(held_back):
    """Of 100 steps, 80 took 10 ms and 20 took 500 ms."""
    return {
        "step": CallTally(Histogram([10] * 80 + [500] * 20), held_back=held_back),
        "reset": CallTally(Histogram([9])),
    }


@pytest.mark.parametrize(
    ("text", "held_back", "undecided"),
    [
        ("step.p95<100ms", 20, True),
        ("step.p99.9<100ms", 20, True),
        ("step.max<100ms", 20, True),
        ("step.mean<100ms", 20, True),
        ("step.p95>100ms", 20, True),
        ("episode.p95<100ms", 20, True),
        ("step.p95<1s", 20, False),
        ("step.p95<100ms", 2, False),
        ("step.p95<100ms", 0, False),
        ("step.p50<5ms", 20, False),
        ("reset.p95<5ms", 20, False),
        ("step.count>500", 20, False),
    ],
)
def test_a_threshold_is_undecided_only_if_held_back_calls_could_change_its_result(text, held_back, undecided):
    ops, thresholds = ops_with(held_back), parse_thresholds([text])
    described = {op: {"ms": calls.ms.statistics(), "count": calls.count} for op, calls in ops.items()}
    result = thresholds[0].judge({"ops": described, "episode": described["step"]}, ops)
    assert bool(list(undecided_thresholds(thresholds, [result], ops))) == undecided


@pytest.mark.parametrize(("held_back", "codes"), [(5, []), (6, ["latency_upper_bound"])])
def test_the_warning_needs_more_than_one_call_in_twenty(held_back, codes):
    assert [warning["code"] for warning in upper_bound_warnings(ops_with(held_back))] == codes
