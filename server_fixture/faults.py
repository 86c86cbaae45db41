"""Decides, from the seed, which requests get an injected fault, and counts those faults."""

import contextlib
import random
from collections.abc import Iterator

from .options import Options
from .stats import WorkerCounts

BROKEN_JSON = b'{"type":"observation","data":{"observation":{"cut off'


class EnvError(Exception):
    """The environment failed. Each protocol reports that in its own way."""


class HttpError(Exception):
    """Answer with this HTTP status, and with the message as ``detail``."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status = status


class Hang(Exception):
    """Leave this request unanswered until its client goes away."""


class Disconnect(Exception):
    """Drop the connection without a reply."""


class Malformed(Exception):
    """Answer with BROKEN_JSON."""


WIRE_FAULTS = (Hang, Disconnect, Malformed)


class Faults:
    """This injects the faults of one worker. The same seed and order of requests give the same faults."""

    def __init__(self, options: Options, counts: WorkerCounts, index: int) -> None:
        self._options = options
        self._counts = counts
        self._random = random.Random(f"{options.seed}/{index}").random
        self._starting = 0
        turn_faults: list[tuple[float, str, type[Exception]]] = [
            (options.error_rate, "faults.error", EnvError),
            (options.hang_rate, "faults.hang", Hang),
            (options.disconnect_rate, "faults.disconnect", Disconnect),
            (options.malformed_rate, "faults.malformed", Malformed),
        ]
        self._turn_faults = [fault for fault in turn_faults if fault[0]]

    def should_inject(self, rate: float, counter: str) -> bool:
        if rate and self._random() < rate:
            self._counts.add(counter)
            return True
        return False

    def inject_turn_fault(self) -> None:
        """Raise EnvError or one of WIRE_FAULTS, at the rates that the options give.

        A single random number chooses among the faults, so that each rate is a share of all turns.
        """
        if not self._turn_faults:
            return
        draw = self._random()
        for rate, counter, fault in self._turn_faults:
            draw -= rate
            if draw < 0:
                self._counts.add(counter)
                raise fault("injected fault")

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Count the block toward the limit of ``--accept-burst``. Raises Disconnect if the limit is already reached."""
        if self._starting == self._options.accept_burst:
            self._counts.add("field_faults.burst_drop")
            raise Disconnect
        self._starting += 1
        try:
            yield
        finally:
            self._starting -= 1
