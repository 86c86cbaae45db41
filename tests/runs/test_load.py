import shutil

import pytest
from running import read_lines, think, turns
from servers import wait_for

from envusers.cli.main import main
from envusers.runs.load import load_run
from envusers.runs.report import write_report


@pytest.mark.parametrize("ending", [b"", b"\n\n \n", b'\n{"index": 1'])
def test_the_way_in_which_a_file_ends_loses_no_episode(saved, ending):
    episodes, path = saved.read("episodes.jsonl"), saved.path / "episodes.jsonl"
    path.write_bytes(path.read_bytes().rstrip() + ending)
    assert [each["index"] for each in load_run(saved.path).episodes()] == [each["index"] for each in episodes]


def test_a_run_of_format_1_opens_whole(saved):
    run = load_run(saved.path)
    assert run.description["format"] == 1
    assert [(each["code"], each["message"]) for each in run.summary["findings"]] == [
        ("run_failed", reason) for reason in saved.read("summary.json")["reasons"]
    ]
    assert list(run.rows()) == saved.read("timeseries.jsonl")
    for group, tallies in (("ops", run.tally.ops), ("tools", run.tally.tools)):
        assert {name: calls.ms.statistics() for name, calls in tallies.items()} == {
            name: calls["ms"] for name, calls in run.summary[group].items()
        }
    page = saved.report()
    assert all(any(series["y"] for series in chart["series"]) for chart in page.charts.values())


def test_a_killed_run_is_invalid_and_agrees_with_its_lines(cli, read_page):
    process = cli.start("-u", 4, "-t", 60, *turns(2), *think(0.02), "--threshold", "reset.p95<60s")
    process.wait_for_row(lambda row: row["episodes"]["ok"])
    wait_for((process.out / "checkpoint.json").exists)
    process.kill()
    for name in ("episodes.jsonl", "timeseries.jsonl"):
        with (process.out / name).open("a") as file:
            file.write('{"index": 9')
    lines = read_lines(process.out / "episodes.jsonl")

    assert cli.command("report", process.out).wait().code == 0
    assert (
        "INVALID This run cannot judge the server Cannot tell (run_broken): The run did not end"
        in read_page(process.out / "report.html").text
    )
    summary = load_run(process.out).summary
    episodes = summary["episodes"]
    assert episodes["ok"] == len(lines) > 0
    assert episodes["started"] == episodes["ok"] + episodes["incomplete"]
    assert summary["thresholds"] == []
    assert not (process.out / "summary.json").exists()


def test_lines_outrank_an_older_checkpoint(saved):
    error = {"op": "tool_call", "tool": "t", "words": "no", "count": 67, "blamed": "agent", "evidence": "agent"}
    errors = [{**error, "refused_in_log": 0, "why": "", "override": ""}]
    saved.update("summary.json", errors=errors, warnings=[{"code": "mostly_refused", "message": "Most were."}])
    final = load_run(saved.path).summary
    early = {**final, "episodes": {**final["episodes"], "started": 1, "failed": 0}, "rl_steps": final["rl_steps"][:1]}
    saved.write("checkpoint.json", {"summary": early, "histograms": saved.read("histograms.json")})
    (saved.path / "summary.json").unlink()
    summary = load_run(saved.path).summary
    for key in ("episodes", "failures", "ops", "hosts", "groups", "errors", "warnings"):
        assert summary[key] == final[key]
    assert [row["count"] for row in summary["failure_rows"]] == [3]
    assert "Step 2, cut short" in saved.report().charts


@pytest.mark.parametrize("kept", [("episodes.jsonl", "timeseries.jsonl"), ("episodes.jsonl",), ()])
def test_a_run_killed_before_its_first_checkpoint_has_a_report(saved, kept):
    for path in saved.path.iterdir():
        if path.name not in ("run.json", *kept):
            path.unlink()
    assert load_run(saved.path).summary["episodes"]["started"] == (12 if kept else 0)
    text = saved.report().text
    assert "no checkpoint yet" in text
    assert "Agent errors not measured" in text


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda run: shutil.rmtree(run.path), "there is no such directory; give"),
        (lambda run: (run.path / "run.json").unlink(), "is not a run: it holds no run.json"),
        (lambda run: (run.path / "run.json").write_text(""), "run.json' is damaged"),
        (lambda run: run.update("run.json", format=2), "has format 2, and this envusers reads up to 1: upgrade"),
        (lambda run: run.update("run.json", format="one"), "is damaged (a value is wrong"),
        (lambda run: run.write("summary.json", []), "summary.json' is damaged"),
        (lambda run: run.write("summary.json", {"notes": []}), "is damaged (the key 'verdict' is missing): restore"),
        (lambda run: run.update("histograms.json", ops={"reset": 1}), "is damaged"),
        (lambda run: (run.path / "episodes.jsonl").write_text("{\n{}\n"), "(line 1 is not a JSON object): delete"),
        (lambda run: run.write("timeseries.jsonl", [{}]), "the key 't_s' is missing"),
        (lambda run: (run.path / "report.html").mkdir(), "report.html' (Is a directory): free some space, or copy"),
    ],
)
def test_a_bad_directory_gives_its_cause_and_a_remedy(saved, capsys, harm, words):
    harm(saved)
    assert main(["report", str(saved.path)]) == 2
    assert words in capsys.readouterr().err
    assert not list(saved.path.glob("*.partial"))


def test_a_run_that_lost_its_files_sees_an_os_error(tmp_path):
    with pytest.raises(OSError, match="is not a run"):
        write_report(tmp_path)
