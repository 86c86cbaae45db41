"""The private parts of Locust that could change without an error, and so need more than a run that ends well.

The web UI's are exercised in `web/`, and a worker's reports in `test_endings.py` and `test_distributed.py`.
"""

import sys

SCRIPT = """
    import locust
    import gevent
    from gevent.pool import Group
    from locust.env import Environment

    from envusers.core.tally import MAX_NAMES
    from envusers.harness import locust_internals as internals

    class Sleeper(locust.User):
        @locust.tag("wanted")
        @locust.task
        def sleep(self):
            gevent.sleep(600)

        @locust.task
        def other(self):
            pass

    environment = Environment(user_classes=[Sleeper], tags=["wanted"])
    internals.filter_tasks_by_tags(environment)
    assert Sleeper.tasks == [Sleeper.sleep]

    waiting, running = users = [Sleeper(environment), Sleeper(environment)]
    for user in users:
        user.start(Group())
    gevent.sleep(0)
    assert all(map(internals.mark_waiting, users))
    internals.mark_running(running)
    assert [user.stop(force=False) for user in users] == [True, False]
    internals.mark_running(running)
    assert internals.is_stopping(running) and not internals.mark_waiting(running)

    runner, asked = environment.create_local_runner(), []
    internals.guard_start(runner, lambda count: asked.append(count) or count < 3)
    for count in (2, 3):
        runner.start(count, spawn_rate=100, wait=False)
        runner.spawning_greenlet.join()
    assert (asked, runner.user_count) == ([2, 3], 2)

    stats = environment.stats
    for number in range(MAX_NAMES + 50):
        internals.add_error_row(stats, "EPISODE", "turn", f"error {number}")
    assert (len(stats.errors), stats.total.num_failures) == (MAX_NAMES + 1, 0)
    assert sum(error["occurrences"] for error in stats.serialize_errors().values()) == MAX_NAMES + 50

    times_ms = [3.4, 114.6, 0.2, 5678.0, 114.6]
    one_by_one, at_once = (locust.stats.StatsEntry(stats, "episode", "EPISODE") for _ in range(2))
    for time_ms in times_ms:
        one_by_one.log(time_ms, 0)
    internals.log_many(at_once, times_ms)
    for name in ("num_requests", "min_response_time", "max_response_time", "response_times"):
        assert getattr(at_once, name) == getattr(one_by_one, name)
    assert (sum(at_once.num_reqs_per_sec.values()), round(at_once.avg_response_time, 2)) == (5, 1182.16)

    stats.log_request("WS", "reset", 5, 0)
    [second] = stats.total.num_reqs_per_sec
    report = {"stats": stats.serialize_stats(), "stats_total": stats.total.get_stripped_report()}
    internals.shift_report_times(report, 7200)
    entry = locust.stats.StatsEntry.unserialize(report["stats_total"], stats)
    assert (entry.num_reqs_per_sec, int(entry.last_request_timestamp)) == ({second + 7200: 1}, second + 7200)
"""


def test_they_work_as_we_rely_on(cli):
    assert cli.spawn(sys.executable, cli.write("internals.py", SCRIPT)).wait().code == 0
