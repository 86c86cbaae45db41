import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envusers.core.histogram import Histogram

LATENCIES = st.lists(st.floats(0.01, 1e7), min_size=1, max_size=200)


@given(LATENCIES, st.floats(0.1, 100))
def test_percentiles_are_within_one_percent_from_ten_microseconds_up(values, percent):
    exact = sorted(values)[max(1, math.ceil(len(values) * percent / 100 - 1e-9)) - 1]
    assert Histogram(values).percentile(percent) == pytest.approx(exact, rel=0.01)


@given(st.lists(st.lists(st.floats(0, 1e7), max_size=50), max_size=6))
def test_merged_histograms_equal_a_single_one_also_after_travelling_as_json(parts):
    merged, single = Histogram(), Histogram([value for part in parts for value in part])
    for part in parts:
        merged.merge(Histogram.load(json.loads(json.dumps(Histogram(part).dump()))))
    assert (merged.buckets, merged.count) == (single.buckets, single.count)
    assert merged.statistics() == pytest.approx(single.statistics())


def test_no_data_is_none_and_never_zero():
    assert set(Histogram().statistics().values()) == {None}
