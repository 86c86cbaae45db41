"""The master's record of one run: totals, the time series, Locust's extra rows and the run directory."""

import time
from typing import Any

from locust.stats import RequestStats

from envusers.analysis.episode_totals import EpisodeTotals
from envusers.analysis.generator import WorkerHealth
from envusers.analysis.measurements import Measurements
from envusers.analysis.replay import ReplayTotals
from envusers.analysis.summary import summarise
from envusers.core.errors import SetupError
from envusers.core.findings import Finding, finding
from envusers.core.histogram import Histogram
from envusers.core.records import OPERATIONS, OUTCOMES, EpisodeRecord
from envusers.core.results import Summary, TimeRow
from envusers.core.tally import CallTally, Tally
from envusers.harness import parent
from envusers.harness.locust_internals import add_error_row, log_many
from envusers.harness.master.prepared_run import PreparedRun
from envusers.harness.master.server_watch import ServerWatch
from envusers.harness.master.silence_probes import SilenceProbes
from envusers.harness.worker.recorder import Usage
from envusers.runs import directory as files
from envusers.runs.directory import RunDirectory

_MOST_TOOL_NAMES = 100_000
_EPISODES_IN_A_BATCH = 500
_TOOLS_PER_ROW = 20
_CHECKPOINT_SHARE = 0.005
_MEMORY_ROWS = {"rss_bytes": "server RSS (MB)", "pss_bytes": "server PSS (MB)"}


class RunResults:
    def __init__(
        self, prepared: PreparedRun, stats: RequestStats, run_time_s: float | None, *, distributed: bool, numbered: bool
    ) -> None:
        """Raises SetupError if the server cannot be watched or the directory made."""
        self.prepared = prepared
        self.measured = Measurements(
            EpisodeTotals(prepared.settings.group_size),
            prepared.seed,
            prepared.episode_command,
            master=WorkerHealth(-1) if distributed else None,
        )
        self.measured.replay = ReplayTotals() if prepared.replay or prepared.has_expected_rewards else None
        self.measured.official_clients = prepared.official_clients()
        self.measured.replicas = prepared.replica_totals()
        self.description = prepared.describe(run_time_s)
        self._ended: list[EpisodeRecord] = []
        self._failed: list[EpisodeRecord] = []
        """The episodes that have failed since the last row."""
        self.rows = self.measured.rows
        """The latest rows of the time series."""
        self.final: Summary | None = None
        """The summary, once the run has ended."""
        self._stats = stats
        self._began = time.monotonic()
        self._interval = Tally()
        self._interval_lag_ms = Histogram()
        self._answered_s: dict[tuple[str, str], float] = {}
        self._in_flight: dict[int, int] = {}
        self._longest_wait_s: dict[int, dict[str, float]] = {}
        self._turns_planned = 0
        self._noted: set[str] = set()
        self._usage = Usage()
        self._checkpoint_due = 0.0
        self._probes = SilenceProbes(prepared.all_servers())
        self.watch = ServerWatch(prepared, self.measured.server, self.measured.replicas)
        try:
            self.directory = RunDirectory(
                prepared.settings.out, prepared.name, dict(self.description), numbered=numbered
            )
        except BaseException:
            self.watch.close()
            raise
        prepared.keep_server_logs(self.directory.path)
        self.measured.notes += prepared.notes
        self.measured.notes += dict.fromkeys(
            note for target in prepared.all_targets() for note in target.facts.get("notes", ())
        )

    def start_clock(self) -> None:
        self._began = time.monotonic()
        self._usage.take()

    def now_s(self) -> float:
        return time.monotonic() - self._began

    def add_report(self, worker: WorkerHealth, report: dict[str, Any]) -> None:
        measured = self.measured
        for op, tool, host, replica, dumped in report["calls"]:
            calls = CallTally.load(dumped)
            measured.tally.add_calls(op, tool, host, calls)
            self._interval.add_calls(op, tool, host, calls)
            measured.replicas.add_calls(host, replica, op, calls)
        for replica in report["passed_over"]:
            measured.replicas.add_passed_over(replica, self.now_s())
        for name, values in report["measures"].items():
            measured.tally.add_measure(name, Histogram.load(values))
        for op, waited_s in report["longest_unanswered_s"].items():
            measured.longest_unanswered_s[op] = max(waited_s, measured.longest_unanswered_s.get(op, 0.0))
        measured.notes += [note for topic, note in report["notes"].items() if topic not in self._noted]
        self._noted.update(report["notes"])
        for host, replica, op, ago_s in report["answered_ago_s"]:
            measured.replicas.add_answer(host, replica, op, self.now_s() - ago_s)
            self._answered_s[host, op] = max(self.now_s() - ago_s, self._answered_s.get((host, op), 0.0))
        measured.errors.merge(report["errors"])
        measured.replies.add(report["replies"])
        for sighting in report["sightings"]:
            measured.sightings.add(*sighting)
        if len(measured.tool_names) < _MOST_TOOL_NAMES:
            measured.tool_names.update(report["tool_names"])
        measured.tools_left_out.update(report["tools_left_out"])
        measured.turns += report["turns"]
        self._turns_planned += report["turns_planned"]
        self._in_flight[worker.number] = report["in_flight"]
        self._longest_wait_s[worker.number] = report["longest_wait_s"]
        lag_ms = Histogram.load(report["lag_ms"])
        self._interval_lag_ms.merge(lag_ms)
        worker.add(lag_ms, *report["usage"])

    def add_row(self, gauges: dict[str, int]) -> TimeRow:
        """Close the current interval: write its episodes and its row of the time series."""
        measured = self.measured
        answered_s, self._answered_s = self._answered_s, {}
        self.count_episodes()
        measured.outages.add(answered_s, self._failed, gauges["sessions"])
        if measured.master is not None:
            measured.master.add(Histogram(), *self._usage.take())
        interval, self._interval = self._interval, Tally()
        lag_ms, self._interval_lag_ms = self._interval_lag_ms, Histogram()
        workers = [worker for worker in measured.workers if not worker.lost]
        busiest = sorted(interval.tools.items(), key=lambda item: -item[1].count)[:_TOOLS_PER_ROW]
        resets = measured.tally.ops.get("reset")
        waits = [wait for worker in workers for wait in self._longest_wait_s.get(worker.number, {}).items()]
        row: TimeRow = {
            "t_s": round(self.now_s(), 3),
            "users": gauges["users"],
            "sessions": gauges["sessions"],
            "queued": gauges["queued"],
            "in_flight": sum(self._in_flight.get(worker.number, 0) for worker in workers),
            "longest_wait_s": {op: round(waited_s, 3) for op, waited_s in sorted(waits)},
            "episodes": {"started": measured.started} | {name: measured.totals.outcomes[name] for name in OUTCOMES},
            "resets": resets.count if resets else 0,
            "turns": measured.turns,
            "turns_planned": self._turns_planned,
            "ops": {op: _interval_figures(calls) for op, calls in interval.ops.items()},
            "tools": {name: _interval_figures(calls) for name, calls in busiest},
            "server": dict(self.watch.figures),
            "generator": {
                "lag_max_ms": round(lag_ms.max, 3) if lag_ms.count else None,
                "cpu_percent": [round(worker.cpu_percent, 1) for worker in measured.workers],
                "rss_bytes": sum(worker.rss_bytes for worker in workers) or None,
            },
        }
        self.rows.append(row)
        measured.replies.close_interval(row["t_s"], row["sessions"])
        for silence in measured.silences.add(row, measured.tally.hosts, answered_s, self._failed):
            self._probes.start(silence)
        self._failed.clear()
        self.directory.append(files.TIMESERIES, [row])
        parent.tell("row", row)
        for figure, name in _MEMORY_ROWS.items():
            if (count := self.watch.figures.get(figure)) is not None:
                self._stats.get(name, "SERVER").log(count / 1e6, 0)
        return row

    def add_episodes(self, ended: list[EpisodeRecord]) -> None:
        """Queue the records. They are counted with each row of the time series, and sooner if there are many."""
        self._ended += ended
        if len(self._ended) >= _EPISODES_IN_A_BATCH:
            self.count_episodes()

    def count_episodes(self) -> None:
        ended, self._ended = self._ended, []
        self.measured.totals.add(ended)
        self.measured.replicas.add_episodes(ended)
        if self.measured.replay is not None:
            self.measured.replay.add(ended)
        self.directory.append(files.EPISODES, ended)
        parent.tell("episodes", ended)
        if not (played := [record for record in ended if record["outcome"] in ("ok", "failed")]):
            return
        # Rows that are logged directly show in Locust's tables and stay out of Aggregated.
        row = self._stats.get("episode (ms)", "EPISODE")
        log_many(row, [(record["end_s"] - record["start_s"]) * 1000 for record in played])
        log_many(self._stats.get("queue wait (ms)", "EPISODE"), [record["queue_s"] * 1000 for record in played])
        for record in played:
            if failure := record.get("failure"):
                self._failed.append(record)
                row.log_error(None)
                if failure["phase"] not in OPERATIONS:
                    add_error_row(self._stats, "EPISODE", failure["phase"], f"{failure['kind']}: {failure['reason']}")

    def add_finding(self, found: Finding) -> None:
        """If the run has ended, its summary and its report are written again."""
        if found not in self.measured.findings:
            self.measured.findings.append(found)
            if self.final is not None:
                self._conclude()

    def summary(self) -> Summary:
        """The final summary, or what it would be if the run stopped now."""
        return self.final or summarise(self.measured, self.prepared.settings, self.prepared.thresholds)

    def checkpoint(self) -> None:
        """Write what `envusers report` needs after a SIGKILL, unless the last write was too recent for its cost."""
        if (began := time.monotonic()) >= self._checkpoint_due:
            self.directory.write(files.CHECKPOINT, {"summary": self.summary(), "histograms": self._histograms()})
            self._checkpoint_due = began + (time.monotonic() - began) / _CHECKPOINT_SHARE

    def _histograms(self) -> dict[str, Any]:
        totals = self.measured.totals
        return {**self.measured.tally.dump(), "episode": totals.duration_ms.dump(), "queue": totals.queue_ms.dump()}

    def _check_that_hosts_are_up(self) -> None:
        """A server that dies just before the end fails too few episodes to show an outage in any other way."""
        for target in self.prepared.all_targets():
            if target.name in self.measured.outages.hosts_to_check():
                try:
                    target.reach()
                except SetupError:
                    self.measured.outages.mark_unreachable(target.name)

    def close(self) -> None:
        """Write the last files."""
        self._check_that_hosts_are_up()
        self._probes.close()
        for server in self.prepared.all_servers():
            self.measured.findings += [finding("server_lost", sentence) for sentence in server.exits()]
        self.watch.close()
        directory = self.directory
        directory.write(files.HISTOGRAMS, self._histograms())
        if self.watch.stacks.samples:
            directory.write(files.STACKS, self.watch.stacks.dump())
        self._conclude()
        if directory.error:
            # On a full disk, removing the checkpoint may free enough space for the summary.
            directory.remove(files.CHECKPOINT)
            self.add_finding(finding("results_not_saved", f"The run directory is incomplete: {directory.error}."))
        directory.remove(files.CHECKPOINT)

    def _conclude(self) -> None:
        self.final = summarise(self.measured, self.prepared.settings, self.prepared.thresholds)
        self.directory.write(files.SUMMARY, self.final)
        if not self.directory.error:
            self._write_report()

    def _write_report(self) -> None:
        from envusers.runs.report import write_report  # Its libraries are slow to load, and only needed now.

        try:
            write_report(self.directory.path, parent.asked.chart_library)
        except OSError as error:
            self.directory.failed(files.REPORT, error)


def _interval_figures(calls: CallTally) -> dict[str, Any]:
    percentiles = {f"p{percent}": calls.ms.percentile(percent) for percent in (50, 95, 99)}
    latencies = {**percentiles, "max": calls.ms.max if calls.ms.count else None}
    counts = {"count": calls.count, "failed": calls.failed, "unanswered": calls.unanswered}
    return counts | {k: v and round(v, 3) for k, v in latencies.items()}
