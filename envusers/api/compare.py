"""`envusers compare` as a Python function."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from envusers.api.results import Result, RunResult
from envusers.runs.comparison import PAGE, compare_runs, read_limits
from envusers.runs.load import load_run

RunOrDirectory = RunResult | str | os.PathLike[str]


def compare(
    a: RunOrDirectory,
    b: RunOrDirectory,
    *,
    tolerance: float | str = "10%",
    floor: str = "2ms",
    out: str | os.PathLike[str] | None = None,
    strict: bool = False,
    waive: str | Sequence[str] = (),
) -> Result:
    """Judge run `b` against the baseline `a`, as `envusers compare` does. Each is a result or a run's directory.

    The verdict is "fail" for a regression, and "invalid" if the runs cannot tell. Raises SetupError.

    Example::

        envusers.compare("runs/baseline", envusers.run(host="localhost:8000", users=64, seed=1)).assert_passed()
    """
    limits = read_limits(str(tolerance), str(floor))
    first, second = (load_run(run.directory if isinstance(run, Result) else run) for run in (a, b))
    page = Path(out).expanduser() if out else second.path / PAGE
    codes = [waive] if isinstance(waive, str) else waive
    comparison = compare_runs(first, second, page, limits, strict=strict, waive=codes)
    summary = {
        **comparison.outcome,
        "headline": comparison.headline,
        "answer": [f"{comparison.headline}.", *comparison.sentences()],
        "not_tested": comparison.not_tested(),
        "figures": [asdict(figure) for figure in comparison.figures],
    }
    return Result(summary, page.parent, page.name)
