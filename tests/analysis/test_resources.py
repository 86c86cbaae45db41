from itertools import accumulate

import pytest

from envusers.analysis.resources import machine_findings, spike_findings


@pytest.mark.parametrize(
    ("machine", "generator", "waited", "found"),
    [(100, 5, 0.7, True), (60, 5, 0.7, False), (100, 170, 0.7, False), (100, 5, 0.02, False)],
    ids=["crowded", "cores are free", "our own load", "a server that needs little"],
)
def test_a_busy_machine_counts_only_if_others_made_the_server_wait(machine, generator, waited, found):
    server = {"system_cpu_percent": machine, "cpu_percent": 25, "cores": 2}
    rows = [
        {
            "t_s": t,
            "server": {**server, "cpu_s": t / 4, "cpu_waited_s": t * waited},
            "generator": {"cpu_percent": [generator]},
        }
        for t in range(10)
    ]
    assert bool(list(machine_findings(rows))) == found


def spikes(rises_mb, *, stays=False, started=lambda second: 0):
    rows = [
        {
            "t_s": second,
            "in_flight": 1,
            "episodes": {"started": started(second)},
            "ops": {"tool_call": {"count": 20, "max": 300.0}},
            "tools": {"render": {"count": 20, "max": 300.0}},
            "server": {"rss_risen_bytes": risen * 1e6, "rss_bytes": (80 + risen * stays) * 1e6},
        }
        for second, risen in enumerate(accumulate(rises_mb))
    ]
    return [each["message"] for each in spike_findings(rows)]


@pytest.mark.parametrize("stays", [False, True])
def test_a_rare_large_allocation_is_a_spike(stays):
    [message] = spikes([1] * 12 + [400] + [1] * 5, stays=stays)
    assert "400 MB" in message and "render" in message


def test_a_warm_up_new_sessions_and_calls_that_all_allocate_are_no_spike():
    assert spikes([0, 400] + [1] * 15, stays=True) == []
    assert spikes([1] * 12 + [400] + [1] * 5, stays=True, started=lambda second: 64 * (second >= 12)) == []
    assert spikes([150] * 15) == []
