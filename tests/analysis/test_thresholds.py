import pytest
from hypothesis import given
from hypothesis import strategies as st

from envusers.analysis.episode_totals import EpisodeTotals
from envusers.analysis.measurements import Measurements
from envusers.analysis.summary import summarise
from envusers.analysis.thresholds import parse_thresholds
from envusers.core.catalogue import METRICS
from envusers.core.errors import SetupError
from envusers.core.histogram import Histogram
from envusers.core.settings import Settings
from envusers.core.tally import CallTally


@pytest.mark.parametrize(
    ("text", "name", "limit"),
    [
        ("reset.p95<2s", "reset.p95", 2000),
        (" Reset.p(95) < 2 S ", "reset.p95", 2000),
        ("tool_call.p99<=500ms", "tool_call.p99", 500),
        ("step.avg<200", "step.mean", 200),
        ("step.p(99.9)<1m", "step.p99.9", 60_000),
        ("episodes.fail_ratio<1%", "episodes.fail_ratio", 0.01),
        ("server.pss_peak<4GB", "server.pss_peak", 4e9),
        ("server.cpu_peak<150%", "server.cpu_peak", 150),
        ("reward.mean>=-0.5", "reward.mean", -0.5),
        ("turns.per_second>=100", "turns.per_second", 100),
        ("rl_step.overhead<10%", "rl_step.overhead", 0.1),
    ],
)
def test_thresholds_parse_into_the_metrics_own_unit(text, name, limit):
    [threshold] = parse_thresholds([text])
    assert (threshold.name, threshold.limit) == (name, pytest.approx(limit))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("rset.p95<2s", "did you mean 'reset.p95'"),
        ("reset.p95", "in quotes"),
        ("reset.p95<2GB", "a time such as"),
        ("reset.p101<2s", "unknown metric"),
        ("episodes.fail_ratio<5", "write 5%"),
        ("reward.mean>nan", "a plain number"),
    ],
)
def test_a_bad_threshold_names_the_mistake(text, words):
    with pytest.raises(SetupError, match=words):
        parse_thresholds([text])


@given(
    st.text()
    | st.builds("{}{}{}".format, st.sampled_from(list(METRICS)), st.sampled_from("<>="), st.text("019.e-%smGB"))
)
def test_any_text_parses_or_is_quoted_in_the_error(text):
    try:
        assert parse_thresholds([text])[0].text == text.strip()
    except SetupError as error:
        assert repr(text) in str(error)


def judged(outcomes, *thresholds):
    totals = EpisodeTotals()
    failure = {"kind": "timeout", "code": "timeout", "reason": "r", "detail": "", "phase": "step", "turn": 1}
    times = {
        "index": 0,
        "group": 0,
        "step": None,
        "user": "U",
        "start_s": 0,
        "end_s": 1,
        "queue_s": 0,
        "failure": failure,
    }
    totals.add([{"outcome": outcome, "reward": float(outcome == "ok"), **times} for outcome in outcomes])
    measured = Measurements(totals, started=len(outcomes), wall_s=1)
    measured.tally.add_calls("step", None, "h", CallTally(Histogram(range(1, 1001))))
    return summarise(measured, Settings(), parse_thresholds(thresholds))


def test_no_data_never_passes():
    summary = judged(["ok"], "verify.p95<1h", "verify.p99.9<1h", "server.pss_peak<1TB", "rl_step.overhead<100%")
    assert [threshold["passed"] for threshold in summary["thresholds"]] == [False] * 4
    assert "there is no data" in summary["reasons"][0]


def test_a_threshold_on_the_fail_ratio_replaces_the_default_of_no_failure():
    outcomes = ["ok"] * 9 + ["failed"]
    assert judged(outcomes)["verdict"] == "fail"
    assert judged(outcomes, "step.p50<1s")["verdict"] == "fail"
    assert judged(outcomes, "episodes.fail_ratio<5%")["verdict"] == "fail"
    assert judged(outcomes, "episodes.fail_ratio<=10%", "reward.mean==1")["verdict"] == "pass"


def test_any_percentile_is_read_from_the_histogram():
    assert judged(["ok"], "step.p75<1s")["thresholds"][0]["value"] == pytest.approx(750, rel=0.01)


def test_a_clean_result_states_the_rate_that_it_rules_out_and_an_empty_one_is_invalid():
    assert judged(["ok"] * 2000)["rates"]["fail_ratio_ruled_out"] == pytest.approx(0.0015, rel=0.01)
    assert judged([])["reasons"] == ["No episode started."]
