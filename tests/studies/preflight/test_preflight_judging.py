"""The parts of a preflight on scripted runs, and the preflight's judge on the files that those parts write."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
from fake_runs import USER, fake_context, spec_of, summary_of

from envusers.core.findings import finding
from envusers.runs.load import UnreadableRun, read_episodes
from envusers.studies.base import Conclusion, StudyData, play
from envusers.studies.capacity.cost import CostReadings, OpenSessions, session_cost
from envusers.studies.capacity.search import Trial, has_rough_answer
from envusers.studies.check.options import CheckOptions
from envusers.studies.check.results import idle_tests, read_idle
from envusers.studies.options import StudyOptions
from envusers.studies.preflight import groups, idle, long, pruning, rewards
from envusers.studies.preflight.drive import _Parts
from envusers.studies.preflight.guards import Guards
from envusers.studies.preflight.history import PastRun, history_findings
from envusers.studies.preflight.options import PreflightOptions
from envusers.studies.preflight.overlap import takes_calls_one_by_one
from envusers.studies.preflight.plan import PARTS, ThinkingEpisodes, plan_step, script_turns, session_share, time_share
from envusers.studies.preflight.results import PartOutcome, PreflightData, part_study
from envusers.studies.preflight.study import STUDY
from envusers.studies.preflight.timetable import Timetable

WORKLOAD = ThinkingEpisodes(20, 10.5, 19.8)


def episode(index=0, age_s=1.0, failure=None, outcome=None, **more):
    failure = failure and {
        "kind": "server_error",
        "code": "x",
        "reason": failure,
        "detail": "",
        "phase": "step",
        "turn": 1,
    }
    return {
        "index": index,
        "user": "Agent",
        "worker": 0,
        "step": None,
        "group": index,
        "queue_s": 0.0,
        "turns": 20,
        "start_s": 0.0,
        "end_s": age_s,
        "failure": failure,
        "outcome": outcome or ("failed" if failure else "ok"),
        **more,
    }


def codes(findings):
    return [(each["code"], each["severity"]) for each in findings]


@pytest.fixture
def preflight(tmp_path):
    """Judge a preflight whose parts have found these findings. A part may also be given as its PartOutcome."""

    def preflight(options=(), **found):
        context = fake_context(tmp_path, None, spec_of(**dict(options)))
        data = PreflightData(waived=context.spec.settings.waive)
        for name in PARTS:
            given = found.get(name, [])
            if not isinstance(given, PartOutcome):
                conclusion = Conclusion("It is so", [], given, {})
                study = part_study(name, StudyData, lambda *_: None, lambda data, it=conclusion: it)
                part = context.part(name, spec=context.spec.changed(strict=None))
                given = PartOutcome(play(study, StudyOptions(), part, StudyData()))
            data.parts[name] = given
        return play(replace(STUDY, drive=lambda *_: None), PreflightOptions(sessions=64), context, data)

    return preflight


def said(*names):
    return [finding(name, f"{name} was seen.") for name in names]


@pytest.mark.parametrize(
    ("found", "decision", "expected"),
    [
        ({}, "go", []),
        ({"soak": said("growth_unclear")}, "go", ["growth_unclear"]),
        ({"soak": PartOutcome(skipped="no time was left")}, "cannot_tell", ["part_unfinished"]),
        ({"soak": said("memory_unread")}, "cannot_tell", ["memory_unread"]),
        ({"check": said("does_not_work"), "soak": PartOutcome(skipped="it failed")}, "no_go", ["does_not_work"]),
        ({"capacity": said("session_cap"), "soak": said("leaks_slots", "episodes_failed")}, "no_go", ["leaks_slots"]),
        ({"step": said("rewards_lost"), "integrity": said("rewards_differ")}, "no_go", ["rewards_differ"]),
        ({"step": said("rewards_lost"), "integrity": said("episodes_unrepeatable")}, "go", ["episodes_unrepeatable"]),
        ({"soak": said("leaks_memory", "leaks_children", "leaks_threads")}, "no_go", ["leaks_children"]),
        ({"soak": said("server_frozen"), "step": said("nothing_measured")}, "no_go", ["server_frozen"]),
        ({"step": said("rewards_lost")}, "no_go", ["rewards_lost"]),
        ({"step": said("episodes_failed"), "soak": said("episodes_failed")}, "no_go", ["episodes_failed"]),
        (
            {"capacity": said("slow_at_target", "episodes_failed"), "groups": said("group_blocked")},
            "no_go",
            ["group_blocked", "episodes_failed", "slow_at_target"],
        ),
    ],
)
def test_one_cause_gives_one_finding_and_the_worst_comes_first(preflight, found, decision, expected):
    summary = preflight(**found)
    assert (summary["decision"], [each["code"] for each in summary["findings"]]) == (decision, expected)
    assert all(each["evidence"] == each["message"] and each["part"] in PARTS for each in summary["findings"])


def test_a_finding_names_its_part_whose_own_page_is_red(preflight, tmp_path):
    summary = preflight(rewards=said("rewards_stopped"))
    assert summary["findings"][0]["part"] == "rewards"
    assert [(each["name"], each["result"]) for each in summary["checks"] if each["status"] != "pass"] == [
        ("rewards", "rewards_stopped was seen.")
    ]
    assert "FAIL" in (tmp_path / "rewards/report.html").read_text()
    assert 'href="./rewards/report.html"' in (tmp_path / "report.html").read_text()


def test_a_waived_doubt_gives_a_go_that_says_so(preflight):
    summary = preflight({"waive": ["memory_unread"]}, soak=said("memory_unread"))
    assert (summary["decision"], summary["headline"]) == ("go", "Go for 64 sessions, with memory_unread waived")


def test_waiving_a_failure_does_not_pass_the_parts_that_it_kept_from_playing(preflight):
    summary = preflight({"waive": ["call_stalled"]}, soak=said("call_stalled"), step=PartOutcome(skipped="it stalled"))
    assert (summary["decision"], summary["findings"][0]["code"]) == ("cannot_tell", "part_unfinished")


def test_a_no_go_from_strict_says_so(preflight):
    summary = preflight({"strict": True}, soak=said("growth_unclear"))
    assert summary["decision"] == "no_go" and "--strict" in summary["reasons"][0]


@pytest.mark.parametrize(
    ("other", "replicas", "words"),
    [
        ([], 4, "With 4 replicas this would be a go"),
        (said("shared_state"), 4, "No number of replicas makes this a go, because they do not cure shared_state."),
        (said("leaks_slots"), None, "Parts passed"),
    ],
)
def test_the_answer_says_whether_replicas_make_it_a_go(preflight, other, replicas, words):
    sizing = {"sentences": ["One carries 16."], "extrapolated": False, "bounds": {}, "bound_by": "session_cap"}
    summary = {"findings": said("session_cap"), "replicas": 4, "sizing": sizing}
    result = preflight(capacity=PartOutcome(summary), soak=other)
    assert result["replicas"] == replicas and words in " ".join(result["answer"])


@pytest.mark.parametrize(
    ("capacity", "line"),
    [
        ({"why_no_sizing": "it may be a load balancer"}, "Replicas: cannot tell, because it may be a load balancer."),
        (
            {"replicas": None, "sizing": {"sentences": ["Try 64."], "bounds": {}, "bound_by": "largest_trial"}},
            "Replicas: cannot tell. Try 64.",
        ),
    ],
)
def test_the_answer_says_why_the_replicas_are_unknown(preflight, capacity, line):
    assert line in preflight(capacity=PartOutcome({"findings": [], "headline": "It is so", **capacity}))["answer"]


def died_at(age_s, answered_s, index=0):
    return episode(index, age_s, "HTTP 502", info={"answered_s": answered_s})


@pytest.mark.parametrize(
    ("episodes", "others", "code"),
    [
        pytest.param([died_at(160, 148), died_at(160, 148, 1)], [episode()], "session_age_limit", id="age"),
        pytest.param([died_at(160, 148), episode(1, 246)], [], "episodes_failed", id="another got older"),
        pytest.param([died_at(160, 148)], [episode(5, 1, "HTTP 502")], "episodes_failed", id="young ones fail too"),
        pytest.param([died_at(12, 0)], [], "episodes_failed", id="the first gap"),
    ],
)
def test_sessions_die_of_age_only_if_nothing_else_explains_it(tmp_path, episodes, others, code):
    def script(run):
        run.episodes += episodes if run.spec.probe else others
        yield
        return summary_of(run.spec, run.episodes)

    context = fake_context(tmp_path, script)
    context.play("other", context.spec, keep=lambda found: False)
    summary = play(long.LONG, StudyOptions(), context.part("long"), long.LongData(workload=WORKLOAD))
    assert codes(summary["findings"]) == [(code, "fail")]


@pytest.mark.parametrize(("call_s", "why"), [(0.01, "a call stalled"), (2, None)])
def test_a_server_that_takes_its_calls_one_by_one_may_be_mute_for_all_of_them(tmp_path, call_s, why):
    guards = Guards(fake_context(tmp_path, None, answers=lambda within_s: False))
    guards.allow_for(call_s, sessions=32, limit_s=900)
    run = SimpleNamespace(rows=[{"t_s": 40, "longest_wait_s": {"step": 40}, "ops": {}}])
    assert guards.look(run, memory=False, stalls=True) == why


@pytest.mark.parametrize(
    ("turn_s", "limit_s", "turns"), [(0.01, 180, None), (1, 900, None), (0.5, 180, 6), (9, 180, 3)]
)
def test_scripts_are_shortened_only_if_their_calls_are_too_slow_for_the_limit(turn_s, limit_s, turns):
    assert script_turns(WORKLOAD, turn_s, limit_s) == turns


@pytest.mark.parametrize(
    ("median_ms", "slowest_ms", "is_serial"), [(2000, 4000, True), (1010, 1020, False), (1010, 5000, False)]
)
def test_calls_that_wait_for_each_other_are_told_from_one_slow_call(tmp_path, median_ms, slowest_ms, is_serial):
    def script(run):
        yield
        calls = {"failed": 0, "ms": {"p50": median_ms, "max": slowest_ms}}
        return summary_of(run.spec) | {"ops": {"step": calls}}

    assert takes_calls_one_by_one(fake_context(tmp_path, script), "step", alone_s=1) == is_serial


def test_ages_that_there_was_no_time_for_are_not_tested():
    data = long.LongData(
        "--time-limit was reached", workload=WORKLOAD, episodes=[episode(outcome="incomplete", info={"answered_s": 90})]
    )
    assert long.judge(data).not_tested == [
        "Sessions older than 90 s, while your longest episodes last about 246 s. Give a --time-limit above 306."
    ]


@pytest.mark.parametrize(("outcome", "waiting", "found"), [("incomplete", {"verify": 50}, 1), ("ok", None, 0)])
def test_a_group_is_blocked_if_its_other_episodes_do_not_end(outcome, waiting, found):
    episodes = [episode(outcome="aborted"), *(episode(index, 10, outcome=outcome) for index in (1, 2, 3))]
    conclusion = groups.judge(groups.GroupsData(episodes=episodes, waiting=waiting))
    assert codes(conclusion.findings) == [("group_blocked", "fail")] * found


@pytest.mark.parametrize(
    ("longest_s", "dies", "expected", "not_tested"),
    [
        (60, lambda test: False, [], []),
        (30, lambda test: False, [], ["Idle gaps longer than 30 s. Raise --time-limit."]),
        (12, lambda test: False, [("part_unfinished", "invalid")], []),
        (60, lambda test: test.gap_s >= 45, [("idle_sessions_die", "fail")], []),
        (240, lambda test: test.gap_s >= 120, [("idle_sessions_die", "warning")], []),
        (60, lambda test: not test.answers_pings, [("short_ping_timeout", "warning")], []),
        (60, lambda test: not test.answers_pings and test.gap_s >= 45, [], []),
    ],
)
def test_idle_gaps_are_judged_against_those_of_the_workload(longest_s, dies, expected, not_tested):
    tests = idle_tests(longest_s, pings=True)
    records = [episode(i, 1, "closed" * dies(it), info={"survived": not dies(it)}) for i, it in enumerate(tests)]
    data = idle.IdleData(workload=WORKLOAD, idle=read_idle(tests, records))
    conclusion = idle.judge(CheckOptions(idle_max=longest_s), data)
    found = [each for each in conclusion.findings if each["code"] != "check_unfinished"]
    assert (codes(found), conclusion.not_tested) == (expected, not_tested)


@pytest.mark.parametrize("share", [0, 0.01, 0.1, 0.9])
def test_rewards_that_stop_are_told_from_sparse_ones(share):
    for seed in range(50):
        rng = random.Random(seed)
        long_ones = [(rng.randint(8, 20), 1.0) for _ in range(200)]
        short_ones = [(3, float(rng.random() < share)) for _ in range(600)]
        sparse = rewards.RewardsData(rewards=[*short_ones[:200], *long_ones, *short_ones[200:]])
        assert not rewards.judge(sparse).findings
    stopped = rewards.judge(rewards.RewardsData(rewards=[*short_ones[:200], *[(3, 0.0)] * 400]))
    assert codes(stopped.findings) == [("rewards_stopped", "fail")] * (share >= 0.1)


def test_the_idle_part_claims_no_gap_if_it_only_watched_a_connection():
    watched = {"closed_after_s": 5.0, "watched_s": 5.0, "client": None, "client_reuses_for_s": None}
    conclusion = idle.judge(CheckOptions(idle_max=60), idle.IdleData(idle_connection=watched))
    assert conclusion.headline == "No session was left idle, so only an idle connection was watched"


@pytest.mark.parametrize(("reward", "applies"), [(1.0, True), (0.0, False)])
def test_the_rewards_part_of_a_vector_pool_applies_only_if_a_reward_was_earned(tmp_path, reward, applies):
    context, data = fake_context(tmp_path, None, classes=[replace(USER, protocol="vector")]), PreflightData()
    played = SimpleNamespace(directory=tmp_path / "step/a", episodes=[episode(reward=reward)], result=None)
    context.whole.handles.append(played)
    timetable = Timetable(context, 900, data, None)
    _Parts(context, PreflightOptions(sessions=64), data, timetable)._rewards(rewards.RewardsData())
    assert (data.parts["rewards"].not_applicable is None) == applies


def test_a_quota_is_measured_over_the_runs_that_share_it():
    def run(folder, began_s, accepted, refused):
        failure = {**episode(failure="HTTP 429")["failure"], "code": "http_429", "phase": "verify"}
        rows = [{"t_s": 1, "ops": {"verify": {"count": accepted + refused + 2, "failed": refused, "unanswered": 2}}}]
        return PastRun(folder, began_s, [{**episode(outcome="failed"), "failure": failure}] * refused, rows)

    runs = [run("check/a", 0, 15, 0), run("soak/b", 20, 45, 7), run("step/c", 85, 60, 3)]
    (found,) = history_findings(runs, 32, WORKLOAD)
    assert (found["code"], found["run"], found["data"]["calls"]) == ("rate_limit", "soak/b", 60)


@pytest.mark.parametrize(("last", "expected"), [("HTTP 500", ["server_worn_out"]), (None, [])])
def test_a_server_is_worn_out_if_nothing_has_worked_since_some_point(last, expected):
    failures = (None, "HTTP 500", "HTTP 500", "HTTP 500", last)
    runs = [PastRun(f"part/{n}", 15 * n, [episode(failure=failure)] * 10, []) for n, failure in enumerate(failures)]
    assert [each["code"] for each in history_findings(runs, 32, WORKLOAD)] == expected


@pytest.mark.parametrize("limit_s", [30, 180, 900, 7200])
def test_parts_that_all_overrun_still_leave_time_for_the_last(limit_s):
    left_s = limit_s
    for part in ("check", "soak", "integrity", "capacity", "step", "rewards", "groups"):
        share = time_share(part, left_s, limit_s, 1.0, has_groups=True)
        assert 0 < share.planned_s <= share.most_s <= left_s
        left_s -= share.most_s


@pytest.mark.parametrize("group", [1, 4, 16])
@pytest.mark.parametrize("users", [16, 17, 32, 48, 512])
def test_the_parts_that_overlap_have_whole_groups_within_the_sessions(users, group):
    share = session_share(users, group)
    assert sum(share) <= users and share.soak and not any(each % group for each in share)


def test_think_times_are_shortened_only_if_a_step_does_not_fit():
    assert plan_step(WORKLOAD, 0.05, 500).think_max_s is None
    short = plan_step(WORKLOAD, 0.05, 10)
    assert 5 < short.steps * 20 * short.think_max_s / 2 < 10


def test_a_large_folder_loses_no_episode_and_no_linked_page(tmp_path, monkeypatch):
    monkeypatch.setattr(pruning, "_MOST_BYTES", 4200)
    runs = []
    for name, verdict in (("failed", "fail"), ("linked", "pass"), ("plain", "pass")):
        runs.append(SimpleNamespace(directory=tmp_path / name, result={"verdict": verdict}))
        runs[-1].directory.mkdir()
        for file in ("report.html", "episodes.jsonl"):
            (tmp_path / name / file).write_bytes(b'{"ok": 1}\n' * 100)
    (tmp_path / "report.html").write_text('<a href="./linked/report.html">')
    pruning.prune(tmp_path, runs)
    left = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.glob("*/*"))
    whole = ["failed/episodes.jsonl", "failed/report.html", "linked/episodes.jsonl", "linked/report.html"]
    assert left == [*whole, "plain/episodes.jsonl.gz"]
    assert read_episodes(tmp_path / "plain") == [{"ok": 1}] * 100
    (tmp_path / left[-1]).write_bytes((tmp_path / left[-1]).read_bytes()[:20])
    with pytest.raises(UnreadableRun, match="is damaged"):
        read_episodes(tmp_path / "plain")


@pytest.mark.parametrize(("top", "estimate"), [(80_100_000, None), (144_000_000, 2_000_000)])
def test_a_heap_that_earlier_parts_left_does_not_make_sessions_seem_free(top, estimate):
    points = [OpenSessions(0, 80_000_000), OpenSessions(32, top)]
    cost = session_cost(CostReadings(open_sessions=points, fresh_bytes=48_000_000))
    assert cost["memory_bytes"] == estimate and cost["memory_interval_bytes"][1] >= 1_000_000


@pytest.mark.parametrize(
    ("outcomes", "is_enough"),
    [(["pass"], False), (["pass", "pass"], True), (["pass", "fail"], True), (["pass", "generator"], False)],
)
def test_a_search_that_is_short_of_time_stops_at_a_rough_answer(outcomes, is_enough):
    assert has_rough_answer([Trial(*each) for each in zip((32, 64), outcomes, strict=False)], 64) == is_enough
