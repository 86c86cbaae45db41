"""Plays a suite's experiments one after another, and saves the results after each."""

import contextlib
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from time import monotonic
from typing import cast

import orjson

from envusers.core.errors import SetupError
from envusers.core.findings import Outcome, outcome_of
from envusers.core.results import Summary
from envusers.core.secrets import worth_hiding
from envusers.core.text import one_line
from envusers.launch.warm import WarmProcess
from envusers.runs.directory import claim_directory, replace_file
from envusers.runs.page import share_chart_library
from envusers.suite.baseline import Baseline
from envusers.suite.experiments import Experiment
from envusers.suite.results import (
    Attempt,
    AttemptVerdict,
    ExperimentResult,
    as_json,
    as_junit,
    figures_of,
)
from envusers.transport.headers import auth_headers

RESULTS = "suite.json"
JUNIT = "junit.xml"


class Suite:
    """`say` is given the lines of progress. Raises SetupError if the results cannot be written."""

    def __init__(
        self,
        experiments: Sequence[Experiment],
        out: str | None,
        junit: str | None,
        say: Callable[[str], None],
        baseline: Baseline | None = None,
    ) -> None:
        self._baseline = baseline
        self.results = [ExperimentResult(experiment.name, one_line(str(experiment.file))) for experiment in experiments]
        self.directory = claim_directory(out, "suite", RESULTS, *([] if junit else [JUNIT]))
        self._experiments, self._say = experiments, say
        self._began = monotonic()
        copy = os.environ.get("TEST_OUTPUT_JSON")
        self._json_paths = [self.directory / RESULTS, *([Path(copy)] if copy else [])]
        self._junit_path = Path(junit) if junit else self.directory / JUNIT
        try:
            self._save()
        except SetupError:
            (self.directory / RESULTS).unlink()
            raise

    def run(self) -> None:
        """Play every experiment. Retries come last, when a passing disturbance is more likely to be over."""
        with WarmProcess() as self._warm:
            self._run()

    def _run(self) -> None:
        for number in range(1, max(experiment.retries for experiment in self._experiments) + 2):
            for position, (experiment, result) in enumerate(zip(self._experiments, self.results, strict=True), 1):
                if result.verdict != "pass" and number <= experiment.retries + 1:
                    again = f", attempt {number} of {experiment.retries + 1}" if number > 1 else ""
                    self._say(f"[{position}/{len(self.results)}] {experiment.name}{again}")
                    slug = re.sub(r"[^A-Za-z0-9_]+", "-", experiment.name)[:80].strip("-")
                    self._attempt(experiment, result, f"{position:02}-{slug}/attempt-{number}")

    def _attempt(self, experiment: Experiment, result: ExperimentResult, folder: str) -> None:
        began, figures, outcome = monotonic(), None, outcome_of([])
        verdict: AttemptVerdict = "interrupted"
        reasons = ["The suite was stopped during this experiment."]
        try:
            summary, outcome = self._play(experiment, (self.directory / folder).absolute())
            verdict, reasons, figures = (
                cast(AttemptVerdict, outcome["verdict"]),
                outcome["reasons"],
                figures_of(summary),
            )
        except (SetupError, OSError) as error:
            verdict, reasons = "error", [str(error)]
        finally:
            reasons = [one_line(reason, 1000, secrets_of(experiment)) for reason in reasons]
            for each in (*outcome["warnings"], *outcome["findings"]):
                each["message"] = one_line(each["message"], 1000, secrets_of(experiment))
            attempt = Attempt(
                verdict, reasons, folder, monotonic() - began, figures, outcome["warnings"], outcome["findings"]
            )
            result.attempts.append(attempt)
            self._save()
        self._say("\n    ".join([f"  {attempt.verdict_text} in {attempt.time_taken:.1f} s", *attempt.sentences]))

    def _play(self, experiment: Experiment, directory: Path) -> tuple[Summary, Outcome]:
        host = [f"--host={experiment.host}"] if experiment.host else []
        server = experiment.server.arguments() if experiment.server else []
        library = share_chart_library(self.directory.absolute())
        with contextlib.chdir(experiment.file.absolute().parent):
            spec = self._warm.parse([experiment.run, *experiment.arguments, *server, *host])
            summary = self._warm.start(spec, directory, live=False, chart_library=library).wait().summary
        if self._baseline is None or summary["verdict"] != "pass":
            return summary, summary
        findings = [*summary["findings"], *self._baseline.findings(experiment.name, directory, library)]
        return summary, outcome_of(findings, strict=spec.settings.strict, waive=spec.settings.waive, doubts_first=True)

    def _save(self) -> None:
        results = orjson.dumps(as_json(self.results, monotonic() - self._began), option=orjson.OPT_INDENT_2) + b"\n"
        for path in self._json_paths:
            _write(path, results)
        _write(self._junit_path, as_junit(self.results))


def _write(path: Path, content: bytes) -> None:
    """Replace the file, unless it is a link or a device such as /dev/stdout. Those are written to."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink() or (path.exists() and not path.is_file()):
            path.write_bytes(content)
        else:
            replace_file(path, content)
    except OSError as error:
        raise SetupError(f"cannot write {path} ({error.strerror}): choose another place for it") from None


def secrets_of(experiment: Experiment) -> list[str]:
    headers = auth_headers(os.environ).values()
    return worth_hiding([*experiment.secrets, *(value.rpartition(" ")[2] for value in headers)])
