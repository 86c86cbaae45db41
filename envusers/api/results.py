"""What the Python functions return."""

import os
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

from envusers.core.errors import EXIT_CODES, ExitCode, Verdict
from envusers.core.findings import Finding, Outcome, RunWarning, outcome_in_words
from envusers.runs import blocks, load
from envusers.runs.directory import REPORT
from envusers.runs.wording import describe_finding, describe_target, explain_pass

_COLORS = {"pass": "#1a7f37", "fail": "#cf222e", "invalid": "#9a6700", "info": "#0969da"}


class Result:
    """The outcome of a study or a run. A notebook shows its verdict and its headline figures."""

    def __init__(self, summary: Mapping[str, Any], directory: Path, page: str = REPORT) -> None:
        self.summary: dict[str, Any] = dict(summary)
        """The content of the command's JSON file, such as `summary.json` or `soak.json`."""
        self.directory = directory.absolute()
        """The folder that holds that file and `report.html`."""
        self.report = self.directory / page
        """The page."""

    @property
    def verdict(self) -> Verdict:
        """This is "pass", "fail" or "invalid". It is "info" for an answer that is neither good nor bad."""
        verdict: Verdict = self.summary["verdict"]
        return verdict

    @property
    def reasons(self) -> list[str]:
        """The sentences that say why the verdict is "fail" or "invalid"."""
        return list(self.summary["reasons"])

    @property
    def warnings(self) -> list[RunWarning]:
        """What to read before trusting a pass. Each warning has a `code` and a `message`."""
        return list(self.summary["warnings"])

    @property
    def findings(self) -> list[Finding]:
        """All that was found, the worst first. Each has a `code`, a `severity`, a `message` and a `remedy`."""
        return list(self.summary["findings"])

    @property
    def _outcome(self) -> Outcome:
        return Outcome(verdict=self.verdict, reasons=self.reasons, warnings=self.warnings, findings=self.findings)

    def assert_passed(self) -> None:
        """Raise AssertionError with the reasons, unless the command would have exited with 0."""
        __tracebackhide__ = True  # pytest then points at the caller's line.
        if EXIT_CODES[self.verdict] != ExitCode.PASS:
            heading = f"The verdict is {outcome_in_words(self._outcome)}."
            raise AssertionError("\n".join([heading, *map(describe_finding, self.findings), f"Report: {self.report}"]))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {outcome_in_words(self._outcome)} in {self.directory}>"

    def _repr_html_(self) -> str:
        badge = escape(outcome_in_words(self._outcome))
        sentences = [each for each in self._sentences() if each not in self.reasons]
        sentences += map(describe_finding, self.findings)
        # The two classes stop Jupyter from reading a server's words between dollar signs as a formula.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f'<p><strong style="color: {_COLORS[self.verdict]}">{badge}</strong></p>'
            + "".join(f"<p>{escape(sentence)}</p>" for sentence in sentences)
            + "".join(map(_table, self._tables()))
            + f"<p>Report: <code>{escape(str(self.report))}</code></p></div>"
        )

    def _sentences(self) -> list[str]:
        about = ["This answer is about the bundled demo server."] if self.summary.get("bundled_server") else []
        return [*about, *self.summary["answer"]]

    def _tables(self) -> list[list[list[str]]]:
        return []


class RunResult(Result):
    """The outcome of one run, with its episodes and its histograms."""

    def __init__(self, saved: load.SavedRun) -> None:
        super().__init__(saved.summary, saved.path)
        self._summary = saved.summary
        self.description = saved.description
        """The content of `run.json`, which has the options, the seed and the versions."""
        self.tally = saved.tally
        """The histograms, as in `tally.ops["reset"].ms.percentile(...)`."""

    def episodes(self) -> list[dict[str, Any]]:
        """Read one dict for each episode, in the order in which they ended. `pandas.DataFrame` accepts the list."""
        return load.read_episodes(self.directory)

    def _sentences(self) -> list[str]:
        return [f"The run tested {describe_target(self.description)}.", *explain_pass(self._summary)]

    def _tables(self) -> list[list[list[str]]]:
        tiles = [list(column) for column in zip(*blocks.tiles(self._summary).figures, strict=True)]
        return [tiles, blocks.operations_table(self._summary).as_text(blocks.BRIEF_COLUMNS)]


def load_run(path: str | os.PathLike[str]) -> RunResult:
    """Open the directory of a run, even one that was killed. Raises SetupError if it cannot be read.

    Example::

        episodes = envusers.load_run("runs/baseline").episodes()
    """
    return RunResult(load.load_run(path))


def _table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header. A table with no other row is left out."""
    lines = (
        "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row)
        for row, tag in zip(rows, ["th", *["td"] * len(rows)], strict=False)
    )
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>" if rows[1:] else ""
