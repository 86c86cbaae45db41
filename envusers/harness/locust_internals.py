"""Every use of a private part of Locust. `pyproject.toml` bounds its version for the sake of this module."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import gevent
import locust.stats
from locust import User
from locust.rpc.zmqrpc import BaseSocket
from locust.runners import HEARTBEAT_LIVENESS, STATE_MISSING, MasterRunner, Runner, WorkerRunner
from locust.stats import RequestStats, StatsCSVFileWriter, StatsEntry, StatsError
from locust.user.task import LOCUST_STATE_RUNNING, LOCUST_STATE_STOPPING, LOCUST_STATE_WAITING

from envusers.core.tally import MAX_NAMES, OTHER

Start = Callable[..., None]


def is_stopping(user: User) -> bool:
    """Whether a graceful stop (--stop-timeout) is waiting for the user."""
    return user._state == LOCUST_STATE_STOPPING


def mark_waiting(user: User) -> bool:
    """Let a graceful stop (--stop-timeout) kill the user at once. Returns False if such a stop has already begun."""
    if user._state == LOCUST_STATE_STOPPING:
        return False
    user._state = LOCUST_STATE_WAITING
    return True


def mark_running(user: User) -> None:
    """Have a graceful stop wait for the user."""
    if user._state != LOCUST_STATE_STOPPING:
        user._state = LOCUST_STATE_RUNNING


def filter_tasks_by_tags(environment: Any) -> None:
    """Apply --tags now. Locust does it only after the run has started."""
    environment._filter_tasks_by_tags()


def send_stats_now(runner: WorkerRunner) -> None:
    """Send Locust's statistics. Workers send them every 3 s, and a quitting master waits only 0.5 s for the last."""
    runner._send_stats()


def before_connecting(prepare: Callable[[BaseSocket], None]) -> None:
    """Call `prepare` with each connection between a master and a worker, before its `socket` binds or connects."""
    create: Any = BaseSocket.__init__

    def create_and_prepare(self: BaseSocket, sock_type: int, ipv4_only: bool) -> None:
        create(self, sock_type, ipv4_only)
        prepare(self)

    BaseSocket.__init__ = create_and_prepare  # type: ignore[method-assign]


def count_as_heartbeat(runner: MasterRunner, worker_id: str) -> None:
    """Count a worker as alive for a few more seconds, unless it has been given up."""
    if (worker := runner.clients.get(worker_id)) is not None and worker.state != STATE_MISSING:
        worker.heartbeat = HEARTBEAT_LIVENESS


def log_many(entry: StatsEntry, times_ms: Sequence[float]) -> None:
    """Do what `entry.log(time_ms, 0)` would for each time, at a fraction of the cost."""
    entry.log(times_ms[0], 0)  # type: ignore[arg-type]
    row: Any = entry
    others = times_ms[1:]
    row.num_requests += len(others)
    row.num_reqs_per_sec[int(row.last_request_timestamp)] += len(others)
    row.total_response_time += sum(others)
    row.min_response_time = min(row.min_response_time, min(times_ms))
    row.max_response_time = max(row.max_response_time, max(times_ms))
    for bucket, count in Counter(map(locust.stats.bucket_response_time, others)).items():
        row.response_times[bucket] += count


def shift_report_times(report: dict[str, Any], seconds: int) -> None:
    """Put a worker's report on the master's clock. Locust files requests under the worker's time of day."""
    for entry in (*report["stats"], report["stats_total"]):
        for name in ("start_time", "last_request_timestamp"):
            entry[name] = entry[name] and entry[name] + seconds
        for name in ("num_reqs_per_sec", "num_fail_per_sec"):
            entry[name] = {second + seconds: count for second, count in entry[name].items()}


def guard_start(runner: Runner, guard: Callable[[int], bool]) -> None:
    """Ask `guard` before every change of the user count. Locust has no event that can refuse one."""
    start: Start = runner.start

    def guarded(user_count: int, *args: Any, **kwargs: Any) -> None:
        if guard(user_count):
            start(user_count, *args, **kwargs)

    runner.start = guarded  # type: ignore[method-assign]


def after_parsing(parser: Any, adjust: Callable[[Any], None]) -> None:
    """Have `adjust` edit the parsed options. Locust has no event between parsing them and forking its workers."""
    parse = parser.parse_args

    def parse_and_adjust(*arguments: Any, **keywords: Any) -> Any:
        adjust(options := parse(*arguments, **keywords))
        return options

    parser.parse_args = parse_and_adjust


def stop_csv_writer_at_quit() -> None:
    """Locust closes the files of --csv but leaves their writer running, which then fails if the exit takes a moment."""
    write = StatsCSVFileWriter.stats_writer

    def write_until_quit(self: StatsCSVFileWriter) -> None:
        greenlet = gevent.getcurrent()
        self.environment.events.quit.add_listener(lambda **_: gevent.kill(greenlet))
        write(self)

    StatsCSVFileWriter.stats_writer = write_until_quit  # type: ignore[method-assign]


def adjust_template_args(web_ui: Any, adjust: Callable[[dict[str, Any]], None]) -> None:
    """Edit the start page's arguments, which Locust rebuilds for every request."""
    update = web_ui.update_template_args

    def adjusted() -> None:
        update()
        adjust(web_ui.template_args)

    web_ui.update_template_args = adjusted


def add_error_row(stats: RequestStats, request_type: str, name: str, error: str) -> None:
    """Count a failure in the error table without adding to Aggregated, as `stats.log_error` would."""
    key = StatsError.create_key(request_type, name, error)
    if key not in stats.errors and len(stats.errors) >= MAX_NAMES:
        error = OTHER
        key = StatsError.create_key(request_type, name, error)
    stats.errors.setdefault(key, StatsError(request_type, name, error)).occurred()


def wrap_view(web_ui: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
    """Answer one of Locust's routes with `wrapper(its own view)`, behind the same login."""
    endpoint = f"locust.{name}"
    view = web_ui.app.view_functions[endpoint]
    web_ui.app.view_functions[endpoint] = web_ui.auth_required_if_enabled(lambda: wrapper(view))


def zero_current_rates(when: Callable[[], bool]) -> None:
    """Locust's current rates are those before the last reply, however old that is, so a frozen server keeps its RPS."""

    def zeroed(rate: Any) -> property:
        return property(lambda entry: 0 if when() else rate.fget(entry))

    for name in ("current_rps", "current_fail_per_sec"):
        setattr(StatsEntry, name, zeroed(getattr(StatsEntry, name)))


def forget_cached_stats(stats_view: Any) -> None:
    """Clear the cache from which Locust would answer `/stats/requests` for 2 s or more."""
    stats_view.clear_cache()


def starting_greenlet(web_ui: Any) -> Any:
    """The greenlet in which the last POST to `/swarm` changes the user count."""
    environment = web_ui.environment
    return environment.runner.shape_greenlet if environment.shape_class else web_ui._swarm_greenlet


@contextmanager
def keeping_run_time(web_ui: Any) -> Iterator[None]:
    """Hide the run-time timer from Locust's `/swarm`, which would cancel it."""
    timer, web_ui._run_time_greenlet = web_ui._run_time_greenlet, None
    try:
        yield
    finally:
        web_ui._run_time_greenlet = timer


def call_off_start(web_ui: Any) -> None:
    """End what a POST to `/swarm` has left running: the run-time timer, and a LoadTestShape's ticks."""
    web_ui._cancel_run_time_timer()
    runner = web_ui.environment.runner
    if runner.shape_greenlet is not None:
        runner.shape_greenlet.kill()
        runner.shape_greenlet = runner.shape_last_tick = None
