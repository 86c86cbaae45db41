"""Adds our tabs, pages and metrics to Locust's web UI."""

import csv
import io
import time
from importlib.resources import files
from pathlib import Path
from typing import Any

from flask import Blueprint, Response, abort, jsonify, request, send_file
from locust.runners import STATE_CLEANUP, STATE_RUNNING, STATE_SPAWNING, STATE_STOPPING

from envusers.core.text import as_cell
from envusers.harness.locust_internals import forget_cached_stats, wrap_view, zero_current_rates
from envusers.harness.master.coordinator import Coordinator
from envusers.harness.master.results import RunResults
from envusers.harness.web.metrics import CONTENT_TYPE, Exporter
from envusers.harness.web.start_form import StartForm
from envusers.harness.web.statistics import readable_rows
from envusers.harness.web.status import is_silent, status_of
from envusers.harness.web.tabs import TEMPLATE_ARGS, tab_rows
from envusers.runs.directory import REPORT
from envusers.runs.page import plotly_js_path

_RATE_WINDOW_S = 10
_PAGES = files("envusers.dashboards") / "pages"
_ASSETS = {"page.css": "text/css", **dict.fromkeys(("live.js", "banner.js", "status.js"), "text/javascript")}
_LIVE_POLICY = "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src data: blob:; base-uri 'none'"


def add_pages(coordinator: Coordinator, web_ui: Any, metrics_port: int | None) -> None:
    """`web_ui` is None in a headless run. Raises SetupError for a busy port."""
    exporter = Exporter(lambda: coordinator.results)
    if metrics_port is not None:
        host = coordinator.options["web_host"]
        coordinator.printer.say(f"Prometheus metrics at {exporter.serve('' if host == '*' else host, metrics_port)}")
    if web_ui is not None:
        StartForm(web_ui, coordinator)
        _Pages(coordinator, web_ui, exporter)


class _Pages:
    def __init__(self, coordinator: Coordinator, web_ui: Any, exporter: Exporter) -> None:
        self._coordinator = coordinator
        self._web_ui = web_ui
        self._exporter = exporter
        self._report: Path | None = None
        self._phase: object = None
        self._reset_during: RunResults | None = None
        coordinator.environment.events.reset_stats.add_listener(self._note_reset)
        # The harness added its listener earlier, so the report has been written by the time this one is called.
        coordinator.environment.events.test_stop.add_listener(self._note_report)
        zero_current_rates(when=self._is_idle)
        web_ui.template_args.update(TEMPLATE_ARGS)
        wrap_view(web_ui, "index", _with_banner)
        wrap_view(web_ui, "request_stats", self._stats_with_tabs)
        for name in ("request_stats_csv", "failures_stats_csv", "exceptions_csv"):
            wrap_view(web_ui, name, _without_formulas)
        blueprint = Blueprint("envusers", __name__, url_prefix=coordinator.options["web_base_path"])
        for rule, view in (
            ("/metrics", self._metrics),
            ("/envusers/live", _live_page),
            ("/envusers/rows", self._rows),
            ("/envusers/status", self._status),
            ("/envusers/report", self._latest_report),
            ("/envusers/assets/<name>", _asset),
        ):
            blueprint.add_url_rule(rule, view_func=web_ui.auth_required_if_enabled(view))
        web_ui.app.register_blueprint(blueprint)

    def _is_idle(self) -> bool:
        """Whether the server has stopped answering, or no call has ended within the window of Locust's rates."""
        if (run := self._coordinator.run) is None:
            return False
        last = self._coordinator.runner.stats.last_request_timestamp
        return is_silent(run.results) or (last is not None and time.time() - last > _RATE_WINDOW_S)

    def _note_report(self, **_: Any) -> None:
        if (results := self._coordinator.results) is not None and results.final is not None:
            self._report = (results.directory.path / REPORT).absolute()

    def _note_reset(self) -> None:
        if (run := self._coordinator.run) is not None and run.results is not self._reset_during:
            run.results.measured.notes.append(
                "Locust's tables were reset during the run. The summary and the verdict still cover the whole run."
            )
        self._reset_during = self._coordinator.results

    def _stats_with_tabs(self, stats: Any) -> Response:
        coordinator = self._coordinator
        state = coordinator.runner.state
        # Locust's page polls only while the state is spawning or running, and it has to get the final figures.
        if state in (STATE_CLEANUP, STATE_STOPPING) or (coordinator.run is not None and state != STATE_SPAWNING):
            state = STATE_RUNNING
        # Locust's cached counts would be older than our latencies, which change with each row.
        results = coordinator.results
        if (phase := (state, results, results and results.rows and results.rows[-1]["t_s"])) != self._phase:
            self._phase = phase
            forget_cached_stats(stats)
        report = stats().json
        rows = readable_rows(report["stats"], None if results is self._reset_during else results)
        tabs = tab_rows(results)
        return jsonify({**report, "stats": rows, "state": state, "extended_stats": tabs})

    def _status(self) -> dict[str, Any]:
        """Describe the latest run, with the two fields of the start form that Locust's page loses track of."""
        coordinator = self._coordinator
        if (results := coordinator.results) is None:
            return {"run": None, "status": None}
        run_time_s = coordinator.options.get("run_time")
        return {
            "run": results.directory.path.name,
            "ended": results.final is not None,
            "status": status_of(results),
            "host": coordinator.environment.host,
            "run_time": run_time_s and f"{run_time_s}s",
        }

    def _metrics(self) -> Response:
        return Response(self._exporter.text(), content_type=CONTENT_TYPE)

    def _rows(self) -> dict[str, Any]:
        """Give the live page the rows later than `after` seconds, or all rows if its `run` is not the latest run."""
        news, results = self._status(), self._coordinator.results
        after_s = request.args.get("after", -1.0, float) if request.args.get("run") == news["run"] else -1.0
        return news | {"rows": [row for row in (results.rows if results else ()) if row["t_s"] > after_s]}

    def _latest_report(self) -> Response:
        if self._report is None or not self._report.is_file():
            abort(404, "There is no report yet. One is written when a run ends.")
        return send_file(self._report)


def _with_banner(index: Any) -> Any:
    """Put our links and the run's status above Locust's page, which has no place for them."""
    page = index()
    if not isinstance(page, str):
        return page
    return page.replace("<body>", "<body>" + (_PAGES / "banner.html").read_text("utf-8"), 1)


def _without_formulas(download: Any) -> Response:
    """An exception's message may quote the server, and a spreadsheet would run a cell that starts like a formula."""
    response: Response = download()
    rows = csv.reader(io.StringIO(response.get_data(as_text=True), newline=""))
    text = io.StringIO()
    csv.writer(text).writerows(map(as_cell, row) for row in rows)
    response.set_data(text.getvalue())
    return response


def _live_page() -> Response:
    return Response((_PAGES / "live.html").read_bytes(), headers={"Content-Security-Policy": _LIVE_POLICY})


def _asset(name: str) -> Response:
    if name == "plotly.js":
        return send_file(plotly_js_path())
    if name not in _ASSETS:
        abort(404)
    return Response((_PAGES / name).read_bytes(), mimetype=_ASSETS[name])
