"""Times one user's calls and keeps their deadlines. Every wait of a user goes through here."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from math import inf
from time import perf_counter, time_ns
from typing import Any
from weakref import WeakKeyDictionary

from gevent import GreenletExit, Timeout, get_hub, getcurrent

from envusers.core.errors import EnvFailure

STOP_GRACE_S = 2.0
"""How long a stopped user still waits for the reply in flight, and then for its session to close."""

LARGE_REPLY = 2**20

_CLOCK_STEP_S = 0.001
_CLOCK_SLEW = 0.001
_SHORTEST_DELAYED_ACK_NS = 30_000_000
_FLOOD_OF_PINGS = 1000
_HARMLESS_HOLD_S = 0.001
_HARMLESS_HOLD_SHARE = 0.1
_waiting_to_parse: "WeakKeyDictionary[Any, deque[CallClock]]" = WeakKeyDictionary()
"""For each event loop, the users who hold a large reply that they have not parsed yet."""


class Expired(BaseException):
    """The deadline has passed. This and the next two are not Exceptions, so `except Exception` does not catch them."""


class Aborted(BaseException):
    """The episode was aborted, as oversampling does with the slowest ones."""


class Woken(BaseException):
    """What an idle session was waiting for has happened."""


def at_most(seconds: float) -> Timeout:
    """Return a context manager whose block ends without an error once `seconds` have passed."""
    return Timeout(seconds, False)


class CallClock:
    """Times a user's calls. It also ends the user's waits: at a deadline, at an abort, or when the user is woken.

    An operation's latency is the sum of its round trips. A round trip lasts from a send until the arrival of the last
    byte that was read after it. The arrival is the kernel's timestamp, so the time that a reply lay unread is not
    latency. That timestamp is on the wall clock. A round trip that has no timestamp, or during which the wall clock was
    changed, is timed with `perf_counter` instead. (`monotonic` can tick as seldom as every 16 ms on Windows.)
    """

    __slots__ = (
        "_alarm",
        "_backlog_at_ns",
        "_clocks_agree",
        "_has_turn",
        "_heard_at",
        "_held_ns",
        "_hub",
        "_last_hold_ns",
        "_latency_s",
        "_pings",
        "_round_trips",
        "_sent_at",
        "_sent_wall_ns",
        "_timer",
        "_waiting",
        "aborted",
        "began",
        "by_kernel",
        "deadline",
        "held_back",
        "in_call",
        "overdue",
        "received",
        "replicas",
        "silence_s",
        "stamp_ns",
        "stopping",
        "until",
    )

    def __init__(self) -> None:
        self._hub = get_hub()
        self._waiting: Any = None
        self._timer: Any = None
        self._alarm = inf
        self._has_turn = False
        """Whether this user has waited to parse a large reply, and has not let others run since."""
        self._clocks_agree = False
        """Whether the last timestamp was plausible. It never is in a process whose clock is faked."""
        self.aborted = False
        self.stopping = False
        """Locust has stopped this user."""
        self.until: Callable[[], bool] | None = None
        self.replicas: tuple[str, ...] = ()
        """The replica that answered last, if a reply named it, after any that a load balancer tried first."""
        self._backlog_at_ns = self._last_hold_ns = 0
        self._heard_at = 0.0
        self.begin(0.0)

    def begin(self, timeout_s: float, *, in_call: bool = False) -> None:
        self.began = now = perf_counter()
        self.deadline = now + timeout_s
        self.in_call = in_call
        self.by_kernel = True
        """Whether the latency is exact. Otherwise it is an upper bound."""
        self.held_back = False
        """Whether the latency may include much time in which the server could not send, because we were not reading."""
        self.overdue = False
        self.received = self.stamp_ns = self._round_trips = self._pings = self._held_ns = 0
        self._latency_s = self._sent_at = 0.0
        self.silence_s = 0.0
        """The longest wait for a reply in which the server did not even send a WebSocket ping."""

    @property
    def sent(self) -> bool:
        """Whether anything of this operation has gone out."""
        return bool(self._round_trips or self._sent_at)

    def sending(self) -> None:
        """Call right before a send that the server will answer."""
        if self._sent_at:
            self._end_round_trip(perf_counter())
        self.stamp_ns = 0
        self._sent_wall_ns = time_ns()
        self._sent_at = self._heard_at = perf_counter()

    def add_round_trip(self, seconds: float, by_kernel: bool) -> None:
        self._round_trips += 1
        self._latency_s += seconds
        self.by_kernel &= by_kernel

    def set_latency(self, seconds: float) -> None:
        """Use the server's own measurement of the whole operation. The rest of the time counts as our delay."""
        self._round_trips, self._latency_s, self._sent_at, self.by_kernel = 1, seconds, 0.0, True

    def heard_from_server(self) -> None:
        """Call this for a ping or a pong, which shows that the server's event loop is running."""
        self._pings += 1
        if self._pings > _FLOOD_OF_PINGS and perf_counter() >= self.deadline:
            # Millions of pings may have reached the kernel before the deadline, and reading them would take minutes.
            self.overdue = True
        if self._sent_at:
            now = self.arrived_at() if self._clocks_agree and self.stamp_ns else perf_counter()
            self.silence_s, self._heard_at = max(self.silence_s, now - self._heard_at), max(now, self._heard_at)

    def found_backlog(self, read_at_ns: int) -> None:
        """Call this after a read that found so much unread data that the server may have waited since `stamp_ns`."""
        self._backlog_at_ns, self._last_hold_ns = read_at_ns, max(0, read_at_ns - self.stamp_ns)
        self._held_ns += self._last_hold_ns

    def _judge_holds(self, latency_s: float) -> None:
        held_ns = self._held_ns
        if 0 < self.stamp_ns < self._backlog_at_ns:
            # The rest had arrived before the last such read, so the server can only have waited for acknowledgements.
            arriving_ns = self._last_hold_ns - (self._backlog_at_ns - self.stamp_ns)
            held_ns += (arriving_ns if arriving_ns >= _SHORTEST_DELAYED_ACK_NS else 0) - self._last_hold_ns
        held_s = held_ns / 1e9
        self.held_back |= held_s > max(_HARMLESS_HOLD_S, latency_s * _HARMLESS_HOLD_SHARE)
        self._held_ns = 0

    def _end_round_trip(self, now: float) -> None:
        wall_s = (time_ns() - self._sent_wall_ns) / 1e9
        timer_s = now - self._sent_at
        kernel_s = (self.stamp_ns - self._sent_wall_ns) / 1e9
        trusted = 0 <= kernel_s <= wall_s and abs(wall_s - timer_s) <= _CLOCK_STEP_S + timer_s * _CLOCK_SLEW
        took_s = kernel_s if trusted and kernel_s < timer_s else timer_s
        if (silence_s := self._sent_at + took_s - self._heard_at) > self.silence_s:
            self.silence_s = silence_s
        self._sent_at, self._clocks_agree = 0.0, trusted
        self._round_trips += 1
        self._latency_s += took_s
        if not trusted:
            self.by_kernel = False
        if self._held_ns:
            self._judge_holds(took_s)

    def end(self) -> tuple[float, float]:
        """Return the operation's latency and the delay that the generator added to it, in milliseconds."""
        now = perf_counter()
        if self._sent_at:
            self._end_round_trip(now)
        elif not self._round_trips:
            self.add_round_trip(now - self.began, False)
        return self._latency_s * 1000, (now - self.began - self._latency_s) * 1000

    @contextmanager
    def untimed(self, longest_s: float) -> Iterator[None]:
        """Use this to tidy up after a whole reply. The time is not latency, and a timeout or failure is ignored."""
        if self._sent_at:
            self._end_round_trip(perf_counter())
        deadline, overdue = self.deadline, self.overdue
        self.deadline = min(deadline, perf_counter() + longest_s)
        with suppress(Expired, EnvFailure):
            yield
        self.overdue = overdue
        self.deadline = min(deadline, perf_counter() + STOP_GRACE_S) if self.stopping else deadline

    def answered_early(self) -> bool:
        """Whether the reply arrived before the request was sent, so that it cannot be the answer to that request."""
        if not self.received:
            return True
        if not (self._clocks_agree and 0 < self.stamp_ns < self._sent_wall_ns):
            return False
        # A change of the wall clock has the same effect, but it also moves the two clocks apart by at least as much.
        drift_s = abs((time_ns() - self._sent_wall_ns) / 1e9 - (perf_counter() - self._sent_at))
        return (self._sent_wall_ns - self.stamp_ns) / 1e9 > drift_s + _CLOCK_STEP_S

    def arrived_at(self) -> float:
        """When the last bytes read had reached the kernel, on the clock of `perf_counter`."""
        return perf_counter() - (time_ns() - self.stamp_ns) / 1e9

    def arrived_in_time(self) -> bool:
        """Whether the last bytes read had reached the kernel by the deadline, however late we read them."""
        return self.began <= self.arrived_at() <= self.deadline

    def pause(self, watcher: Any = None, wake_at: float = inf) -> None:
        """Let others run until the gevent `watcher` fires, `wake` is called, or the deadline or `wake_at` comes.

        This can also return earlier, so the caller checks what it was waiting for.
        """
        if self.aborted:
            raise Aborted
        if self.until is not None and self.until():
            raise Woken
        # A timer that is already set for an earlier time is kept, so calls that are answered in time never touch it.
        if self.deadline < self._alarm or wake_at < self._alarm:
            self._set_alarm(min(self.deadline, wake_at))
        self._waiting = current = getcurrent()
        self._has_turn = False
        if watcher is not None:
            watcher.start(current.switch, None)
        try:
            self._hub.switch()
        except GreenletExit:
            self.stopping = True
            if not self.in_call:
                raise
            # The server has the request and counts it. A short wait for the reply keeps the two totals equal.
            self.deadline = min(self.deadline, perf_counter() + STOP_GRACE_S)
        finally:
            self._waiting = None
            if watcher is not None:
                watcher.stop()

    def _set_alarm(self, due: float) -> None:
        self.close()
        self._alarm = due
        self._timer = self._hub.loop.timer(max(0.0, due - perf_counter()))
        self._timer.start(self._on_alarm)

    def _on_alarm(self) -> None:
        self._alarm = inf
        self._resume()

    def close(self) -> None:
        """Release the timer, which would otherwise keep this clock alive until it fires."""
        if self._timer is not None:
            self._timer.stop()
            self._timer.close()
            self._timer, self._alarm = None, inf

    def sleep(self) -> None:
        """Wait without reading any socket. This ends by raising Expired, Woken or Aborted."""
        while perf_counter() < self.deadline:
            self.pause()
        raise Expired

    def wait_alone(self, seconds: float = inf, until: Callable[[], bool] | None = None) -> None:
        """Wait with no session open, for `seconds` or `until` something holds."""
        if self.stopping:
            raise GreenletExit
        self.begin(seconds)
        self.until = until
        try:
            self.sleep()
        except (Expired, Woken):
            pass
        finally:
            self.until = None

    def wait_for_server(self, seconds: float) -> None:
        """Wait within a call, because the server has asked us to come back later. The wait counts as latency."""
        if self._sent_at:
            self._end_round_trip(perf_counter())
        began = perf_counter()
        try:
            while (now := perf_counter()) < began + seconds:
                if now >= self.deadline:
                    raise Expired
                self.pause(None, began + seconds)
        finally:
            self.add_round_trip(min(seconds, perf_counter() - began), True)

    def wait_to_parse(self) -> None:
        """Call this before parsing a LARGE_REPLY. Such replies are parsed one at a time, with other work in between.

        Otherwise sockets would lie unread for many parses in a row, and the users' next requests would leave in a
        burst and queue up in the server.
        """
        # Without the kernel's timestamp, the wait would count as latency.
        if self._has_turn or not self.stamp_ns:
            return
        queue = _waiting_to_parse.setdefault(self._hub, deque())
        queue.append(self)
        try:
            while queue[0] is not self:
                self.pause()
            self.pause(None, perf_counter())
            self._has_turn = True
        finally:
            queue.remove(self)
            if queue:
                queue[0].wake()

    def wake(self) -> None:
        """Have the waiting user check `aborted` and `until` again."""
        if self._waiting is not None:
            self._hub.loop.run_callback(self._resume)

    def _resume(self) -> None:
        if self._waiting is not None:
            self._waiting.switch(None)
