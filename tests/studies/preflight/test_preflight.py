import json
import random

import pytest
from running import FAST, turns
from servers import serve

from envusers.studies.capacity.search import Trial, has_rough_answer
from envusers.studies.preflight.findings import findings_of
from envusers.studies.preflight.judge import judge
from envusers.studies.preflight.options import PreflightOptions
from envusers.studies.preflight.plan import PARTS, Latency, Workload, plan_idle, plan_soak, plan_step, time_share
from envusers.studies.preflight.results import Part, PreflightData

DEFAULT_WORKLOAD = Workload(20, 10.5, 19.8)
QUICK = Latency(0.01, 0.002, 1.0)
PASSED = {"verdict": "pass", "headline": "Fine", "reasons": [], "warnings": []}
OWN_KEYS = {
    "check": {"reset_data": None},
    "capacity": {"max_sessions": 64, "limit": "not_reached", "at_least": True, "hot_lines": None},
    "step": {"episodes": {"ok": 64, "started": 64, "failed": 0}, "ops": {}},
    "integrity": {"foreign_markers": 0, "mismatches": 0},
    "soak": {"leaks": [], "episodes": 640, "silence": None, "resources": {}, "not_tested": []},
    "idle": {"idle": None, "idle_connection": None},
}
MISMATCHED = {"verdict": "fail", "mismatches": 3, "reasons": ["3 sessions went wrong."]}
KEPT_SILENT = {"verdict": "info", "warnings": [{"code": "silent_sessions_kept", "message": "It kept them."}]}


def preflight_with(**changes):
    """Judge a preflight whose parts all passed, apart from the given parts or keys of their summaries."""
    parts = {name: Part({**PASSED, **OWN_KEYS[name]}) for name in PARTS}
    for name, change in changes.items():
        parts[name] = change if isinstance(change, Part) else Part({**parts[name].summary, **change}, ["It is so."])
    return judge(PreflightOptions(sessions=64), PreflightData(parts=parts, workload=DEFAULT_WORKLOAD))


def slow(limit):
    return {"capacity": {"max_sessions": 20, "limit": limit, "at_least": False, "workload": {"think_mean_s": 0.35}}}


def dies(ways, gap_s, survived_s=None, ping_wait_s=None):
    gap = {"gap_s": gap_s, "survived": False, "failure": {"reason": "closed", "detail": ""}}
    found = {"longest_survived_s": survived_s, "shortest_fatal_s": gap_s, "rungs": [gap]}
    found["longest_ping_wait_s"] = ping_wait_s
    return {"idle": {"idle": dict.fromkeys(ways.split(), found)}}


@pytest.mark.parametrize(
    ("changes", "verdict", "codes"),
    [
        ({}, "pass", []),
        ({"soak": Part(skipped="no time was left for it")}, "invalid", ["part_unfinished"]),
        ({"step": Part(cut_short="it was interrupted")}, "invalid", ["part_unfinished"]),
        ({"soak": Part({**PASSED, **OWN_KEYS["soak"]}, cut_short="time ran out")}, "invalid", ["part_unfinished"]),
        ({"soak": {"verdict": "invalid"}}, "invalid", ["part_invalid"]),
        ({"integrity": {"verdict": "fail"}}, "fail", ["part_failed"]),
        ({"integrity": {"verdict": "fail", "foreign_markers": 3}}, "fail", ["shared_state"]),
        ({"integrity": {**MISMATCHED, "mismatch_example": {}}}, "fail", ["replies_differ"]),
        ({"integrity": {**MISMATCHED, "replay": {}}}, "fail", ["rewards_differ"]),
        ({"soak": {"verdict": "fail", "leaks": [{"resource": "slots"}]}}, "fail", ["leaks_slots"]),
        ({"soak": {"verdict": "fail", "leaks": [{"resource": "sessions"}]}}, "fail", ["leaks_sessions"]),
        ({"soak": {"verdict": "info", "resources": {"memory": {"status": "unclear"}}}}, "pass", ["growth_unclear"]),
        ({"soak": KEPT_SILENT}, "pass", ["silent_sessions_kept"]),
        ({"soak": Part({**PASSED, **OWN_KEYS["soak"], **KEPT_SILENT}, cut_short="x")}, "invalid", ["part_unfinished"]),
        ({"step": Part(skipped="a stall"), "soak": Part(cut_short="time ran out")}, "invalid", ["part_unfinished"]),
        (slow("session_cap"), "fail", ["session_cap"]),
        (slow("blocked_loop"), "fail", ["blocked_loop"]),
        (slow("cpu"), "pass", ["slow_at_target"]),
        (dies("answered", 30), "fail", ["idle_sessions_die"]),
        (dies("answered", 120), "pass", ["idle_sessions_die"]),
        (dies("unanswered", 5), "pass", ["short_ping_timeout"]),
        (dies("answered unanswered", 5), "fail", ["idle_sessions_die"]),
        (dies("unanswered", 45), "pass", []),
        (
            {**slow("cpu"), "soak": {"verdict": "invalid"}, **dies("no_pings", 5)},
            "fail",
            ["idle_sessions_die", "part_invalid", "slow_at_target"],
        ),
    ],
)
def test_the_verdict_follows_the_worst_finding(changes, verdict, codes):
    found = preflight_with(**changes)
    assert (found.verdict, [finding["code"] for finding in found.details["findings"]]) == (verdict, codes)
    assert all(finding["remedy"] for finding in found.details["findings"])
    assert all(check["status"] == "pass" for check in found.details["checks"]) == (verdict == "pass")


def test_a_dropped_burst_is_named_and_limits_the_rollouts_that_start_at_once():
    row = {"count": 3, "phase": "connect", "kind": "connect", "reason": "it hung up", "code": "connect_failed"}
    trial = {"failure_rows": [row], "failed_episodes": [], "episodes": {"failed": 3, "started": 23}}
    parts = {"capacity": Part({**PASSED, **OWN_KEYS["capacity"], **slow("unknown")["capacity"]}, failed_run=trial)}
    result = judge(PreflightOptions(sessions=64), PreflightData(parts=parts)).details
    assert result["findings"][0]["evidence"].startswith("When they all started at once, 3 of 23 episodes failed in")
    assert [(each["name"], each["value"]) for each in result["trainer_settings"]] == [("reset_concurrency", 20)]


@pytest.mark.parametrize(
    ("ops", "reward", "remedies"),
    [(["list_tools"], 0.0, ["--verify", "--replay"]), (["list_tools", "verify"], 1.0, []), (["step"], 1.0, [])],
)
def test_what_the_workload_could_not_have_shown_is_said(ops, reward, remedies):
    step = {**PASSED, **OWN_KEYS["step"], "ops": {op: {"ms": {"max": 1}} for op in ops}}
    found = judge(PreflightOptions(sessions=64), PreflightData(parts={"step": Part(step)}, rewards=[(3, reward)]))
    assert [word for word in ("--verify", "--replay") if word in " ".join(found.answer)] == remedies


@pytest.mark.parametrize(("stall", "timeouts_s"), [(None, [10, 120]), (("soak", "one call hung"), [])])
def test_the_advised_timeouts_allow_for_the_slowest_call_of_any_part(stall, timeouts_s):
    slow_call = {"op": "verify", "slowest_ms": 20_000, "median_ms": 5, "part": "soak"}
    data = PreflightData(parts={"step": Part({**PASSED, **OWN_KEYS["step"]})}, slow_call=slow_call, stall=stall)
    settings = judge(PreflightOptions(sessions=64), data).details["trainer_settings"]
    assert [setting["value"] for setting in settings] == timeouts_s


def test_a_leak_that_the_soak_could_not_look_for_is_said():
    found = preflight_with(soak={"verdict": "info", "not_tested": ["Cannot tell whether closed sessions are kept."]})
    assert "Not tested: Cannot tell whether closed sessions are kept." in found.answer


@pytest.mark.parametrize(("ping_wait_s", "safe_s"), [(19.4, 19), (None, 0)])
def test_the_trainer_may_block_only_for_as_long_as_a_ping_was_seen_to_wait(ping_wait_s, safe_s):
    settings = preflight_with(**dies("unanswered", 52, 39, ping_wait_s)).details["trainer_settings"]
    assert {each["name"]: each["value"] for each in settings}["longest_block_s"] == safe_s


def test_a_stalled_call_comes_before_the_parts_that_it_stopped():
    data = PreflightData(parts={"step": Part(cut_short="a call stalled")}, stall=("step", "one verify call hung"))
    data.cut_short = "it was interrupted"
    found = judge(PreflightOptions(sessions=64), data)
    assert [finding["code"] for finding in found.details["findings"]] == ["call_stalled", "part_unfinished"]
    assert found.verdict == "invalid" and "one verify call hung" in found.reasons[0]


@pytest.mark.parametrize("share", [0, 0.01, 0.1, 0.9])
def test_rewards_that_stop_are_told_from_sparse_ones(share):
    for seed in range(50):
        rng = random.Random(seed)
        long_ones = [(rng.randint(8, 20), 1.0) for _ in range(200)]
        short_ones = [(3, float(rng.random() < share)) for _ in range(600)]
        assert not findings_of(PreflightData(rewards=[*short_ones[:200], *long_ones, *short_ones[200:]]), 64)
    stopped = findings_of(PreflightData(rewards=[*short_ones[:200], *[(3, 0.0)] * 400]), 64)
    assert [finding["code"] for finding in stopped] == ["rewards_stopped"] * (share >= 0.1)


@pytest.mark.parametrize("limit_s", [30, 120, 900, 7200])
def test_parts_that_all_overrun_still_leave_time_for_the_last(limit_s):
    left_s = limit_s
    for part in PARTS:
        share = time_share(part, left_s, limit_s, 1.0, 20)
        assert 0 < share.planned_s <= share.most_s <= left_s
        # The idle test is played within the soak, after its waves.
        left_s -= share.planned_s if part == "soak" else share.most_s


@pytest.mark.parametrize(
    ("trials", "is_enough"),
    [
        ([Trial(32, "pass")], False),
        ([Trial(32, "fail")], False),
        ([Trial(32, "pass"), Trial(64, "pass")], True),
        ([Trial(32, "pass"), Trial(64, "fail")], True),
        ([Trial(32, "pass"), Trial(64, "generator")], False),
        ([Trial(32, "pass"), Trial(64, "fail", held=50, full="session_cap")], False),
    ],
)
def test_a_search_that_is_short_of_time_stops_at_a_rough_answer(trials, is_enough):
    assert has_rough_answer(trials, 64) == is_enough


def test_the_parts_are_sized_to_their_time():
    assert plan_step(64, DEFAULT_WORKLOAD, QUICK, 500).think_max_s is None
    short = plan_step(64, DEFAULT_WORKLOAD, QUICK, 10)
    assert short.steps * 20 * short.think_max_s / 2 < 10
    assert plan_soak(QUICK, 20) < plan_soak(QUICK, 60)
    assert plan_idle(2, DEFAULT_WORKLOAD, QUICK, 30) < plan_idle(64, DEFAULT_WORKLOAD, QUICK, 30) < 30
    assert plan_idle(64, DEFAULT_WORKLOAD, QUICK, 900) == 60


def test_a_whole_preflight_names_the_faults_and_stays_within_its_sessions(cli, monkeypatch):
    monkeypatch.setattr("envusers.studies.preflight.drive.plan_soak", lambda *_, **__: 2)
    monkeypatch.setattr("envusers.studies.preflight.drive.plan_idle", lambda *_: 1)
    monkeypatch.setattr("envusers.studies.preflight.drive.LEAST_GAP_S", 1)
    with serve("--leak-descriptors", "--ping-interval", 0.2, "--ping-timeout", 1.5) as server:
        study = cli.run("--host", server.url, "--sessions", 8, *turns(2), *FAST, command="preflight")
        assert server.stats()["peak_sessions"] == 8
    result = json.loads((study.out / "preflight.json").read_text())
    assert (study.code, result["decision"], result["findings"][0]["code"]) == (1, "no_go", "leaks_descriptors")
    assert [check["name"] for check in result["checks"] if check["status"] != "pass"] == ["soak"]
    assert result["step_cost"]["sessions"] == 8 and result["official_client"]
    assert "With 8 episodes a step" in result["findings"][0]["evidence"]
    # The idle test was played while the soak's run still had its silent sessions open.
    idle, waves = ((study.out / run / "summary.json").stat().st_mtime_ns for run in ("idle/idle", "soak/waves"))
    assert idle < waves
    assert result["findings"][0]["remedy"] in " ".join(study.output.split())
    assert "No go for 8 sessions" in (study.out / "report.html").read_text()
