import pytest

from envusers.core.findings import finding, merged, outcome_in_words, outcome_of

FAILED, LAGGED, REFUSED = (finding(code, code) for code in ("episodes_failed", "generator_lagged", "mostly_refused"))


@pytest.mark.parametrize(
    ("findings", "options", "words", "first"),
    [
        ([REFUSED, REFUSED], {}, "PASS with 2 warnings", "mostly_refused"),
        ([REFUSED], {"strict": True}, "FAIL with 1 warning", "strict"),
        ([REFUSED], {"strict": True, "waive": ["mostly_refused"]}, "PASS with 1 warning", "mostly_refused"),
        ([LAGGED, FAILED], {}, "FAIL", "episodes_failed"),
        ([FAILED, LAGGED], {"doubts_first": True}, "INVALID", "generator_lagged"),
        ([FAILED, finding("outage", "")], {}, "FAIL", "outage"),
        ([FAILED], {"waive": ["episodes_failed"]}, "PASS with 1 waived finding", "episodes_failed"),
        ([FAILED, LAGGED], {"waive": ["episodes_failed"]}, "INVALID with 1 waived finding", "generator_lagged"),
    ],
)
def test_the_verdict_follows_from_the_first_finding_that_is_not_waived(findings, options, words, first):
    outcome = outcome_of(findings, **options)
    assert (outcome_in_words(outcome), outcome["findings"][0]["code"]) == (words, first)
    assert bool(outcome["reasons"]) == (outcome["verdict"] != "pass")


def test_the_findings_of_several_runs_are_merged_with_their_totals():
    [one] = merged(finding("episodes_failed", f"{n} failed.", run=f"run{n}", count=n, of=50) for n in (1, 40, 7))
    assert one["message"] == "In 3 runs, 48 of 150 episodes failed. In run40: 40 failed."
    assert (one["run"], one["data"]) == ("run40", {"count": 48, "of": 150, "runs": 3, "example": "40 failed."})
    (twice,) = merged([one, {**one, "run": "other"}])
    assert twice["message"] == "In 6 runs, 96 of 300 episodes failed. In run40: 40 failed."


def test_findings_about_different_things_are_not_merged():
    missed = [finding("threshold_missed", "", run=run, about=about) for run, about in zip("abc", "xxy", strict=True)]
    assert [each["data"]["about"] for each in merged(missed)] == ["x", "y"]
