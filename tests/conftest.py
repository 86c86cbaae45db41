import gc
import os
import signal

import pytest
from hypothesis import settings
from running import Commands
from warm import divert_starts
from without_processes import pytest_addoption, pytest_collection_finish, pytest_runtest_makereport  # noqa: F401

from envusers.launch.warm import WarmProcess

# Hundreds of processes start, and each would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
divert_starts()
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


@pytest.fixture(scope="session")
def warm():
    with WarmProcess() as process:
        yield process
