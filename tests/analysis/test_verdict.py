"""The rules that keep a run from passing, on made-up measurements."""

import pytest

from envusers.analysis.episode_totals import EpisodeTotals
from envusers.analysis.measurements import Measurements
from envusers.analysis.outages import Outages, outage_findings
from envusers.analysis.summary import summarise
from envusers.core.histogram import Histogram
from envusers.core.official_client import OfficialClient, as_official
from envusers.core.settings import Settings
from envusers.core.tally import CallTally
from envusers.protocols.openenv.websocket import OPENENV


def episode(end_s, kind=None, phase="connect", waited_s=0.0, code=None):
    failure = kind and {"kind": kind, "code": code or kind, "reason": "r", "detail": "", "phase": phase, "turn": 1}
    return {
        "index": 0,
        "user": "U",
        "worker": 0,
        "step": None,
        "group": 0,
        "host": "h",
        "queue_s": 0.0,
        "outcome": "failed" if kind else "ok",
        "start_s": 0.0,
        "end_s": end_s,
        "failure": failure,
        "slowest": {"op": phase, "tool": None, "turn": 1, "ms": waited_s * 1000},
    }


def summary_of(calls, *, ended=None, errors=(), unanswered_s=None, **options):
    measured = Measurements(EpisodeTotals(), started=1, turns=100, official_clients={"h": OPENENV.official_client})
    measured.totals.add([ended or episode(1.0)])
    measured.errors.merge(errors)
    measured.longest_unanswered_s = unanswered_s or {}
    for op, tally in calls.items():
        measured.tally.add_calls(op, None, "h", tally)
    return summarise(measured, Settings(**options), [])


def codes(summary):
    return [warning["code"] for warning in summary["warnings"]]


@pytest.mark.parametrize(
    ("refused", "logged", "options", "verdict", "warned"),
    [
        (50, 0, {}, "pass", False),
        (51, 0, {}, "pass", True),
        (51, 0, {"strict": True}, "fail", True),
        (90, 0, {}, "pass", True),
        (91, 0, {}, "invalid", False),
        (100, 0, {"empty_args": True}, "pass", True),
        (100, 60, {}, "pass", False),
    ],
)
def test_refusals_warn_above_a_half_and_are_invalid_above_nine_tenths(refused, logged, options, verdict, warned):
    calls = {"tool_call": CallTally(Histogram([1.0] * 100), agent_errors=refused)}
    errors = [("tool_call", "serach", "unlisted_tool", "Unknown tool", refused, logged)]
    summary = summary_of(calls, errors=errors, **options)
    assert (summary["verdict"], codes(summary)) == (verdict, ["mostly_refused"] * warned)
    assert ("serach" in " ".join(summary["reasons"])) == (verdict == "invalid")


def test_an_error_of_unclear_blame_is_a_warning():
    summary = summary_of({"step": CallTally(Histogram([1.0] * 2))}, errors=[("step", None, "no_success", "no", 1, 0)])
    assert (summary["verdict"], codes(summary)) == ("pass", ["blame_unclear"])


def test_turns_that_call_nothing_are_invalid():
    summary = summary_of({op: CallTally(Histogram([1.0])) for op in ("reset", "verify", "done")}, verify=True)
    assert summary["verdict"] == "invalid"
    assert "made no call" in summary["reasons"][0]


@pytest.mark.parametrize(("usual_ms", "waited_s", "verdict"), [(1, 1.9, "pass"), (1, 2.1, "invalid"), (500, 4, "pass")])
def test_a_call_that_hung_until_the_stop_is_invalid(usual_ms, waited_s, verdict):
    calls = {"step": CallTally(Histogram([usual_ms]), unanswered=1)}
    assert summary_of(calls, unanswered_s={"step": waited_s})["verdict"] == verdict


@pytest.mark.parametrize(
    ("op", "seconds", "setting"),
    [("step", 59, None), ("step", 65, "message_timeout_s"), ("connect", 11, "connect_timeout_s")],
)
def test_a_call_that_the_official_client_would_give_up_is_a_warning(op, seconds, setting):
    summary = summary_of({"step": CallTally(Histogram([1.0])), op: CallTally(Histogram([seconds * 1000]))})
    assert [setting in each["message"] for each in summary["warnings"]] == [True] * bool(setting)


def test_advice_on_a_timeout_names_the_trainers_setting():
    summary = summary_of({}, ended=episode(1.0, "timeout", "step", code="reply_timeout"))
    assert "message_timeout_s" in summary["findings"][0]["remedy"]


def test_an_option_that_was_given_outranks_the_official_clients():
    defaults = {name: keywords.get("default") for name, keywords in Settings.arguments()}
    clients = [OPENENV.official_client, OfficialClient("another", reply_s=30)]
    official = as_official(Settings.from_options(defaults), clients)
    assert (official.connect_timeout, official.client_timeout, official.ws_compression) == (10, 30, True)
    given = Settings.from_options({**defaults, "client_timeout": "600", "ws_engine": "websocket-client"})
    official = as_official(given, clients)
    assert (official.connect_timeout, official.client_timeout, official.ws_compression) == (10, 600, False)


def outages_in(seconds, sessions=4):
    """Each second has the operations that were answered at its middle, and the episodes that ended in it."""
    outages = Outages()
    for second, (answered, ended) in enumerate(seconds):
        outages.add({("h", op): second + 0.5 for op in answered}, ended, sessions)
    return outages


WELL = (("connect", "reset", "step"), [])


def test_an_outage_has_its_time_whether_or_not_the_server_comes_back():
    dead = [(("connect",), [episode(second + 0.9, "disconnected")]) for second in range(3, 7)]
    [outage] = outages_in([WELL] * 3 + dead).summarise()
    assert (outage["from_s"], outage["to_s"], outage["failed"], outage["recovered"]) == (2.5, 6.9, 4, False)
    assert (
        "from 2.5 s into the run until 6.9 s"
        in next(outage_findings(outages_in([WELL] * 3 + dead + [WELL]).summarise()))["message"]
    )


def test_a_server_that_still_resets_but_fails_every_turn_has_an_outage():
    broken = [(("reset",), [episode(second + 0.9, "server_error", "step")] * 4) for second in range(1, 5)]
    assert [outage["turns_only"] for outage in outages_in([WELL, *broken]).summarise()] == [True]


def test_scattered_failures_a_full_server_and_a_few_hung_calls_are_no_outage():
    scattered = [(WELL[0], [episode(second + 0.9, "server_error", "step")] * 20) for second in range(9)]
    full = [WELL] + [((), [episode(second + 0.9, "capacity", "reset")] * 5) for second in range(1, 9)]
    hung = [WELL] * 3 + [((), [episode(second, "timeout", "step", waited_s=9)]) for second in (9, 10, 11)]
    assert [outages_in(seconds).summarise() for seconds in (scattered, full, hung)] == [[], [], []]
    assert outages_in(full, sessions=0).summarise()


def test_a_server_that_is_gone_at_the_end_has_an_outage_however_short():
    outages = outages_in([WELL, ((), [episode(1.1, "disconnected", "step")])])
    assert (outages.summarise(), outages.hosts_to_check()) == ([], ["h"])
    outages.mark_unreachable("h")
    assert [outage["failed"] for outage in outages.summarise()] == [1]


@pytest.mark.parametrize(
    ("op", "ruling", "words", "verdict"),
    [
        ("tool_call", "error_text", "Traceback (most recent call last)", "invalid"),
        ("tool_call", "no_success", '"success": false', "invalid"),
        ("step", "exit_code", "exit code 1 SyntaxError", "invalid"),
        ("step", "no_success", '"success": false', "pass"),
    ],
)
def test_a_run_of_errors_is_no_pass_although_each_counts_as_a_successful_call(op, ruling, words, verdict):
    summary = summary_of({op: CallTally(Histogram([1.0] * 100))}, errors=[(op, None, ruling, words, 95, 0)])
    assert summary["verdict"] == verdict
