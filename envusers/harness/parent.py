"""A forked run's end of the channel to the process that started it. `launch/handle.py` is the other end.

In a run that was started from a command line there is no channel, and these functions do nothing.
"""

import contextlib
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import gevent
import gevent.socket
import orjson

from envusers.core.errors import SetupError
from envusers.launch.handle import Event
from envusers.launch.spec import RunSpec


@dataclass
class _Asked:
    """What the parent has asked for."""

    channel: int | None = None
    spec: RunSpec | None = None
    live: bool = False
    chart_library: Path | None = None
    announced_step: int = 0
    released_step: int = 0


asked = _Asked()


def connect(channel: int) -> None:
    asked.channel = channel


def tell(event: Event, content: object) -> None:
    """The write blocks the whole process, which keeps the events in order. The parent reads them in a thread."""
    if asked.channel is not None and (asked.live or event not in ("row", "episodes")):
        with contextlib.suppress(OSError), open(asked.channel, "wb", closefd=False) as file:
            file.write(b"\n" * (event == "exit") + orjson.dumps([event, content], option=orjson.OPT_APPEND_NEWLINE))


def refuse(error: SetupError) -> None:
    """Say why the run cannot start."""
    print(f"envusers: {error}", file=sys.stderr, flush=True)
    tell("refused", {"message": str(error), "code": error.code})


def has_released(step: int, before_waiting: Callable[[], None]) -> bool:
    """Whether this RL step of a gated run may begin. The first such question tells the parent that the run waits."""
    if step > asked.announced_step:
        asked.announced_step = step
        before_waiting()
        tell("waiting", step)
    return step <= asked.released_step


def listen(on_release: Callable[[], None], on_death: Callable[[], None]) -> None:
    def read(channel: int) -> None:
        with contextlib.suppress(OSError):
            while True:
                gevent.socket.wait_read(channel)
                if not os.read(channel, 1):
                    break
                asked.released_step = asked.announced_step
                on_release()
        on_death()

    if asked.channel is not None:
        gevent.spawn(read, asked.channel)
