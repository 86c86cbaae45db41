"""A replica that envusers has started, and so may stop and disturb."""

import json
import math
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from envusers.core.errors import SetupError
from envusers.core.text import one_line
from envusers.servers.commands import PORT, Command, search_path
from envusers.transport.address import parse_address

_POLL_S = 0.05
_QUIET_S = 0.25
_LONGEST_SETTLING_S = 20.0


def accepts(url: str) -> bool:
    address = parse_address(url)
    try:
        socket.create_connection((address.hostname, address.port), timeout=1).close()
    except OSError:
        return False
    return True


class OwnedReplica:
    """Runs under a keeper, which ends its whole tree even if envusers is killed. Methods raise SetupError.

    `answers` says whether the server at a URL is ready. `timeout_s` is how long a start may take.
    """

    def __init__(
        self, command: Command, port: int, secrets: Sequence[str], timeout_s: float, answers: Callable[[str], bool]
    ) -> None:
        self.url = (command.host or "").replace(PORT, str(port))
        self.pid = 0
        """The command's process. A restart changes it."""
        self._command, self._port = command, port
        self._timeout_s, self._answers = timeout_s, answers
        self._logging: dict[str, object] = {"log": None, "sent": None, "secrets": list(secrets)}
        self._keeper: subprocess.Popen[bytes] | None = None
        self._news: dict[str, Any] = {}

    @property
    def running(self) -> bool:
        return self._keeper is not None and self._keeper.poll() is None

    def start(self) -> None:
        """Start the command without waiting for it."""
        if sys.platform == "win32":
            raise SetupError(f"starting {self._command.title} needs a POSIX system: start it yourself, and give --host")
        if self.url and accepts(self.url):
            raise SetupError(
                f"something else already listens at {parse_address(self.url)}: stop it, or use {PORT} in the command"
            )
        self._channel, theirs = socket.socketpair()
        theirs.setblocking(True)
        with theirs:
            # In a session of its own, a Ctrl-C does not stop the server while the users close their sessions.
            self._keeper = subprocess.Popen(
                [sys.executable, "-P", "-m", "envusers.servers.keeper"],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.DEVNULL,
                env={**os.environ, "PATH": search_path(), "PYTHONUNBUFFERED": "1", **dict(self._command.variables)},
                start_new_session=True,
            )
        self._news, self._unread, self._deadline = {}, b"", time.monotonic() + self._timeout_s
        words = [word.replace(PORT, str(self._port)) for word in self._command.words]
        self._order({"command": words, **self._logging})

    def keep_log(self, path: Path | None, sent: object) -> None:
        """Write the output so far, and all that follows, to this file. What is private in `sent` is left out."""
        self._logging.update(log=path and path.absolute(), sent=sent)
        if self._keeper is not None:
            self._order(self._logging)

    def wait_until_ready(self) -> None:
        while not self._is_ready():
            if not self._listen(_POLL_S):
                raise self._failure()
            if time.monotonic() > self._deadline:
                if self._command.host and accepts(self.url):
                    break  # It may speak something other than HTTP.
                self.stop()
                where = f" at {parse_address(self.url)}" if self.url else ""
                raise SetupError(
                    f"{self._command.title} did not listen{where} within {self._timeout_s:g} s: raise "
                    f"--server-timeout if it needs longer{self._last_words()}"
                )
        self.pid = self._news["pid"]
        if self._command.host:
            self._settle()
        elif not self.url:
            self.url = self._news["url"]
            self._port = parse_address(self.url).port

    def _is_ready(self) -> bool:
        if not self._command.host:
            return "url" in self._news
        return "pid" in self._news and accepts(self.url) and self._answers(self.url)

    def _settle(self) -> None:
        """Wait for the workers that are still loading, since the first one to be ready would take every session."""
        before_s, deadline = -math.inf, time.monotonic() + _LONGEST_SETTLING_S
        while len(tree := self._tree()) > 1 and time.monotonic() < deadline:
            used_s = 0.0
            for process in tree:
                with suppress(psutil.Error):
                    used_s += sum(process.cpu_times()[:2])
            if used_s - before_s < 0.1 * _QUIET_S:
                return
            before_s = used_s
            time.sleep(_QUIET_S)

    def _failure(self) -> SetupError:
        self.stop()
        how = f"cannot be run ({self._news['error']})" if "error" in self._news else "did not start"
        code = f" (exit code {self._news['code']})" if self._news.get("code") is not None else ""
        remedy = f": {self._command.remedy}" if self._command.remedy else ""
        return SetupError(f"{self._command.title} {how}{code}{remedy}{self._last_words()}")

    def _last_words(self) -> str:
        lines = one_line(" | ".join(self._news.get("last_lines", ())), 1500)
        return lines and f". Its output ended with: {lines}"

    def _order(self, order: object) -> None:
        with suppress(OSError):
            self._channel.sendall(json.dumps(order, default=str, skipkeys=True).encode() + b"\n")

    def _listen(self, timeout_s: float | None) -> bool:
        """Take in what the keeper has said. Returns False once it has exited."""
        self._channel.settimeout(timeout_s)
        try:
            data = self._channel.recv(2**16)
        except TimeoutError:
            return True
        except OSError:
            return False
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            self._news.update(json.loads(line))
        return bool(data)

    def ask_to_stop(self) -> None:
        if self._keeper is not None:
            with suppress(OSError):
                self._channel.shutdown(socket.SHUT_WR)

    def stop(self) -> None:
        """Send the tree SIGTERM, and SIGKILL 10 s later. Returns when it has gone. May be called twice."""
        self.ask_to_stop()
        keeper, self._keeper = self._keeper, None
        if keeper is not None:
            with self._channel:
                while self._listen(None):
                    pass
            keeper.wait()

    def kill(self) -> None:
        """End the tree without warning, as a crash or the loss of a machine would."""
        self._signal(signal.SIGKILL)
        self.stop()

    def pause(self) -> None:
        self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._signal(signal.SIGCONT)

    def restart(self) -> None:
        """Stop it, if it runs, and start it again at the same URL. Returns when it is ready."""
        self.stop()
        self.start()
        self.wait_until_ready()

    def _tree(self) -> list[psutil.Process]:
        """Only the keeper's descendants are ever signalled, and it has started them all."""
        if self._keeper is not None and self.running:
            with suppress(psutil.Error):
                return psutil.Process(self._keeper.pid).children(recursive=True)
        return []

    def _signal(self, number: signal.Signals) -> None:
        for process in self._tree():
            with suppress(psutil.Error):
                process.send_signal(number)
