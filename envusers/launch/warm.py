"""Starts runs as forks of one process that has loaded Locust already, so that each is isolated and starts at once.

Loading Locust or a locustfile would patch this process for gevent. So a fork also does whatever needs them loaded.
"""

import contextlib
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

from envusers.analysis.thresholds import parse_thresholds
from envusers.core.errors import SetupError
from envusers.core.settings import Settings
from envusers.inputs.option_files import read_files
from envusers.launch.handle import LOG, Fork, RunHandle
from envusers.launch.spec import RunSpec, UserClass
from envusers.patching import child_environment
from envusers.runs.directory import check_unused

KeywordValue = str | bool | list[str]
"""The value of an option that is given by its name in Python. It is text, or True or False for a flag."""

_LOAD_TIMEOUT_S = 120
_REQUESTS = "envusers.harness.requests"


class ForkRequest(NamedTuple):
    """What a fork is to do."""

    function: str
    """It is written as `module:name`."""
    arguments: tuple[Any, ...]
    cwd: str
    environment: dict[str, str]


class WarmProcess:
    """The process is started at the first request. It exits when this is closed, or when this process dies."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @cached_property
    def _control(self) -> socket.socket:
        if not hasattr(os, "fork"):
            raise SetupError("studies, suites and the Python functions need fork(), which Windows has only in WSL")
        control, theirs = socket.socketpair()
        with theirs:
            # In a session of its own, a Ctrl-C does not reach it. The runs are stopped through their handles.
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "envusers.harness.warm"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=child_environment(),
                start_new_session=True,
            )
        for step in (process.wait, process.kill, control.close):
            self._cleanup.callback(step)
        return control

    def parse(
        self, words: Sequence[str], keywords: Mapping[str, KeywordValue] = {}, own: Collection[str] = ()
    ) -> RunSpec:
        """Parse options exactly as `envusers run` does, and read the files that they name. Raises SetupError.

        `own` has the names of the caller's own options, which may be suggested for a misspelt one.
        """
        parsed = self.parse_only(words, keywords, own)
        settings = Settings.from_options(parsed.pop("settings"))
        parse_thresholds(settings.threshold)
        parsed.update({name: tuple(parsed[name]) for name in ("words", "class_names")})
        parsed.update({name: frozenset(parsed[name]) for name in ("given", "configured")})
        return RunSpec(settings=settings, files=read_files(settings), **parsed)

    def parse_only(
        self, words: Sequence[str], keywords: Mapping[str, KeywordValue] = {}, own: Collection[str] = ()
    ) -> dict[str, Any]:
        """Return the fields of a spec, with the settings as text. Raises SetupError if Locust refuses the options."""
        fields: dict[str, Any] = self._ask("parse", list(words), dict(keywords), list(own))
        return fields

    def user_classes(self, spec: RunSpec) -> list[UserClass]:
        """Describe the env users that a spec plays. Raises SetupError if there are none."""
        return [UserClass(**row) for row in self._ask("describe", spec)]

    def start(
        self, spec: RunSpec, directory: Path, *, live: bool = True, chart_library: Path | None = None
    ) -> RunHandle:
        """Start a run, with its output in `console.log` in its directory. Raises SetupError.

        With `live`, the handle gets every row and episode. `chart_library` is as for `write_page`.
        """
        directory = directory.absolute()
        check_unused(directory)
        try:
            directory.mkdir(parents=True, exist_ok=True)
            log = (directory / LOG).open("wb")
        except OSError as error:
            raise SetupError(f"cannot write to {directory} ({error.strerror}): free some space") from None
        with log:
            spec = spec.changed(out=str(directory))
            return RunHandle(
                self.fork(log, f"{_REQUESTS}:play", spec, live, chart_library and chart_library.absolute()), directory
            )

    def _ask(self, function: str, *arguments: object) -> Any:
        with tempfile.TemporaryFile() as output:
            fork = Fork(self.fork(output, f"{_REQUESTS}:{function}", *arguments))
            try:
                while fork.result is None and fork.poll(_LOAD_TIMEOUT_S):
                    if fork.result is None and fork.refusal is None:
                        raise SetupError(f"the locustfile did not load within {_LOAD_TIMEOUT_S} s")
            finally:
                if fork.result is None:
                    fork.stop()
            if fork.result is None:
                output.seek(0)
                raise fork.why_no_result(output.read())
        return fork.result

    def fork(self, output: BinaryIO, function: str, *arguments: object) -> socket.socket:
        """Return the channel to a new fork. If the warm process has died, the channel is closed at its other end."""
        channel, theirs = socket.socketpair()
        try:
            with theirs, self._lock:
                socket.send_fds(self._control, [b"f"], [theirs.fileno(), output.fileno()])
            channel.sendall(pickle.dumps(ForkRequest(function, arguments, os.getcwd(), child_environment())))
        except ConnectionError:
            pass
        return channel
