"""A protocol client with a stopwatch: every call is timed, counted and reported to Locust here."""

from collections.abc import Callable, Iterable
from typing import Any

import gevent
from gevent import GreenletExit

from envusers.core.errors import EnvFailure
from envusers.core.text import one_line
from envusers.harness.worker.run import ServerBinding, WorkerRun
from envusers.protocols.client import Client
from envusers.protocols.replies import Reply
from envusers.transport.clock import STOP_GRACE_S, Aborted, CallClock, Expired, Woken
from envusers.users.episode import Episode

_TIMEOUTS = {"connect": "no answer within --connect-timeout", "close": "no answer within --close-timeout"}
_OWN_LIMITS = frozenset({"connect", "close", "goodbye"})
_SOCKET_IS_SOUND = ("reset_failed", "server_error", "user_error")


class SessionBusyError(RuntimeError):
    def __init__(self) -> None:
        super().__init__("this session already has a call in flight: a session serves one call at a time")


class Session:
    __slots__ = (
        "_busy",
        "_crew",
        "_fire",
        "_host",
        "_user",
        "admitted",
        "client",
        "episodes",
        "latency_ms",
        "link",
        "sound",
        "venue",
    )

    def __init__(self, user: Any, crew: WorkerRun, venue: ServerBinding, link: CallClock) -> None:
        self._user = user
        self._crew = crew
        self._fire = user.environment.events.request.fire
        self._host = venue.target.name
        self._busy = False
        self.venue = venue
        self.link = link
        self.client: Client = user.client_class(venue.target, link)
        self.episodes: Iterable[Episode] = ()
        """Those that the next call or wait belongs to."""
        self.latency_ms = 0.0
        self.admitted = False
        self.sound = False
        """Whether the connection is open and in step, so that a goodbye can be said on it."""

    def connect(self) -> None:
        self.call("connect", None, self.client.connect)
        self.sound = True

    def admit(self) -> None:
        """A full server still completes the handshake, so a session counts only after a good reply."""
        if not self.admitted:
            self.admitted = True
            self._crew.post("sessions", 1)

    def call(
        self, op: str, tool: str | None, method: Callable[..., Any], *arguments: Any, limit: str | None = None
    ) -> Any:
        """Run one operation. `limit` names the deadline if it is not that of `op`."""
        link, recorder = self.link, self._crew.recorder
        if self._busy:
            raise SessionBusyError
        limit = limit or op
        timeout_s = self._crew.settings.client_timeout if limit not in _OWN_LIMITS else self._timeout_s(limit)
        if (link.stopping or link.aborted) and limit != "goodbye":
            self._check_interruptions()
        result = failure = None
        self._busy = True
        recorder.in_flight += 1
        link.begin(timeout_s, in_call=True)
        try:
            if self.client.keeps_deadline:
                result = method(*arguments)
            else:
                with gevent.Timeout(timeout_s, Expired):
                    result = method(*arguments)
            if link.overdue and not link.stopping:
                raise Expired
        except EnvFailure as error:
            failure = error
        except Expired:
            if link.stopping or limit == "goodbye":
                self._give_up(op, tool)
                raise (Expired if limit == "goodbye" else GreenletExit) from None
            reason = _TIMEOUTS.get(limit, "no reply within --client-timeout")
            failure = EnvFailure("timeout", reason, f"{timeout_s:g} s")
        except (Aborted, GreenletExit):
            self._give_up(op, tool)
            raise
        except BaseException as error:
            if link.sent or not self.client.keeps_deadline:
                self._interrupted(op, tool, error)
            raise
        finally:
            self._busy = False
            recorder.in_flight -= 1
        if failure is not None:
            failure = self._judge(op, failure)
            self._record(op, tool, None, failure)
            raise failure
        if result is None and op in ("reset", "list_tools"):
            return None
        self._record(op, tool, result, None)
        if link.stopping and limit not in ("close", "goodbye"):
            self.sound = True
            raise GreenletExit
        return result

    def _interrupted(self, op: str, tool: str | None, error: BaseException) -> None:
        """The reply may still come, and would pass for the next one. So the episode ends, whatever the task does."""
        if isinstance(error, gevent.Timeout):
            failure = EnvFailure("timeout", "no reply within the locustfile's own timeout")
        else:
            failure = EnvFailure("user_error", f"the locustfile raised {type(error).__name__}", str(error))
        self._record(op, tool, None, self._judge(op, failure))
        self.sound = False

    def _timeout_s(self, limit: str) -> float:
        settings = self._crew.settings
        if limit == "connect":
            return settings.connect_timeout
        return STOP_GRACE_S if limit == "goodbye" else min(settings.client_timeout, settings.close_timeout)

    def _check_interruptions(self) -> None:
        if self.link.stopping:
            raise GreenletExit
        if self.link.aborted:
            raise Aborted

    def _judge(self, op: str, failure: EnvFailure) -> EnvFailure:
        if failure.kind in ("timeout", "disconnected"):
            # The last stamp may be that of a ping long before the failure.
            self.link.stamp_ns = 0
        if op == "reset" and failure.kind == "server_error":
            failure = EnvFailure("reset_failed", failure.reason, failure.detail, code=failure.code)
        self._fail(failure, op)
        return failure

    def _fail(self, failure: EnvFailure, phase: str) -> None:
        self.sound = self.sound and failure.kind in _SOCKET_IS_SOUND
        for episode in self.episodes:
            episode._fail(failure, phase)

    def _record(self, op: str, tool: str | None, result: Any, failure: EnvFailure | None) -> None:
        link = self.link
        latency_ms, delay_ms = link.end()
        self.latency_ms = latency_ms
        calls = self._crew.recorder.calls[op, tool, self._host]
        calls.latencies_ms.append(latency_ms)
        calls.delays_ms.append(delay_ms)
        calls.sizes.append(link.received)
        if failure is not None:
            calls.failed += 1
            # Locust keeps the first exception of each row. This copy holds no traceback and no server's words.
            failure = EnvFailure(failure.kind, failure.reason)
        else:
            calls.by_timer += not link.by_kernel
            reply = next(iter(result.values())) if type(result) is dict else result
            if type(reply) is Reply and reply.agent_error is not None:
                calls.agent_errors += 1
                if op not in (notes := self._crew.recorder.notes):
                    words = one_line(reply.agent_error, 300, self._crew.secrets)
                    notes[op] = f"The first agent error in {op}{f' ({tool})' if tool else ''} was: {words}"
        for episode in self.episodes:
            episode._add_call(op, tool, latency_ms)
        self._fire(
            request_type=self._user.client_class.request_type,
            name=op,
            response_time=latency_ms,
            response_length=link.received,
            response=result,
            context=self._user.context(),
            exception=failure,
        )

    def _give_up(self, op: str, tool: str | None) -> None:
        """The server has counted this call. Its latency is unknown, so it stays out of the percentiles."""
        self.sound = self.sound and self.client.keeps_deadline
        if self.link.sent or not self.client.keeps_deadline:
            recorder = self._crew.recorder
            recorder.calls[op, tool, self._host].unanswered += 1
            self.link.stamp_ns = 0
            waited_s = self.link.end()[0] / 1000
            recorder.longest_unanswered_s[op] = max(waited_s, recorder.longest_unanswered_s.get(op, 0.0))

    def idle(self, phase: str, seconds: float = float("inf"), until: Callable[[], bool] | None = None) -> None:
        """Wait for `seconds`, or `until` something holds, answering the server's pings meanwhile."""
        if self._busy:
            raise SessionBusyError
        self._check_interruptions()
        link = self.link
        link.begin(seconds)
        link.until, self._busy = until, True
        try:
            self.client.idle()
        except (Expired, Woken):
            pass
        except EnvFailure as failure:
            self._fail(failure, phase)
            raise
        finally:
            link.until, self._busy = None, False

    def close(self, op: str) -> None:
        """End the session as part of its episode. Failing to is a failure."""
        self._check_interruptions()
        self._dismiss()
        self.sound = False
        self.call(op, None, self.client.close, limit="close")

    def close_after_reuse(self) -> None:
        """End a session that has no episode left. It counts as open until `release`, which the master waits for."""
        self.sound = False
        try:
            self.call("close", None, self.client.close, limit="close")
        except EnvFailure:
            pass

    def release(self, style: str = "close") -> None:
        """Be done with the session, whatever state it is in, within a few seconds. Never raises for the server."""
        self._dismiss()
        self.episodes, self.link.aborted = (), False
        client, sound, self.sound = self.client, self.sound and not self._busy, False
        if style == "silent":
            self._crew.drop_later(client.drop)
            return
        if sound and style == "close":
            self._say_goodbye()
        client.drop(reset=style == "rst")
        if client.outlives_connection and not self._busy:
            self._say_goodbye()

    def _say_goodbye(self) -> None:
        try:
            self.call("close", None, self.client.close, limit="goodbye")
        except (EnvFailure, Expired):
            pass
        finally:
            self.client.drop()

    def _dismiss(self) -> None:
        """The session stops counting before the server frees its slot, so that the peak is never too high."""
        if self.admitted:
            self.admitted = False
            self._crew.post("sessions", -1)


def wait_alone(link: CallClock, seconds: float = float("inf"), until: Callable[[], bool] | None = None) -> None:
    """Wait with no session open."""
    if link.stopping:
        raise GreenletExit
    link.begin(seconds)
    link.until = until
    try:
        link.sleep()
    except (Expired, Woken):
        pass
    finally:
        link.until = None
