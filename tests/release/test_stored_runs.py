"""Run directories that the release wrote still open, whole."""

import html
import json
import re
import runpy
import shutil
from pathlib import Path

import pytest
from running import read_lines

from envusers.cli.main import main
from envusers.runs.load import load_run
from envusers.runs.report import write_report

HERE = Path(__file__).parent
STORED = {
    "steps": HERE.parent / "runs/format1",
    "pool": HERE / "runs/pool",
    **{name: HERE / "runs" / name for name in ("killed", "replay")},
}


def copy_of(name, path):
    return Path(shutil.copytree(STORED[name], path))


def assert_holds(found, stored):
    """Everything that was stored is there, with its value. Keys may have been added."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(found[key], value)
    elif isinstance(stored, list):
        for pair in zip(found, stored, strict=True):
            assert_holds(*pair)
    else:
        assert found == stored


@pytest.mark.parametrize("name", ["steps", "pool", "replay"])
def test_a_finished_run_loads_as_it_was_stored(name):
    run, summary = load_run(STORED[name]), json.loads((STORED[name] / "summary.json").read_text())
    assert set(run.summary["notes"]) >= set(summary.pop("notes"))
    assert_holds(run.summary, summary)
    assert_holds(list(run.episodes()), read_lines(STORED[name] / "episodes.jsonl"))
    for op, calls in summary["ops"].items():
        assert run.tally.ops[op].ms.percentile(95) == pytest.approx(calls["ms"]["p95"], rel=0.01)


def test_a_killed_run_loads_from_its_lines_and_its_checkpoint():
    run, lines = load_run(STORED["killed"]), read_lines(STORED["killed"] / "episodes.jsonl")
    checkpoint = json.loads((STORED["killed"] / "checkpoint.json").read_text())["summary"]
    assert (run.summary["verdict"], run.summary["episodes"]["ok"]) == ("invalid", len(lines))
    assert run.summary["episodes"]["incomplete"] == 2
    assert_holds(list(run.episodes()), lines)
    assert_holds(run.summary["ops"], checkpoint["ops"])
    assert run.tally.ops["reset"].ms.percentile(50) == pytest.approx(checkpoint["ops"]["reset"]["ms"]["p50"], rel=0.01)


@pytest.mark.parametrize(("name", "gate_code"), [("steps", 0), ("pool", 0), ("killed", 3)])
def test_a_run_is_reported_and_compared(name, gate_code, tmp_path):
    before, after = copy_of(name, tmp_path / "before"), copy_of(name, tmp_path / "after")
    assert main(["report", str(before)]) == 0
    write_report(after)
    assert main(["compare", str(before), str(after), "--fail-on-regression"]) == gate_code
    for page in (before / "report.html", after / "report.html", after / "compare.html"):
        assert "tool_call" in page.read_text()


@pytest.mark.parametrize("folder", sorted(HERE.glob("studies/*")), ids=lambda folder: folder.name)
def test_a_study_is_reported(folder, tmp_path):
    copy = Path(shutil.copytree(folder, tmp_path / "study"))
    stored = json.loads(next(copy.iterdir()).read_text())
    assert main(["report", str(copy)]) == 0
    page = html.unescape((copy / "report.html").read_text())
    assert [text for text in (stored["headline"], *stored["reasons"]) if text.replace("`", "") not in plain(page)] == []


def plain(page):
    return re.sub(r"</?code>|`", "", page)


def test_the_example_that_reads_a_run(tmp_path, monkeypatch, capsys):
    copy_of("pool", tmp_path / "runs/before")
    monkeypatch.chdir(tmp_path)
    failed = runpy.run_path(str(HERE / "examples/read_a_run.py"))["failed"]
    verdict, reset_ms = capsys.readouterr().out.split()
    assert (verdict, len(failed)) == ("fail", 5) and float(reset_ms) > 0
