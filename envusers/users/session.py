"""One session with the server, from connecting to closing. It times, counts and reports each call."""

from collections.abc import Callable, Sequence
from time import monotonic, perf_counter
from traceback import walk_tb
from typing import Any

import gevent
from gevent import GreenletExit

from envusers.analysis.odd_replies import is_empty
from envusers.core.errors import EnvFailure
from envusers.core.failures import known_failure
from envusers.core.records import WORK_OPERATIONS
from envusers.harness.worker.run import ServerBinding, WorkerRun
from envusers.protocols.client import Client, KeepAlive
from envusers.protocols.replies import NOT_SENT, Reply, ReportedError
from envusers.transport.clock import STOP_GRACE_S, Aborted, Expired, Woken
from envusers.users.episode import RunningEpisode
from envusers.users.hook_points import Call
from envusers.users.judge import judge_batch, judge_reply
from envusers.workload.tools import Tool

_TIMEOUTS = {"connect": "connect_timeout", "close": "close_timeout"}
_OWN_LIMITS = frozenset({"connect", "close", "quick_close"})
_KINDS_THAT_KEEP_THE_CONNECTION = ("reset_failed", "server_error", "user_error")
_ANSWERED_UNDER_LOAD = ("rate_limited", "upstream_timeout")
_JUDGED_OPERATIONS = frozenset({*WORK_OPERATIONS, "done"})
_TURNS = frozenset(WORK_OPERATIONS)

ReportCall = Callable[[str, float, int, Any, EnvFailure | None], None]
"""This tells Locust of an operation: its name, latency in ms, bytes received, result and failure."""


class SessionBusyError(RuntimeError):
    def __init__(self) -> None:
        super().__init__("this session already has a call in flight: a session serves one call at a time")


class Session:
    __slots__ = (
        "_busy",
        "_closed",
        "_counted_on",
        "_host",
        "_pinger",
        "_replica",
        "_replicas_seen",
        "_report",
        "accepted",
        "admitted",
        "client",
        "clock",
        "connection_usable",
        "episodes",
        "latency_ms",
        "on_call",
        "run",
        "server",
        "tools",
    )

    def __init__(self, run: WorkerRun, server: ServerBinding, client: Client, report: ReportCall) -> None:
        self.run = run
        self._report = report
        self._host = server.target.name
        self._busy = self._closed = False
        self._pinger: gevent.Greenlet[..., None] | None = None
        client.on_keep_alive = self._start_pings
        self.server = server
        self.client = client
        self.clock = client.call_clock
        self.clock.replicas = ()
        self._replicas_seen: tuple[str, ...] = ()
        self._replica: str | None = None
        """The replica that answered last, if a reply has named one."""
        self.episodes: Sequence[RunningEpisode] = ()
        """The episodes that the next call or wait belongs to."""
        self.on_call: Callable[[RunningEpisode, Call], None] | None = None
        self.tools: Sequence[Tool] = ()
        """The tools that the server has listed."""
        self.accepted: dict[str, Any] = {}
        """The last observation that was not a refusal. A refusal has no legal moves, and the earlier ones hold."""
        self.latency_ms = 0.0
        self.admitted = False
        self.connection_usable = False
        """Whether the connection is open and every request on it has been answered, so that it can be closed."""

    def connect(self) -> None:
        self.call("connect", None, self.client.connect)
        self.connection_usable = True

    def admit(self) -> None:
        """Count the session as open. A full server still completes the handshake, so this waits for a good reply."""
        if not self.admitted:
            self.admitted = True
            self._counted_on = self._host, *(self.clock.replicas[-1:] or [None])
            self.run.post("sessions", 1, *self._counted_on)

    def call(
        self, op: str, tool: str | None, method: Callable[..., Any], *arguments: Any, limit: str | None = None
    ) -> Any:
        """Run one operation. `limit` names the deadline if it is not that of `op`."""
        clock, recorder = self.clock, self.run.recorder
        if self._busy:
            raise SessionBusyError
        limit = limit or op
        timeout_s = self.run.settings.client_timeout if limit not in _OWN_LIMITS else self._timeout_s(limit)
        if (clock.stopping or clock.aborted) and limit != "quick_close":
            self._check_interruptions()
        result = failure = None
        self._busy = True
        recorder.waiting[self] = op, monotonic()
        clock.begin(timeout_s, in_call=True)
        try:
            if self.client.keeps_deadline:
                result = method(*arguments)
            else:
                # Another library does the waiting, so we cannot see what it has sent and must assume that it has.
                clock.sending()
                with gevent.Timeout(timeout_s, Expired):
                    result = method(*arguments)
            if clock.overdue and not clock.stopping:
                raise Expired
        except EnvFailure as error:
            failure = error
        except Expired:
            if clock.stopping or limit == "quick_close":
                self._give_up(op, tool)
                raise (Expired if limit == "quick_close" else GreenletExit) from None
            failure = known_failure(_TIMEOUTS.get(limit, "reply_timeout"), f"{timeout_s:g} s")
        except (Aborted, GreenletExit):
            self._give_up(op, tool)
            raise
        except BaseException as error:
            if clock.sent:
                self._interrupted(op, tool, error)
            raise
        finally:
            self._busy = False
            del recorder.waiting[self]
        if failure is None:
            if limit in ("close", "quick_close"):
                self._closed = True
            if result is NOT_SENT or (op not in _TURNS and self._asked_nothing(op, limit, result)):
                return result
            timing = clock.end()
        else:
            timing = self._stop_clock(failure)
        if op in _JUDGED_OPERATIONS and (
            failure is not None or type(result) is not Reply or result.agent_error is not None or self.run.has_rules
        ):
            result, failure = self._judge(op, tool, arguments, result, failure)
        if failure is not None:
            failure = self._fail_call(op, failure)
        self._record(op, tool, result, failure, timing)
        if self.on_call is not None and self.episodes:
            self.on_call(self.episodes[0], Call(op, tool, arguments, result, failure))
        if failure is not None:
            raise failure
        if clock.stopping and limit not in ("close", "quick_close"):
            self.connection_usable = True
            raise GreenletExit
        return result

    def _asked_nothing(self, op: str, limit: str, result: object) -> bool:
        """Whether the operation needed no request, so that it has no latency to record."""
        if result is None and op in ("reset", "list_tools"):
            return True
        return limit in ("list_tools", "quick_close") and not self.clock.sent

    def _interrupted(self, op: str, tool: str | None, error: BaseException) -> None:
        """Fail the episode whatever the task does, since the late reply would be taken for that of the next call."""
        if isinstance(error, gevent.Timeout):
            failure = EnvFailure("timeout", "no reply within the locustfile's own timeout")
        elif any(frame.f_globals.get("__package__") == "asyncio" for frame, _ in walk_tb(error.__traceback__)):
            failure = known_failure("asyncio_in_client", f"{type(error).__name__}: {error}")
        else:
            failure = EnvFailure("user_error", f"the locustfile raised {type(error).__name__}", str(error))
        timing = self._stop_clock(failure)
        self._record(op, tool, None, self._fail_call(op, failure), timing)
        self.connection_usable = False

    def _timeout_s(self, limit: str) -> float:
        settings = self.run.settings
        if limit == "connect":
            return settings.connect_timeout
        return STOP_GRACE_S if limit == "quick_close" else min(settings.client_timeout, settings.close_timeout)

    def _check_interruptions(self) -> None:
        if self.clock.stopping:
            raise GreenletExit
        if self.clock.aborted:
            raise Aborted

    def _stop_clock(self, failure: EnvFailure) -> tuple[float, float]:
        """Return a failed call's latency and the generator's delay, in milliseconds."""
        if failure.kind in ("timeout", "disconnected") and type(failure) is not ReportedError:
            # The last stamp may be that of a ping long before the failure.
            self.clock.stamp_ns = 0
        return self.clock.end()

    def _judge(
        self, op: str, tool: str | None, arguments: Sequence[Any], result: Any, failure: EnvFailure | None
    ) -> tuple[Any, EnvFailure | None]:
        """Decide whose fault an error in a turn is. The result of a batch is a reply for each env id."""
        if failure is not None and not isinstance(failure, ReportedError) and failure.kind != "server_error":
            return None, failure
        ended: object = result
        if type(result) is dict:
            ended = judge_batch(self, op, arguments[0], result)
        elif failure is not None or isinstance(result, Reply):
            ended = judge_reply(self, op, tool, arguments, failure or result)
        return (None, ended) if isinstance(ended, EnvFailure) else (ended, None)

    def _fail_call(self, op: str, failure: EnvFailure) -> EnvFailure:
        if op == "reset" and failure.kind == "server_error":
            failure = EnvFailure("reset_failed", failure.reason, failure.detail, code=failure.code)
        self._fail(failure, op)
        return failure

    def _fail(self, failure: EnvFailure, phase: str) -> None:
        self.connection_usable &= (
            failure.kind in _KINDS_THAT_KEEP_THE_CONNECTION or failure.code in _ANSWERED_UNDER_LOAD
        )
        for episode in self.episodes:
            episode.fail(failure, phase)

    def _record(
        self, op: str, tool: str | None, result: Any, failure: EnvFailure | None, timing: tuple[float, float]
    ) -> None:
        clock = self.clock
        latency_ms, delay_ms = timing
        self.latency_ms = latency_ms
        if clock.replicas != self._replicas_seen:
            self._take_replica()
        calls = self.run.recorder.calls[op, tool, self._host, self._replica]
        calls.latencies_ms.append(latency_ms)
        calls.delays_ms.append(delay_ms)
        calls.sizes.append(clock.received)
        if clock.held_back:
            calls.held_back += 1
        if clock.silence_s > calls.longest_silence_s:
            calls.longest_silence_s = clock.silence_s
        if failure is not None:
            calls.failed += 1
            # Locust keeps the first exception of each row. This copy holds no traceback and no server's words.
            failure = EnvFailure(failure.kind, failure.reason)
        else:
            calls.answered_at = monotonic()
            if not clock.by_kernel:
                calls.by_timer += 1
            if type(result) is Reply:
                if result.agent_error is not None:
                    calls.agent_errors += 1
                if op in _TURNS:
                    self._count_reply(tool or op, result)
            elif type(result) is dict and op == "step":
                calls.agent_errors += any(reply.agent_error is not None for reply in result.values())
                for reply in result.values():
                    self._count_reply(tool or op, reply)
        for episode in self.episodes:
            episode.add_call(op, tool, latency_ms, self._replica)
        self._report(op, latency_ms, clock.received, result, failure)

    def _take_replica(self) -> None:
        """Note the replica that has answered, and count those that a load balancer gave up on before it."""
        tried = self.clock.replicas
        self.run.recorder.passed_over += tried[:-1]
        self.clock.replicas = self._replicas_seen = tried[-1:]
        self._replica = tried[-1] if tried else None

    def _count_reply(self, name: str, reply: Reply) -> None:
        if self.episodes:
            counts, turn = self.run.recorder.replies, self.episodes[0].turn
            counts[name, turn, "count"] += 1
            if reply.agent_error is None and is_empty(reply.observation):
                counts[name, turn, "empty"] += 1

    def _give_up(self, op: str, tool: str | None) -> None:
        """Count a call as unanswered. Its latency is unknown, so it stays out of the percentiles."""
        self.connection_usable = self.connection_usable and self.client.keeps_deadline
        if self.clock.sent:
            recorder = self.run.recorder
            recorder.calls[op, tool, self._host, None].unanswered += 1
            self.clock.stamp_ns = 0
            waited_s = self.clock.end()[0] / 1000
            recorder.longest_unanswered_s[op] = max(waited_s, recorder.longest_unanswered_s.get(op, 0.0))

    def idle(self, phase: str, seconds: float = float("inf"), until: Callable[[], bool] | None = None) -> None:
        """Wait for `seconds`, or `until` something holds, answering the server's pings meanwhile."""
        if self._busy:
            raise SessionBusyError
        self._check_interruptions()
        clock = self.clock
        clock.begin(seconds)
        clock.until, self._busy = until, True
        try:
            self.client.idle()
        except (Expired, Woken):
            pass
        except EnvFailure as failure:
            self._fail(failure, phase)
            raise
        finally:
            clock.until, self._busy = None, False

    def _start_pings(self, keep_alive: KeepAlive) -> None:
        self._stop_pings()
        own_session = Session(self.run, self.server, keep_alive.client, self._report)
        self._pinger = gevent.spawn(_ping_until_stopped, own_session, keep_alive, self._fail)

    def _stop_pings(self) -> None:
        pinger, self._pinger = self._pinger, None
        if pinger is not None:
            try:
                pinger.kill()
            except GreenletExit:
                # The user was stopped while it waited for the last ping, and its session must still be closed.
                self.clock.stopping = True

    def close(self, op: str) -> None:
        """End the session as part of its episode. If that fails, the episode fails."""
        self._stop_pings()
        self._check_interruptions()
        self._stop_counting()
        self.connection_usable = False
        self.call(op, None, self.client.close, limit="close")

    def close_after_reuse(self) -> None:
        """End a session that has no episode left. It counts as open until `release`, which the master waits for."""
        self._stop_pings()
        self.connection_usable = False
        try:
            self.call("close", None, self.client.close, limit="close")
        except EnvFailure:
            pass

    def release(self, style: str = "close") -> None:
        """Free the session within a few seconds, whatever state it is in. No fault of the server makes this raise."""
        self._stop_counting()
        self.episodes, self.clock.aborted = (), False
        self._stop_pings()
        self.client.on_keep_alive = None
        client, connection_usable, self.connection_usable = (
            self.client,
            self.connection_usable and not self._busy,
            False,
        )
        if style == "silent":
            self.run.drop_later(client.drop)
            return
        if connection_usable and style == "close":
            self._close_quickly()
        client.drop(reset=style == "rst")
        if style == "close" and client.outlives_connection and not (self._closed or self._busy):
            self._close_quickly()

    def _close_quickly(self) -> None:
        try:
            self.call("close", None, self.client.close, limit="quick_close")
        except (EnvFailure, Expired):
            pass
        finally:
            self.client.drop()

    def _stop_counting(self) -> None:
        """Stop counting the session before the server frees its slot, so that our peak is never too high."""
        if self.admitted:
            self.admitted = False
            self.run.post("sessions", -1, *self._counted_on)


def _ping_until_stopped(session: Session, keep_alive: KeepAlive, fail: Callable[[EnvFailure, str], None]) -> None:
    """Ping through a session of the pings' own, until one fails or the greenlet is killed.

    Killing it waits briefly for a ping that is in flight, so that our count equals the server's.
    """
    try:
        while True:
            began = perf_counter()
            session.call("ping", None, keep_alive.ping)
            gevent.sleep(max(0.0, began + keep_alive.every_s - perf_counter()))
    except EnvFailure as failure:
        fail(failure, "ping")
    except Exception as error:
        fail(EnvFailure("user_error", f"the locustfile raised {type(error).__name__}", str(error)), "ping")
    finally:
        session.release("fin")
        session.clock.close()
