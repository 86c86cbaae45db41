"""The cgroups here are folders that the tests make up. No real cgroup is changed."""

import os
from pathlib import Path

import pytest

from envusers.analysis.server import ServerTotals, likely_causes, server_warnings
from envusers.servers import tree
from envusers.servers.cgroups import Cgroup
from envusers.servers.sample import TreeSample

GB = 10**9
V1_UNLIMITED = 9223372036854771712


class Machine:
    def __init__(self, folder):
        self.folder = folder

    def write(self, files):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(f"{text}\n")

    def cgroup(self, groups, *mounts):
        """Each mount is the group at its top, its folder, and its controllers, which are None for version 2."""
        lines = [
            f"30 20 0:25 {top} {self.folder / name} rw shared:4 - "
            + (f"cgroup cgroup rw,{controllers}" if controllers else "cgroup2 cgroup2 rw")
            for top, name, controllers in mounts
        ]
        self.write({"proc/7/cgroup": groups, "proc/self/mountinfo": "\n".join(lines)})
        return Cgroup(7, self.folder / "proc")

    def version_2(self):
        self.write(
            {
                "v2/pod/memory.max": 2 * GB,
                "v2/pod/memory.current": 1_500_000_000,
                "v2/pod/memory.stat": "anon 1\ninactive_file 400000000\nactive_file 100000000",
                "v2/pod/cpu.max": "50000 100000",
                "v2/pod/env/memory.max": "max",
                "v2/pod/env/memory.current": GB,
                "v2/pod/env/cpu.max": "max 100000",
                "v2/pod/env/pids.max": 200,
                "v2/pod/env/pids.current": 50,
            }
        )
        self.count_2(periods=1000, throttled=500, throttled_s=40, kills=3)
        return self.cgroup("0::/pod/env", ("/", "v2", None)), self.count_2

    def count_2(self, periods, throttled, throttled_s, kills):
        stat = f"nr_periods {periods}\nnr_throttled {throttled}\nthrottled_usec {throttled_s * 10**6}"
        events = f"oom 9\noom_kill {kills}"
        self.write({"v2/pod/cpu.stat": stat, "v2/pod/env/memory.events": events, "v2/pod/memory.events": events})

    def version_1(self):
        self.write(
            {
                "memory/pod/memory.limit_in_bytes": 2 * GB,
                "memory/pod/memory.usage_in_bytes": 1_500_000_000,
                "memory/pod/memory.stat": "inactive_file 0\ntotal_inactive_file 500000000",
                "memory/pod/env/memory.limit_in_bytes": V1_UNLIMITED,
                "memory/pod/env/memory.usage_in_bytes": GB,
                "cpu/pod/cpu.cfs_quota_us": 50000,
                "cpu/pod/cpu.cfs_period_us": 100000,
                "cpu/pod/env/cpu.cfs_quota_us": -1,
                "cpu/pod/env/cpu.cfs_period_us": 100000,
                "pids/pod/env/pids.max": 200,
                "pids/pod/env/pids.current": 50,
            }
        )
        self.count_1(periods=1000, throttled=500, throttled_s=40, kills=3)
        groups = "5:pids:/pod/env\n4:memory:/pod/env\n2:cpu,cpuacct:/pod/env\n0::/"
        mounts = [("/", "unified", None), ("/", "memory", "memory"), ("/", "cpu", "cpu,cpuacct"), ("/", "pids", "pids")]
        return self.cgroup(groups, *mounts), self.count_1

    def count_1(self, periods, throttled, throttled_s, kills):
        stat = f"nr_periods {periods}\nnr_throttled {throttled}\nthrottled_time {throttled_s * 10**9}"
        self.write({"cpu/pod/cpu.stat": stat, "memory/pod/env/memory.oom_control": f"under_oom 0\noom_kill {kills}"})


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.mark.parametrize("version", [Machine.version_1, Machine.version_2])
def test_an_ancestors_limits_apply_and_only_new_events_count(machine, version):
    group, count = version(machine)
    assert group.read() == {
        "memory_limit_bytes": 2 * GB,
        "memory_spare_bytes": GB,
        "memory_used_ratio": 0.5,
        "oom_kills": 0,
        "cpu_limit_cores": 0.5,
        "cpu_throttled_ratio": 0,
        "cpu_throttled_s": 0,
        "tasks_used_ratio": 0.25,
        "tasks_refused": None,
    }
    count(periods=1010, throttled=508, throttled_s=42, kills=4)
    later = group.read()
    assert (later["oom_kills"], later["cpu_throttled_ratio"], later["cpu_throttled_s"]) == (1, 0.8, 2)


@pytest.mark.parametrize("version", [Machine.version_1, Machine.version_2])
def test_throttling_and_a_kill_reach_the_warnings_in_the_form_that_an_agent_sends(machine, version, start, monkeypatch):
    group, count = version(machine)
    monkeypatch.setattr(tree, "Cgroup", lambda pid: group)
    monkeypatch.setattr(tree, "_SHORTEST_INTERVAL_S", 0)
    server, totals = start("print(); input()"), ServerTotals()
    sampler = tree.TreeSampler([server.pid])

    def codes_after_a_sample():
        totals.add(TreeSample.from_json(sampler.sample().to_json()).figures())
        return [each["code"] for each in server_warnings(totals.summarise())]

    assert codes_after_a_sample() == []
    server.kill()
    server.wait()
    count(periods=1010, throttled=508, throttled_s=42, kills=4)
    assert codes_after_a_sample() == ["server_oom_kill", "server_throttled"]
    assert likely_causes(totals.summarise()) == [
        "A likely cause is an OOM kill or CPU throttling in the server's cgroup."
    ]


def test_a_kill_that_removes_the_group_is_seen_in_its_parent_and_later_ones_are_not(machine):
    group, _ = machine.version_2()
    group.read()
    (machine.folder / "v2/pod/env/memory.events").unlink()
    for kills in (4, 9):
        machine.write({"v2/pod/memory.events": f"oom_kill {kills}"})
        assert group.read()["oom_kills"] == 1


def test_a_container_that_sees_only_its_own_group_finds_a_hidden_ancestors_limit(machine):
    files = {"limit_in_bytes": V1_UNLIMITED, "usage_in_bytes": 5, "stat": f"hierarchical_memory_limit {GB}"}
    machine.write({f"memory/memory.{name}": text for name, text in files.items()})
    group = machine.cgroup("4:memory:/docker/abc", ("/docker/abc", "memory", "memory"))
    assert group.read()["memory_limit_bytes"] == GB


@pytest.mark.parametrize("groups", ["", "0::/../other", "0::/gone", "4:memory:/elsewhere"])
def test_a_group_that_cannot_be_seen_has_no_figures(machine, groups):
    machine.write({"other/memory.max": GB, "other/memory.current": 1})
    assert set(machine.cgroup(groups, ("/", "v2", None)).read().values()) == {None}


def test_this_process_is_in_the_group_that_is_found_for_it():
    if not (folders := [each[0] for each in Cgroup(os.getpid()).folders if each]):
        pytest.skip("no cgroup is mounted")
    for folder in folders:
        assert str(os.getpid()) in Path(folder, "cgroup.procs").read_text().split()
