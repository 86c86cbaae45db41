"""Keeps a master responsive while its workers send messages faster than it can read them."""

import time
from collections import deque
from collections.abc import Callable

import gevent
from locust.runners import MasterRunner

from envusers.harness.locust_internals import count_as_heartbeat

_LONGEST_BATCH_S = 0.02
_YIELD_S = 0.0001


class Pacing:
    def __init__(self, runner: MasterRunner) -> None:
        self._runner = runner
        self._recent_senders: deque[str] = deque()
        self._answer_due: float | None = None

    def after_message(self, worker_id: str, answer: Callable[[], None]) -> None:
        """Call `answer` once the waiting messages have been read, so that each worker gets one answer to them all."""
        self._recent_senders.append(worker_id)
        while len(self._recent_senders) > 2 * len(self._runner.clients):
            self._recent_senders.popleft()
        count_as_heartbeat(self._runner, worker_id)
        if self._answer_due is None:
            self._answer_due = time.monotonic() + _LONGEST_BATCH_S
            gevent.spawn(self._answer, answer)
        elif time.monotonic() > self._answer_due:
            # Heartbeats are waiting behind other messages. The master reads one from each worker in turn, so the
            # workers that it heard from in the last round are still alive.
            for sender in set(self._recent_senders):
                count_as_heartbeat(self._runner, sender)
            # Locust's receive loop lets no other greenlet run while messages keep coming.
            gevent.sleep(_YIELD_S)

    def _answer(self, answer: Callable[[], None]) -> None:
        self._answer_due = None
        answer()
