import os
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress

import pytest


@pytest.fixture
def start():
    """Run Python source in a process group that ends with the test, and wait for its first line, kept as ``ready``."""
    started = []

    def start(source, *arguments, launcher=(), **options):
        process = subprocess.Popen(
            [*launcher, sys.executable, "-u", "-c", textwrap.dedent(source), *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            bufsize=1,
            start_new_session=True,
            **options,
        )
        started.append(process)
        process.ready = process.stdout.readline().strip()
        return process

    yield start
    for process in started:
        with process, suppress(ProcessLookupError):
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
