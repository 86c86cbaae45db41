"""The option --without-processes, which `make test-unit` gives. A test is skipped at the moment it starts a process."""

import sys

import pytest

_STARTS = {"subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.spawn", "os.system"}


def pytest_addoption(parser):
    parser.addoption("--without-processes", action="store_true", help="skip every test that starts a process")


def pytest_collection_finish(session):
    if session.config.getoption("without_processes"):
        sys.addaudithook(_skip_at_a_start)


def _skip_at_a_start(event, _):
    if event in _STARTS:
        pytest.skip("it starts a process")
