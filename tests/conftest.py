import contextlib
import gc
import os
import signal

import pytest
from hypothesis import settings
from running import WARM, Commands
from without_processes import pytest_addoption, pytest_collection_finish, pytest_runtest_makereport  # noqa: F401

# Hundreds of processes start, and each would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Under nohup or in the background, children would inherit these as ignored. They do not inherit a handler.
for number in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)
# At the default threshold, an eighth of the time of the tests without processes goes on collections.
gc.set_threshold(50_000)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture
def cli(tmp_path):
    commands = Commands(tmp_path)
    yield commands
    commands.close()


@pytest.fixture(scope="session", autouse=True)
def warm():
    with WARM:
        yield WARM


@pytest.fixture(autouse=True)
def shared_warm_process(monkeypatch):
    """Studies and suites that are played in the test's process use its warm process, and not one each."""
    for module in ("envusers.studies.base", "envusers.suite.experiments", "envusers.suite.runner"):
        monkeypatch.setattr(f"{module}.WarmProcess", lambda: contextlib.nullcontext(WARM))
