"""Disturbs the server at a set moment, and meanwhile notes when it does not answer."""

import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from envusers.core.errors import SetupError
from envusers.core.secrets import log_scrubber
from envusers.core.text import one_line
from envusers.servers.commands import check_program, search_path, split_command
from envusers.servers.server import Server
from envusers.studies.drill.options import DrillOptions

LOG = "disrupt.log"

_POLL_S = 0.1
_ANSWER_S = 1.0
_MOST_LOG_BYTES = 2**24


class Disruption:
    """Times are Unix times. Raises SetupError if the server cannot be disturbed in the way that was asked."""

    def __init__(self, options: DrillOptions, server: Server, directory: Path) -> None:
        self.began_at: float | None = None
        self.ended_at: float | None = None
        self.unanswered_until: float | None = None
        """The end of the last request beside the load that got no answer."""
        self.answers = True
        self.error: str | None = None
        self._options, self._server, self._log = options, server, directory / LOG
        self._closing = threading.Event()
        self._threads: list[threading.Thread] = []
        self._act: Callable[[], None]
        if options.disrupt_command:
            try:
                check_program(words := split_command(options.disrupt_command))
            except ValueError as error:
                raise SetupError(f"--disrupt-command: {error}") from None
            self.what, self._act = "--disrupt-command was run", lambda: self._run(words)
        elif server.is_owned:
            done = {"kill": "killed and started again", "restart": "restarted", "pause": "paused for {:g} s"}
            name = server.targets[0].name
            self.what = f"{name} was {done[str(options.disrupt)].format(options.pause_time)}"
            self._act = self._disturb_replica
        else:
            raise SetupError(
                f"--disrupt {options.disrupt} touches only a server that envusers has started: give --server-command "
                "in place of --host, or give your own --disrupt-command"
            )

    def begin_in(self, delay_s: float) -> None:
        self._threads = [threading.Thread(target=each, args=(delay_s,), daemon=True) for each in (self._do, self._ask)]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._closing.set()
        for replica in self._server.replicas:
            if replica.owned and self.began_at and not self.ended_at:
                replica.owned.ask_to_stop()  # This ends the wait for a start.
        for thread in self._threads:
            thread.join()

    def _do(self, delay_s: float) -> None:
        if not self._closing.wait(delay_s):
            self.began_at = time.time()
            try:
                self._act()
            except (SetupError, OSError) as error:
                self.error = str(error)
            self.ended_at = time.time()

    def _ask(self, delay_s: float) -> None:
        self._closing.wait(delay_s)
        while not self._closing.wait(_POLL_S):
            self.answers = self._server.answers(_ANSWER_S)
            if not self.answers:
                self.unanswered_until = time.time()

    def _disturb_replica(self) -> None:
        replica = self._server.replicas[0].owned
        assert replica is not None
        if self._options.disrupt == "pause":
            replica.pause()
            self._closing.wait(self._options.pause_time)
            replica.resume()
            self.unanswered_until = time.time()
            return
        if self._options.disrupt == "kill":
            replica.kill()
        replica.stop()
        if not self._closing.is_set():
            replica.restart()

    def _run(self, words: list[str]) -> None:
        """What the command leaves running, such as a server that it has started, is left alone once it has ended."""
        with tempfile.TemporaryFile() as output:
            process = subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**os.environ, "PATH": search_path()},
                start_new_session=True,
            )
            while process.poll() is None:
                if self._closing.wait(_POLL_S / 5):
                    with suppress(OSError):
                        os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
            raw = os.pread(output.fileno(), _MOST_LOG_BYTES, 0)
        secrets = [secret for target in self._server.targets for secret in target.secrets]
        text = log_scrubber(None, secrets, os.environ)(raw.decode(errors="replace"))
        with suppress(OSError):
            self._log.write_text(text, "utf-8")
        if process.returncode and not self._closing.is_set():
            last = one_line((text.strip().splitlines() or ["no output"])[-1], 300)
            self.error = f"--disrupt-command exited with {process.returncode} ({last})"
