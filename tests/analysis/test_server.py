import pytest

from envusers.analysis.server import ServerTotals, likely_causes, server_warnings


def summary_of(*samples, watched=()):
    totals = ServerTotals(watched=list(watched))
    for sample in samples:
        totals.add(sample)
    return totals.summarise()


@pytest.mark.parametrize(
    ("harmless", "harmful", "code"),
    [
        ({"descriptors_used_ratio": 0.8}, {"descriptors_used_ratio": 0.9}, "server_near_limit"),
        ({"memory_used_ratio": 0.8}, {"memory_used_ratio": 0.95}, "server_near_limit"),
        ({"tasks_used_ratio": 0.8}, {"tasks_used_ratio": 0.95}, "server_near_limit"),
        ({"tasks_refused": 5}, {"tasks_refused": 6}, "server_near_limit"),
        ({"zombies": 500, "unreaped": 3}, {"unreaped": 10}, "server_zombies"),
        ({"oom_kills": 2}, {"oom_kills": 3, "memory_used_ratio": 1}, "server_oom_kill"),
        (
            {"cpu_limit_cores": 2, "cpu_throttled_ratio": 0.9, "cpu_throttled_s": 7},
            {"cpu_throttled_s": 8},
            "server_throttled",
        ),
    ],
)
def test_a_limit_gives_one_warning_and_only_when_it_is_near(harmless, harmful, code):
    assert list(server_warnings(summary_of(harmless))) == likely_causes(summary_of(harmless)) == []
    assert [each["code"] for each in server_warnings(summary_of(harmless, harmful))] == [code]


def test_a_proxy_is_named():
    [found] = server_warnings(summary_of(watched=[{"name": "nginx", "pid": 12, "proxy": True}]))
    assert found["code"] == "proxy_watched"
    assert "nginx (pid 12)" in found["message"]


def test_cpu_time_adds_up_over_a_restart_and_a_gap():
    assert summary_of(*({"cpu_s": seconds} for seconds in (100, 103, None, 104, 1, 3)))["cpu_s"] == 6
