"""The option --without-processes, which `make test-unit` gives. A test is skipped at the moment it starts a process."""

import sys
import threading

import pytest

_STARTS = {"subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.spawn", "os.system"}
_REASON = "it starts a process"
_refused = []


def pytest_addoption(parser):
    parser.addoption("--without-processes", action="store_true", help="skip every test that starts a process")


def pytest_collection_finish(session):
    if session.config.getoption("without_processes"):
        sys.addaudithook(_skip_at_a_start)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A library may catch the skip and raise an error of its own, as Playwright does."""
    report = yield
    if _refused and report.failed:
        report.outcome, report.longrepr = "skipped", (str(item.path), 0, _REASON)
    _refused.clear()
    return report


def _skip_at_a_start(event, _):
    # Only the test's own thread can skip it. Refusing a server's thread would make the test wait for its timeout.
    if event in _STARTS and threading.current_thread() is threading.main_thread():
        _refused.append(event)
        pytest.skip(_REASON)
