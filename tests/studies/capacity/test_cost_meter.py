from types import SimpleNamespace

import pytest

from envusers.servers.sample import TreeSample
from envusers.studies.capacity import cost_meter
from envusers.studies.capacity.cost import CostReadings


@pytest.mark.parametrize(
    ("totals_s", "idle_s"),
    [([0, 0], 0), ([0, 5, 5, 6, 6, 6], 0), ([0, 5, 5, 7, 7, 10], 2)],
    ids=["idle at once", "still starting", "never idle"],
)
def test_the_idle_cpu_use_is_the_lowest_of_a_few_readings(monkeypatch, totals_s, idle_s):
    monkeypatch.setattr(cost_meter, "_IDLE_S", 0)
    samples = iter(TreeSample(rss_bytes=1, cpu_s=total_s) for total_s in [0, *totals_s])
    readings = CostReadings()
    cost_meter.CostMeter(
        SimpleNamespace(sample=lambda fresh: next(samples), sources=SimpleNamespace(interval_s=0)), readings
    ).measure_idle()
    assert (readings.idle.cpu_s, list(samples)) == (idle_s, [])
