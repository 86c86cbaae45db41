"""Prints a run's plan, its progress and its summary."""

import logging
import shutil
import sys
from collections.abc import Mapping
from typing import Any, TextIO

from envusers.analysis.server import describe_watched
from envusers.harness.master.estimates import share_done, when_episodes_end
from envusers.harness.master.results import RunResults
from envusers.runs.console import format_summary
from envusers.runs.directory import REPORT
from envusers.runs.layout import WIDTH, labelled
from envusers.runs.progress import describe_waiting, is_stalled, plan_lines, progress_bar, progress_line

_ERASE_LINE = "\r\x1b[K"
_FIRST_LINES_S = (2, 15, 60)
_LATER_LINES_EVERY_S = 120
_DETAILED_LINES_EVERY_S = 2


class Printer:
    """A terminal gets one progress bar that is redrawn. A log gets a line now and then."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options
        self._printed_notes: list[str] = []
        self._next_line_s = 0.0
        self._troubles = (False, False)
        self._bar_is_shown = False
        for handler in logging.getLogger().handlers:
            handler.addFilter(self._before_logging)

    @property
    def _stream(self) -> TextIO:
        # With --json, standard output is reserved for Locust's JSON.
        return sys.stderr if self._options.get("json") else sys.stdout

    @property
    def _detailed(self) -> bool:
        # Plain `locust` has no --verbose, and prints everything.
        return bool(self._options.get("verbose", True))

    def say(self, text: str) -> None:
        self._erase_bar()
        self._write(text + "\n")

    def print_plan(self, results: RunResults) -> None:
        self._printed_notes = [*results.prepared.notes, *results.watch.notes]
        self._next_line_s, self._troubles = _FIRST_LINES_S[0], (False, False)
        lines = [*plan_lines(results.description, results.directory.path, when_episodes_end(results.prepared))]
        if watched := results.measured.server.watched:
            lines.append(labelled("Watching", describe_watched(watched)))
        self.say("\n".join([*lines, *(labelled("Note", note) for note in self._printed_notes)]))

    def print_progress(self, results: RunResults) -> None:
        row = results.rows[-1]
        stalled = is_stalled(row, results.measured.tally.ops)
        before, self._troubles = self._troubles, (bool(row["episodes"]["failed"]), stalled)
        if stalled and not before[1]:
            self.say(f"{row['t_s']:5.0f} s  {describe_waiting(row)}")
        if self._stream.isatty() and not self._detailed:
            share = share_done(results.prepared, results.description["run_time_s"], row)
            self._write(_ERASE_LINE + progress_bar(row, share, min(shutil.get_terminal_size().columns, WIDTH) - 1))
            self._bar_is_shown = True
        elif (t_s := round(row["t_s"])) >= self._next_line_s or self._troubles[0] > before[0]:
            self.say(progress_line(row, WIDTH))
            every_s = _DETAILED_LINES_EVERY_S if self._detailed else _LATER_LINES_EVERY_S
            self._next_line_s = min(s for s in (*_FIRST_LINES_S, t_s - t_s % every_s + every_s) if s > t_s)

    def print_summary(self, results: RunResults) -> None:
        summary = results.summary().copy()
        if not self._detailed:
            summary["notes"] = [note for note in summary["notes"] if note not in self._printed_notes]
        report = results.directory.path / REPORT
        last_line = f"Report: {report}" if report.exists() else f"Results: {results.directory.path}"
        self.say(f"\n{format_summary(summary, detailed=self._detailed)}\n{last_line}")

    def _before_logging(self, _record: logging.LogRecord) -> bool:
        self._erase_bar()
        return True

    def _erase_bar(self) -> None:
        if self._bar_is_shown:
            self._bar_is_shown = False
            self._write(_ERASE_LINE)

    def _write(self, text: str) -> None:
        encoding = self._stream.encoding or "utf-8"
        try:
            print(text.encode(encoding, "replace").decode(encoding), end="", file=self._stream, flush=True)
        except OSError:
            logging.getLogger("envusers").debug("Standard output is closed; the results are in the run directory.")
