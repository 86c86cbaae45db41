import json
import time

import pytest

from envusers.servers import metrics_page, prometheus
from envusers.servers.metrics_page import MetricsPage
from envusers.servers.prometheus import Containers
from envusers.servers.sample import MonitorError

NOW = 1_800_000_000


@pytest.fixture
def series(monkeypatch):
    """The series of a Prometheus server whose clock differs from ours."""
    stored = []

    def get(address, *_):
        result = [NOW, str(NOW)] if "time" in address.query.partition("%")[0] else stored
        return 200, json.dumps({"data": {"result": result}}).encode()

    monkeypatch.setattr(prometheus, "get", get)
    return stored


def add(series, metric, values, *, age_s=1, **labels):
    points = [[NOW - age_s - 15 * back, str(value)] for back, value in enumerate(reversed(values))][::-1]
    series.append({"metric": {"__name__": f"container_{metric}", **labels}, "values": points})


def test_a_pod_is_the_sum_of_its_live_containers_each_counted_once(series):
    env = {"pod": "a", "container": "env", "id": "new"}
    add(series, "memory_rss", [900, 900], age_s=40, **env | {"id": "before the restart"})
    add(series, "memory_rss", [90, 100], job="one", **env)
    add(series, "memory_rss", [90, 100], job="two", **env)
    add(series, "memory_working_set_bytes", [400, 400], **env)
    add(series, "spec_memory_limit_bytes", [1000], **env)
    for core in "01":
        add(series, "cpu_usage_seconds_total", [0, 7.5], cpu=core, **env)
    add(series, "memory_rss", [999, 999], pod="a", container="POD")
    add(series, "memory_rss", [999, 999], pod="a")
    add(series, "memory_rss", [999, 999], age_s=200, pod="of an earlier rollout", container="env")
    source = Containers("prometheus:9090", 'namespace="rl"', None)
    sample = source(False)
    assert [each[:2] for each in sample.replicas] == [("a", 100)] and source.interval_s == 15
    assert (sample.cpu_percent, sample.memory_spare_bytes, sample.threads) == (100, 600, None)
    assert sample.age_s == pytest.approx(1, abs=0.5)


def test_stale_series_give_no_figures(series, monkeypatch):
    add(series, "memory_rss", [1, 1], pod="a", container="env")
    add(series, "memory_rss", [2, 2], pod="b", container="env", age_s=30)
    source, clock = Containers("prometheus:9090", 'namespace="rl"', None), time.time
    assert source(False).memory_bytes == 3
    monkeypatch.setattr(time, "time", lambda: clock() + 30)
    assert source(False).replicas[1] == ("b", None, None)
    monkeypatch.setattr(time, "time", lambda: clock() + 100)
    with pytest.raises(MonitorError, match="101 s old"):
        source(False)


@pytest.mark.parametrize(
    ("status", "body", "of_page", "of_server"),
    [
        (404, b"", "HTTP 404", "HTTP 404"),
        (200, b"<html>\xff", "no process_resident_memory_bytes", "not that of a Prometheus server"),
        (200, b"process_resident_memory_bytes NaN", "no process_resident_memory_bytes", "give --server-metrics"),
        (200, b"process_resident_memory_bytes lots", "not in the Prometheus text format", "not that of"),
        (400, b"[]", "HTTP 400", "HTTP 400"),
        (401, b"", "HTTP 401", prometheus.TOKEN_VARIABLE),
    ],
)
def test_other_answers_are_explained(monkeypatch, status, body, of_page, of_server):
    for module in (metrics_page, prometheus):
        monkeypatch.setattr(module, "get", lambda *_: (status, body))
    with pytest.raises(MonitorError, match=of_page):
        MetricsPage("env:8000", {}, None)
    with pytest.raises(MonitorError, match=of_server):
        Containers("env:8000", 'a="b"', None)


def test_a_page_gets_the_users_headers_only_at_the_server_under_test(monkeypatch):
    sent = {}

    def get(address, headers, _):
        sent[address.geturl()] = "Authorization" in headers
        return 200, b"process_resident_memory_bytes 1.5e+08\r\nprocess_open_fds 5\nprocess_max_fds 10"

    monkeypatch.setattr(metrics_page, "get", get)
    for url in ("env:8000", "http://other:8000/stats"):
        sample = MetricsPage(url, {"http://env:8000": {"Authorization": "x"}}, None)(False)
    assert sent == {"http://env:8000/metrics": True, "http://other:8000/stats": False}
    assert (sample.rss_bytes, sample.descriptors_used_ratio, sample.cpu_s) == (150e6, 0.5, None)
