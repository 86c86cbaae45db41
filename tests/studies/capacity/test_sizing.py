from dataclasses import replace

import pytest

from envusers.servers.sample import TreeSample
from envusers.studies.capacity.cost import CostReadings, CpuUse, OpenSessions, describe_cost, session_cost
from envusers.studies.capacity.replicas import SizingFacts, replicas_for, size_replica

MB, GB = 10**6, 10**9
MACHINE = TreeSample(rss_bytes=200 * MB, system_available_bytes=64 * GB, cores=16)
READINGS = CostReadings(
    at_rest=MACHINE,
    open_sessions=[OpenSessions(n, (200 + 72 * n) * MB) for n in (0, 16, 32, 64, 128)],
    idle=CpuUse(0, 1, 10),
    trials=[CpuUse(16, 99, 5), CpuUse(64, 64 * 1.2 + 1, 10), CpuUse(128, 128 * 1.2 + 2, 20)],
)


def sizing(readings=READINGS, target=10_000, **changes):
    given = {"held": 128, "limit": None, "declared_cap": None, "resets": None, "deadline_s": 600}
    given |= {"turns": 10, "think_s": 100, "trial_think_s": 100, "alone_s": 2, **changes}
    return size_replica(SizingFacts(cost=session_cost(readings), readings=readings, **given), target)


def test_the_cost_leaves_out_the_fixed_memory_and_the_idle_cpu():
    cost = session_cost(READINGS)
    assert (cost["memory_bytes"], cost["fixed_memory_bytes"]) == (72 * MB, 200 * MB)
    assert (cost["cpu_s"], cost["idle_cores"]) == pytest.approx((1.2, 0.1))
    assert 71 * MB < cost["memory_interval_bytes"][0] < 72 * MB < cost["memory_interval_bytes"][1] < 73 * MB
    assert 1.19 < cost["cpu_interval_s"][0] < 1.2 < cost["cpu_interval_s"][1] < 1.21


def test_memory_that_is_loaded_on_first_use_widens_the_interval_and_leaves_the_estimate():
    points = [OpenSessions(0, 50 * MB), *(OpenSessions(n, (690 + 10 * n) * MB) for n in (16, 32, 64))]
    cost = session_cost(CostReadings(open_sessions=points))
    assert (cost["memory_bytes"], cost["fixed_memory_bytes"]) == (10 * MB, 690 * MB)
    assert cost["memory_interval_bytes"][1] > 20 * MB


def test_memory_that_does_not_move_is_not_called_free():
    readings = CostReadings(open_sessions=[OpenSessions(0, GB), OpenSessions(10, GB - MB)])
    [sentence] = describe_cost(session_cost(readings), readings, 3)
    assert "under 100 kB" in sentence and "earlier load" in sentence


def test_a_size_that_only_passed_gives_no_replicas():
    unseen = CostReadings(unseen_because="it is remote")
    assert set(session_cost(unseen).values()) == {None}
    assert sizing(unseen, declared_cap=500, resets={"per_second": 9, "at_least": False}) is None
    assert replicas_for(10_000, None) is None


SLOW_RESETS = {"per_second": 2, "at_least": False}
BUSY_RESETS = {"per_second": 12, "at_least": False}
WITH_RESET_CPU = replace(READINGS, resets=CpuUse(100, 101, 10))
IN_A_CGROUP = replace(READINGS, at_rest=replace(MACHINE, memory_limit_bytes=4 * GB, cpu_limit_cores=2))
FEW_DESCRIPTORS = replace(READINGS, open_sessions=[OpenSessions(0, GB, 0.05), OpenSessions(128, 2 * GB, 0.55)])


@pytest.mark.parametrize(
    ("changes", "bound_by", "sessions"),
    [
        ({}, "memory", (0.8 * 64_200 - 200) / 72),
        ({"memory_bytes": 16 * GB}, "memory", (0.8 * 16_000 - 200) / 72),
        ({"readings": IN_A_CGROUP}, "memory", (0.8 * 4000 - 200) / 72),
        ({"readings": IN_A_CGROUP, "memory_bytes": 64 * GB, "think_s": 10}, "cpu", (0.8 * 2 - 0.1) * 102 / 1.2),
        ({"cores": 4, "think_s": 4}, "cpu", (0.8 * 4 - 0.1) * 42 / 1.2),
        ({"readings": replace(READINGS, most_cores=1), "cores": 32, "think_s": 10}, "cpu", 0.7 * 102 / 1.2),
        ({"limit": "session_cap"}, "measured_limit", 128),
        ({"limit": "session_cap", "think_s": 0}, "measured_limit", 128),
        ({"think_s": 0}, "cpu", 21),
        ({"limit": "worker_pool", "cores": 64}, "measured_limit", 0.8 * 128),
        ({"limit": "cpu", "cores": 32}, "measured_limit", 0.8 * 256),
        ({"limit": "worker_pool", "trial_think_s": 49.9}, "measured_limit", 0.8 * 256),
        ({"limit": "session_cap", "trial_think_s": 1}, "measured_limit", 128),
        ({"limit": "memory"}, "measured_limit", 0.8 * 128),
        ({"limit": "memory", "memory_bytes": 32 * GB}, "memory", (0.8 * 32_000 - 200) / 72),
        ({"declared_cap": 300}, "session_cap", 300),
        ({"readings": FEW_DESCRIPTORS}, "descriptors", 192),
        ({"resets": SLOW_RESETS, "deadline_s": 60}, "reset_burst", 0.8 * 2 * 60),
        ({"resets": {**SLOW_RESETS, "at_least": True}, "memory_bytes": 16 * GB}, "memory", 175),
        ({"readings": WITH_RESET_CPU, "resets": SLOW_RESETS, "cores": 32, "deadline_s": 60}, "reset_burst", 96),
        ({"readings": WITH_RESET_CPU, "resets": BUSY_RESETS, "cores": 8, "deadline_s": 60}, "reset_burst", 288),
        ({"cores": 3, "deadline_s": 10}, "reset_burst", 0.8 * 3 / 1.2 * 10),
    ],
)
def test_a_replica_is_sized_by_what_binds_first(changes, bound_by, sessions):
    found = sizing(**changes)
    assert found["bound_by"] == bound_by
    assert 0.99 * sessions - 1 <= found["sessions_per_replica"] <= sessions + 1e-6
    assert found["extrapolated"] == (sessions > 128) == any("extrapolated" in each for each in found["sentences"])
    assert (replicas := replicas_for(10_000, found)) * found["sessions_per_replica"] >= 10_000
    assert f"needs {replicas:,} replicas" in found["sentences"][1]


def test_a_replica_too_small_for_one_session_is_said_to_be():
    found = sizing(memory_bytes=300 * MB)
    assert replicas_for(10, found) is None
    assert found["sentences"][0].startswith("Not even one session fits")


@pytest.mark.parametrize("changes", [{}, {"limit": "worker_pool", "trial_think_s": 1}])
@pytest.mark.parametrize(("target", "replicas"), [(100, 1), (10_000, None)])
def test_nothing_is_extrapolated_past_a_cap_that_may_exist(target, replicas, changes):
    found = sizing(most_admitted=128, target=target, **changes)
    assert (found["sessions_per_replica"], found["extrapolated"]) == (128, False)
    assert replicas_for(target, found) == replicas


@pytest.mark.parametrize("most_admitted", [128, float("inf")], ids=["a cap is possible", "the cap is known"])
@pytest.mark.parametrize(("trial_think_s", "names_think_times"), [(100, False), (0.35, True)])
def test_the_advised_trial_has_the_think_times_that_the_figure_assumes(most_admitted, trial_think_s, names_think_times):
    sentences = sizing(trial_think_s=trial_think_s, most_admitted=most_admitted)["sentences"]
    [advice] = [each for each in sentences if "--max-users" in each]
    assert ("--think-min and --think-max" in advice) == names_think_times
