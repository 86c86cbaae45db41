import pytest
from running import FAST, turns

import envusers
from envusers.cli.main import main


def compare(a, b, *options):
    return main(["compare", str(a), str(b), *map(str, options)])


def test_real_runs_differ_only_when_the_server_does(cli, capsys, read_page):
    # The server's delay is far above the noise of a busy machine, and so is the tolerance.
    load = ("-u", 40, *turns(2), *FAST, "--fixture")
    faults = ("--tool-delay 200ms", "--tool-delay 200ms", "--tool-delay 800ms --error-rate 0.3")
    a, same, worse = [process.wait().out for process in [cli.start(*load, fixture) for fixture in faults]]
    gate = ("--fail-on-regression", "--floor", "50ms")

    assert compare(a, same, *gate) == 0
    assert "Warning" not in capsys.readouterr().out
    assert compare(a, worse, *gate) == 1
    output = capsys.readouterr().out
    assert "Worse: episodes failed from 0% to" in output
    assert "(slower): Worse:" in output
    page = read_page(worse / "compare.html")
    assert "B fails where A does not" in page.text
    assert [series["name"] for series in page.charts["Open sessions"]["series"]] == ["A", "B"]
    assert compare(a, worse) == 0
    result = envusers.compare(envusers.load_run(a), worse, floor="50ms", waive="fails_now")
    assert (result.verdict, result.findings[0]["code"], result.report) == (
        "fail",
        "more_errors",
        worse / "compare.html",
    )


def test_a_gate_cannot_judge_other_workloads(saved, other, capsys, tmp_path, read_page):
    page = tmp_path / "new" / "page.html"
    assert compare(saved.path, other.path, "--fail-on-regression", "--out", page) == 0
    assert "Both runs failed by their own verdicts" in capsys.readouterr().out
    other.update("run.json", plan="a pool of 9 sessions")
    assert compare(saved.path, other.path, "--fail-on-regression", "--out", page) == 3
    assert "(not_comparable): The workloads differ in the plan" in capsys.readouterr().out
    assert "cannot be judged" in read_page(page).text


def test_a_gate_cannot_judge_runs_between_which_a_data_file_changed(cli, capsys):
    before, after = [
        cli.run(*FAST, "--reset-data", cli.write("data.csv", f"task_idx\n{index}\n")).out for index in (1, 2)
    ]
    assert compare(before, after, "--fail-on-regression") == 3
    assert "differ in the content of the data files" in capsys.readouterr().out


@pytest.mark.parametrize("lost", ["summary.json", "histograms.json"])
def test_a_gate_cannot_judge_part_of_a_run(saved, other, lost):
    (other.path / lost).unlink()
    assert compare(saved.path, other.path, "--fail-on-regression") == 3
    assert compare(other.path, saved.path, "--fail-on-regression") == 3


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--tolerance", "lots"], "a share such as 1%"),
        (["--tolerance", "10"], "write 10%"),
        (["--floor=-1ms"], "is negative"),
        (["--out", "summary.json"], "is not the name of a page"),
        (["--out", "run.json/page.html"], "choose another --out"),
    ],
)
def test_a_bad_option_is_explained(saved, capsys, monkeypatch, options, words):
    monkeypatch.chdir(saved.path)
    assert compare(".", ".", *options) == 2
    assert words in capsys.readouterr().err
