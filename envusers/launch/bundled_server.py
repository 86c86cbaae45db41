"""Runs the bundled server for runs that have no host."""

import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence

from envusers.core.errors import SetupError
from envusers.core.text import one_line
from envusers.transport.clock import at_most

_COMMAND = (sys.executable, "-P", "-m", "envusers.server_fixture")
_READY = "listening on "
_START_TIMEOUT_S = 120
_STOP_TIMEOUT_S = 15


def server_arguments(
    class_name: str, of_protocol: Sequence[str] | None, sizing: Sequence[str], of_class: str | None, given: str | None
) -> list[str]:
    """Return the server's options for a user class. Later ones override earlier ones. Raises SetupError."""
    if of_protocol is None and not of_class:
        raise SetupError(f"{class_name} has no bundled server: give --host")
    return [*(of_protocol or ()), *sizing, *_split(of_class), *_split(given)]


def _split(text: str | None) -> list[str]:
    try:
        return shlex.split(text or "")
    except ValueError as error:
        raise SetupError(f"--fixture {text!r}: {str(error).lower()}") from None


class BundledServer:
    """The server exits when its standard input closes, so it cannot outlive this process, even after a SIGKILL."""

    def __init__(self, arguments: Sequence[str]) -> None:
        command = [*_COMMAND, "--port", "0", *arguments, "--exit-with-stdin"]
        with tempfile.TemporaryFile() as errors:
            # The new process session keeps a Ctrl-C from stopping it while the users close their sessions.
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, start_new_session=True
            )
            assert self._process.stdout is not None
            line = ""
            try:
                with at_most(_START_TIMEOUT_S):
                    line = self._process.stdout.readline().decode()
            finally:
                if not line.startswith(_READY):
                    self.stop()
            if not line.startswith(_READY):
                errors.seek(0)
                said = (errors.read().strip().splitlines() or [b"it gave no reason"])[-1]
                hint = "" if sys.platform == "win32" else "; check --fixture"
                raise SetupError(f"the bundled server did not start{hint}: {one_line(said)}")
        self.url = line.removeprefix(_READY).strip()
        self.pid = self._process.pid

    def stop(self) -> None:
        for pipe in (self._process.stdin, self._process.stdout):
            assert pipe is not None
            pipe.close()
        try:
            self._process.wait(_STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


class BundledServers:
    """This holds the servers of one run. There is one for each set of arguments."""

    def __init__(self) -> None:
        self._running: dict[tuple[str, ...], BundledServer] = {}

    def get(self, arguments: Sequence[str]) -> BundledServer:
        key = tuple(arguments)
        if key not in self._running:
            self._running[key] = BundledServer(arguments)
        return self._running[key]

    def stop(self) -> None:
        while self._running:
            self._running.popitem()[1].stop()
