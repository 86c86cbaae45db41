import os
import pty
import subprocess
import sys

import pytest
from running import think, turns

from envusers.runs.console import format_summary
from envusers.runs.load import load_run
from envusers.runs.progress import progress_bar, progress_line


def test_a_log_gets_one_screen_that_ends_with_the_verdict_and_the_report(cli):
    run = cli.run("-u", 8, *think(0.5), *turns(5))
    lines = run.output.replace(str(run.out), "out").splitlines()
    assert len(lines) <= 30 and max(map(len, lines)) <= 120
    assert "the bundled demo server" in lines[1]
    assert "    2 s  episodes " in run.output
    assert not [word for word in ("/INFO/", "Aggregated", "\x1b", "\r") if word in run.output]
    assert (lines[-4], lines[-1]) == ("Verdict: PASS", "Report: out/report.html")


def test_a_terminal_gets_a_bar_that_is_gone_before_the_summary(tmp_path):
    ours, theirs = pty.openpty()
    options = ["--max-lag-ms", 0, *think(0.5), *turns(3)]
    command = [sys.executable, "-m", "envusers", "run", *map(str, options)]
    subprocess.run(command, cwd=tmp_path, stdin=subprocess.DEVNULL, stdout=theirs, timeout=90, check=True)
    os.set_blocking(ours, False)
    with open(ours, "rb") as terminal, open(theirs, "rb"):
        _, first_bar, *_, summary = terminal.read().decode().split("\r\x1b[K")
    assert first_bar.startswith("[--------------------]   0%") and "\n" not in first_bar
    assert "Verdict: PASS" in summary and "[" not in summary


@pytest.mark.parametrize("width", [40, 79, 120])
def test_progress_fits_the_width_and_keeps_the_failures(saved, width):
    episodes = {"started": 10**6, "ok": 10**5, "failed": 1234}
    row = {**saved.read("timeseries.jsonl")[1], "episodes": episodes, "turns": 10**7, "turns_planned": 10**8}
    assert len(progress_bar(row, 0.5, width)) <= width >= len(progress_line(row, width))
    assert progress_bar(row, 0.5, width).startswith("[##########----------]  50%")
    assert width < 79 or "(1,234 failed), " in progress_line(row, width)


def test_an_error_of_many_tools_is_shown_once_with_its_blame_and_its_override(saved):
    error = {"op": "tool_call", "blamed": "agent", "evidence": "refusal", "why": "It was refused.", "count": 3}
    errors = [
        {**error, "tool": tool, "words": f"{tool}: no stock", "override": "--server-error stock"} for tool in "ab"
    ]
    summary = {**load_run(saved.path).summary, "failure_rows": [], "errors": errors}
    assert (
        "Error      6 calls to a and b, blamed on the agent. It was refused.\n"
        "           3 calls to a: a: no stock\n"
        "           3 more calls got similar words, which are in summary.json.\n"
        "           To blame the server, add: --server-error stock\n\n"
    ) in format_summary(summary, detailed=False)
