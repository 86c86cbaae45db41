import pytest

from envusers.core.errors import SetupError
from envusers.runs.directory import RunDirectory, claim_directory


@pytest.mark.parametrize(
    "name",
    [
        "report.html",
        "histograms.json",
        "checkpoint.json",
        "episodes.jsonl",
        "episodes.jsonl.gz",
        "timeseries.jsonl",
        "run.json",
    ],
)
def test_a_file_that_a_run_would_write_is_never_touched(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(SetupError, match=name):
        RunDirectory(str(tmp_path), "run", {}, numbered=False)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "mine"}


def test_other_files_may_share_the_directory_unless_the_command_writes_them(tmp_path):
    (tmp_path / "summary.csv").write_text("mine")
    with pytest.raises(SetupError, match=r"summary\.csv"):
        claim_directory(str(tmp_path), "sweep", "sweep.json", "summary.csv")
    assert claim_directory(str(tmp_path), "soak", "soak.json") == tmp_path
    with pytest.raises(SetupError, match="cannot write"):
        claim_directory(str(tmp_path / "summary.csv"), "soak", "soak.json")
