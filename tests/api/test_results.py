import json
import shutil

import pandas as pd
import pytest
from running import ROOT

import envusers
from envusers.core.findings import finding, outcome_of

STORED = ROOT / "tests/release/runs"


def test_a_stored_run_opens_from_a_string_and_fits_pandas():
    result = envusers.load_run(str(STORED / "pool"))
    frame = pd.DataFrame(result.episodes())
    assert len(frame) == result.summary["episodes"]["started"] == 10
    assert frame["turns"].sum() == result.summary["turns"]["count"]
    assert result.warnings == [] and f"{result.summary['episodes']['ok']} of 10 episodes" in result._repr_html_()


def test_a_killed_run_does_not_pass_and_a_missing_one_is_a_setup_error(tmp_path):
    with pytest.raises(AssertionError, match=r"INVALID.\nCannot tell \(run_broken\): The run did not end"):
        envusers.load_run(STORED / "killed").assert_passed()
    with pytest.raises(envusers.SetupError, match="is not a run"):
        envusers.load_run(tmp_path)


def test_a_servers_words_stay_text_in_a_notebook(tmp_path):
    run = shutil.copytree(STORED / "pool", tmp_path / "run")
    summary = json.loads((run / "summary.json").read_text())
    summary.update(outcome_of([finding("outage", "<script>"), finding("blame_unclear", "<img>")]))
    (run / "summary.json").write_text(json.dumps(summary))
    page = envusers.load_run(run)._repr_html_()
    assert "FAIL with 1 warning" in page and "&lt;script&gt;" in page and "<script" not in page and "<img" not in page


def test_an_answer_that_is_neither_good_nor_bad_passes(tmp_path):
    result = envusers.Result({**outcome_of([]), "verdict": "info", "answer": ["It holds 8 sessions."]}, tmp_path)
    result.assert_passed()
    assert "It holds 8 sessions." in result._repr_html_()
