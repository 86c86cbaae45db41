import os

import pytest

from envusers.core.errors import SetupError
from envusers.launch import limits


@pytest.fixture(autouse=True)
def machine(monkeypatch, tmp_path):
    """Pretend to have 8 cores, 20,000 open files, 28,232 ports and 3 GB free."""
    (tmp_path / "ports").write_text("32768\t60999\n")
    monkeypatch.setattr(limits, "_PORT_RANGE", tmp_path / "ports")
    monkeypatch.setattr(limits, "raise_file_limit", lambda: 20_000)
    monkeypatch.setattr(limits, "_free_bytes", lambda: 3e9)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8))


def test_a_load_that_cannot_fit_is_told_everything_that_is_short():
    limits.check_machine(100_000, 6, servers=1, source_addresses=4)
    limits.check_machine(100_000, 6, servers=4, source_addresses=0)
    with pytest.raises(SetupError, match=r"^one local address has 28,232 ports.*give 4 of"):
        limits.check_machine(100_000, 6, servers=1, source_addresses=3)
    with pytest.raises(SetupError, match=r"--processes 11; .*give 8 of.*; .*at least 4 GB of memory, and 3 GB is free"):
        limits.check_machine(200_000, 6, servers=1, source_addresses=0)


@pytest.mark.parametrize(("users", "expected"), [(1, 1), (2000, 1), (5000, 3), (50_000, 8), (100_000, 11), (None, 8)])
def test_processes_auto_follows_the_users_the_cores_and_the_file_limit(users, expected):
    assert limits.automatic_processes(users) == expected
