"""Exports a run's results as Prometheus metrics. `docs/prometheus.md` lists them."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import accumulate
from typing import Any, Literal, cast

from gevent.pywsgi import WSGIServer
from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from envusers.core.errors import SetupError
from envusers.core.finding_codes import CODES
from envusers.core.findings import outcome_in_words
from envusers.core.histogram import Histogram
from envusers.core.records import OUTCOMES
from envusers.core.results import TimeRow
from envusers.core.server_figures import SERVER_FIGURES
from envusers.core.tally import CallTally
from envusers.harness.master.results import RunResults
from envusers.harness.web.status import summary_so_far

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# 100 microseconds to 1,000 s, which is past the default deadline of a reply.
_BOUNDS_S = (*(float(f"{digit}e{power}") for power in range(-4, 3) for digit in (1, 2, 5)), 1000.0)
_LOAD_GAUGES: dict[Literal["users", "sessions", "queued", "in_flight"], str] = {
    "users": "Locust users.",
    "sessions": "Sessions that the generator holds open.",
    "queued": "Episodes waiting for a reset permit.",
    "in_flight": "Calls waiting for a reply.",
}
_STEP_GAUGES = {
    "wall_s": ("wall", "Wall time of the last whole RL step."),
    "ideal_s": ("ideal", "What the last whole RL step would take against an instant env."),
    "env_cost_s": ("env_cost", "What the env added to the last whole RL step."),
}
_REPLICA_FIGURES: dict[str, tuple[type[CounterMetricFamily | GaugeMetricFamily], str, float, str]] = {
    "episodes": (CounterMetricFamily, "episodes", 1, "Episodes ended, by replica."),
    "failed": (CounterMetricFamily, "episode_failures", 1, "Failed episodes, by replica."),
    "sessions_peak": (GaugeMetricFamily, "sessions_peak", 1, "The most sessions that a replica has held at once."),
    "turn_p50_ms": (GaugeMetricFamily, "turn_median_seconds", 0.001, "The median turn of a replica so far."),
    "memory_bytes": (GaugeMetricFamily, "memory_peak_bytes", 1, "The most memory that a replica has used."),
}


class Exporter(Collector):
    """Renders the results that `current` returns. They change once a second, and are rendered at most that often."""

    def __init__(self, current: Callable[[], RunResults | None]) -> None:
        self._current = current
        self._rendered_for: object = ()
        self._text = b""

    def text(self) -> bytes:
        """Return the body of `/metrics`."""
        results = self._current()
        moment = results and (results, results.rows and results.rows[-1]["t_s"], results.final is None)
        if moment != self._rendered_for:
            self._text, self._rendered_for = generate_latest(self), moment
        return self._text

    def collect(self) -> Iterator[Metric]:
        results = self._current()
        running = results is not None and results.final is None
        yield GaugeMetricFamily("envusers_running", "1 while a run is under way.", running)
        if results is not None:
            families = (*_run(results), *_episodes(results), *_calls(results), *_steps(results), *_generator(results))
            families += tuple(_replicas(results))
            yield from (family for family in families if family.samples)
            if running and results.rows:
                yield from _gauges(results.rows[-1])

    def serve(self, host: str, port: int) -> str:
        """Serve `/metrics` until the process ends, and return its URL. Raises SetupError."""
        server = WSGIServer((host, port), self._answer, log=None)
        try:
            server.start()
        except OSError as error:
            cause = str(error.strerror or error).partition(":")[0]
            raise SetupError(
                f"--metrics-port {port}: cannot listen on {host or '*'} ({cause}): choose another, or 0 for a free one"
            ) from None
        shown = f"[{host}]" if ":" in host else host or "0.0.0.0"
        return f"http://{shown}:{server.server_port}/metrics"

    def _answer(self, environ: Mapping[str, Any], start_response: Callable[..., object]) -> list[bytes]:
        if environ["PATH_INFO"] != "/metrics":
            start_response("404 Not Found", [("Content-Type", "text/plain")])
            return [b"The metrics are at /metrics.\n"]
        start_response("200 OK", [("Content-Type", CONTENT_TYPE)])
        return [self.text()]


def _run(results: RunResults) -> Iterator[Metric]:
    description = results.description
    started = GaugeMetricFamily("envusers_run_start_time_seconds", "When the run began.", labels=["name", "shape"])
    started_at = datetime.fromisoformat(description["started_at"])
    started.add_metric([description["name"], description["shape"]], started_at.timestamp())
    yield started
    if results.final is not None:
        verdicts = {verdict: verdict == results.final["verdict"] for verdict in ("pass", "fail", "invalid")}
        yield _by("verdict", verdicts, GaugeMetricFamily, "verdict", "1 for the verdict of the run that has ended.")
        words = {outcome_in_words(results.final): 1}
        yield _by("text", words, GaugeMetricFamily, "verdict_info", "The verdict in words, in the label.")
    raised = {warning["code"] for warning in summary_so_far(results)["warnings"]}
    warnings = {code: code in raised for code, known in CODES.items() if known.severity == "warning" or code in raised}
    yield _by("code", warnings, GaugeMetricFamily, "warning", "1 for each warning that the run has so far.")


def _episodes(results: RunResults) -> Iterator[Metric]:
    measured, totals = results.measured, results.measured.totals
    yield CounterMetricFamily("envusers_episodes_started", "Episodes started.", measured.started)
    outcomes = {outcome: totals.outcomes[outcome] for outcome in OUTCOMES}
    yield _by("outcome", outcomes, CounterMetricFamily, "episodes", "Episodes ended.")
    # Starting at zero lets `rate` see the first failure of a kind.
    yield _by("kind", totals.failures_by_kind(), CounterMetricFamily, "episode_failures", "Failed episodes.")
    yield CounterMetricFamily("envusers_turns", "Turns played.", measured.turns)
    yield _histograms("episode_duration", "Time of ok and failed episodes, queue included.", {"": totals.duration_ms})
    yield _histograms("queue_wait", "Time that episodes waited in the generator.", {"": totals.queue_ms})
    if returns := totals.returns.count:
        yield GaugeMetricFamily("envusers_reward_mean", "Mean return of ok episodes.", totals.returns.sum / returns)


def _calls(results: RunResults) -> Iterator[Metric]:
    tally = results.measured.tally
    yield from _calls_by("operation", tally.ops)
    yield from _calls_by("tool", tally.tools)


def _calls_by(label: str, tallies: Mapping[str, CallTally]) -> Iterator[Metric]:
    latencies = {name: calls.ms for name, calls in tallies.items()}
    yield _histograms(f"{label}_duration", f"Latency by {label}, failed calls included.", latencies, label)
    failed = {name: calls.failed for name, calls in tallies.items()}
    yield _by(label, failed, CounterMetricFamily, f"{label}_failures", f"Failed calls by {label}.")
    errors = {name: calls.agent_errors for name, calls in tallies.items()}
    yield _by(label, errors, CounterMetricFamily, f"{label}_agent_errors", f"Agent errors by {label}.")


def _replicas(results: RunResults) -> Iterator[Metric]:
    rows: Sequence[Mapping[str, Any]] = results.measured.replicas.rows()
    for key, (kind, name, scale, text) in _REPLICA_FIGURES.items():
        values = {row["name"]: row[key] * scale for row in rows if row[key] is not None}
        yield _by("replica", values, kind, f"replica_{name}", text)


def _steps(results: RunResults) -> Iterator[Metric]:
    if steps := results.measured.steps:
        yield CounterMetricFamily("envusers_rl_steps", "Whole RL steps played.", len(steps))
        for key, (name, text) in _STEP_GAUGES.items():
            yield GaugeMetricFamily(f"envusers_rl_step_{name}_seconds", text, cast(float, steps[-1].get(key)))


def _generator(results: RunResults) -> Iterator[Metric]:
    workers = results.measured.workers
    lag_ms = Histogram()
    for worker in workers:
        lag_ms.merge(worker.lag_ms)
    yield _histograms("generator_lag", "How late the workers' event loops ran.", {"": lag_ms})
    lost = sum(worker.lost for worker in workers)
    states = {"present": len(workers) - lost, "lost": lost}
    yield _by("state", states, GaugeMetricFamily, "generator_workers", "Workers that took part in the run.")


def _gauges(row: TimeRow) -> Iterator[Metric]:
    for name, text in _LOAD_GAUGES.items():
        yield GaugeMetricFamily(f"envusers_{name}", text, row[name])
    longest_s = max(row["longest_wait_s"].values(), default=0)
    yield GaugeMetricFamily("envusers_longest_wait_seconds", "How long the oldest waiting call has waited.", longest_s)
    for figure in SERVER_FIGURES:
        if figure.gauge and (value := row["server"].get(figure.key)) is not None:
            text = f"{'The machine of the server' if figure.of_machine else 'The server'}: {figure.label}."
            if figure.unit == "percent":
                value, text = value / 100, f"{text} A value of 1 stands for 100%."
            yield GaugeMetricFamily(f"envusers_server_{figure.gauge}", text, value)
    generator = row["generator"]
    if generator["rss_bytes"] is not None:
        yield GaugeMetricFamily("envusers_generator_rss_bytes", "Memory of the workers.", generator["rss_bytes"])
        busiest = max(generator["cpu_percent"]) / 100
        yield GaugeMetricFamily("envusers_generator_busiest_cpu_cores", "CPU use of the busiest worker.", busiest)


def _by(
    label: str, values: Mapping[Any, float], kind: type[CounterMetricFamily | GaugeMetricFamily], name: str, text: str
) -> Metric:
    family = kind(f"envusers_{name}", text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def _histograms(name: str, text: str, histograms_ms: Mapping[str, Histogram], label: str | None = None) -> Metric:
    family = HistogramMetricFamily(f"envusers_{name}_seconds", text, labels=[label] if label else [])
    for key, histogram in histograms_ms.items():
        if histogram.count:
            family.add_metric([key] if label else [], list(_buckets(histogram)), histogram.sum / 1000)
    return family


def _buckets(histogram_ms: Histogram) -> Iterable[tuple[str, int]]:
    """Return the cumulative counts at the fixed bounds. A value within 0.5% of a bound may fall on either side."""
    counts, before = [0] * (len(_BOUNDS_S) + 1), 0
    for value_ms, seen in histogram_ms.cumulative():
        counts[bisect_left(_BOUNDS_S, value_ms / 1000)] += seen - before
        before = seen
    return zip((*map(str, _BOUNDS_S), "+Inf"), accumulate(counts), strict=True)
