"""Compares a suite's runs with those of an earlier suite."""

from pathlib import Path

import orjson

from envusers.analysis.compare.changes import Limits
from envusers.core.errors import SetupError
from envusers.core.findings import Finding, finding
from envusers.runs.comparison import PAGE, compare_runs
from envusers.runs.load import load_run


class Baseline:
    """`results` is the JSON file of the earlier suite. Raises SetupError if it is not one."""

    def __init__(self, results: Path, limits: Limits) -> None:
        self._limits = limits
        try:
            self._runs = {
                experiment["name"]: results.parent / attempt["directory"]
                for experiment in orjson.loads(results.read_bytes())["experiments"]
                for attempt in experiment["attempts"]
                if attempt["figures"]
            }
        except (OSError, ValueError, LookupError, TypeError):
            raise SetupError(
                f"--baseline {str(results.parent)!r} has no readable {results.name}: give an earlier suite's --out"
            ) from None

    def findings(self, name: str, directory: Path, chart_library: Path) -> list[Finding]:
        """Compare a run with the last attempt of the experiment of that name. Raises SetupError."""
        if name not in self._runs:
            return [finding("no_baseline", "The baseline has no run of this experiment, so nothing was compared.")]
        before, after = load_run(self._runs[name]), load_run(directory)
        waive = after.description["settings"]["waive"]
        compared = compare_runs(before, after, directory / PAGE, self._limits, waive=waive, chart_library=chart_library)
        return compared.outcome["findings"]
