import json
import random
import time
from types import SimpleNamespace

import pytest
from fake_runs import fake_context, summary_of
from running import think, turns

from envusers.studies.drill import drive
from envusers.studies.drill.judge import judge
from envusers.studies.drill.options import DrillOptions
from envusers.studies.drill.replies import KEY, compare
from envusers.studies.files import describe_study

DISRUPTED_AT = 2.5


def episodes(observe=lambda index, turn: {"count": turn}, reward=lambda index: 1.0, failed=()):
    """Sixteen episodes of four turns, one turn a second."""

    def call(index, turn):
        reply = {"observation": observe(index, turn), "reward": None, "done": False}
        return {"op": "step", "turn": turn, "at": turn, "request": {}, "reply": reply}

    return [
        {"index": i, "outcome": "failed" if i in failed else "ok", "reward": reward(i)}
        | {"info": {KEY: [call(i, turn) for turn in range(1, 5)]}}
        for i in range(16)
    ]


def forgetful(lost):
    return lambda index, turn: {"count": turn - 2 * (index < lost and turn > DISRUPTED_AT)}


def test_episodes_that_go_on_from_a_lost_count_are_wrong_unless_they_failed():
    disturbed = episodes(forgetful(6), lambda index: float(index >= 4), failed={0})
    found = compare(episodes(), episodes(), disturbed, episodes(), DISRUPTED_AT)
    assert (len(found.wrong), found.wrong_returns, found.compares_state) == (5, 3, True)
    assert found.wrong[0] == {"episode": 1, "turn": 3, "field": "step.observation.count", "expected": 3, "found": 1}
    assert not compare(episodes(), episodes(), episodes(forgetful(6)), [], DISRUPTED_AT, ["count"]).wrong


def test_one_odd_episode_is_a_doubt():
    found = compare(episodes(), episodes(), episodes(forgetful(1)), episodes(), DISRUPTED_AT)
    assert (len(found.wrong), len(found.doubtful)) == (0, 1)


def test_a_new_process_may_have_a_new_id_but_not_other_rewards():
    def served_by(boot):
        return lambda index, turn: {"count": turn, "boot": boot if turn > DISRUPTED_AT else "a"}

    before, after = episodes(served_by("a")), episodes(served_by("b"))
    assert not compare(before, before, after, after, DISRUPTED_AT).wrong
    assert len(compare(before, before, after, episodes(served_by("b"), lambda _: 0.0), DISRUPTED_AT).wrong) == 16


@pytest.mark.parametrize("share", [0.005, 0.02, 0.5])
def test_an_env_that_is_random_by_itself_is_almost_never_wrong(share):
    rng = random.Random(0)

    def played():
        return episodes(lambda *_: {"luck": rng.random() < share}, lambda _: float(rng.random() < share))

    assert sum(bool(compare(*(played() for _ in range(4)), DISRUPTED_AT).wrong) for _ in range(300)) <= 1


@pytest.mark.parametrize(("outcome", "wall_s", "delay_s"), [("ok", 5.5, 1.5), ("ok", 3.9, 0), ("failed", 2.5, None)])
def test_a_step_that_lost_every_episode_has_no_delay(outcome, wall_s, delay_s):
    def step(outcome, wall_s):
        played = [each | {"outcome": outcome, "group": 0, "start_s": 0, "end_s": wall_s} for each in episodes()]
        counts = {"started": 16, "ok": 0, "failed": 0, outcome: 16}
        return drive.DrillStep("step", 0, {"wall_s": wall_s, "episodes": counts, "groups": None}, played, False)

    calm = step("ok", 4.0)
    kill = SimpleNamespace(began_at=2, unanswered_until=None, what="It was killed", error=None)
    data = drive.DrillData(calm=[calm, calm], disturbed=[step(outcome, wall_s)], recovered=calm, disruption=kill)
    assert judge(DrillOptions(disrupt="kill"), data).details["step_delay_s"] == delay_s


def test_a_killed_replica_loses_its_own_episodes_and_comes_back(cli):
    load = ("--sessions", 8, "--group-size", 2, *turns(2), *think(0.4), "--reset-data", '{"note": "private-words"}')
    drill = cli.run("benchmark", "--wait", 0.01, "--disrupt", "kill", "--replicas", 2, *load, command="drill")
    result = json.loads((drill.out / "drill.json").read_text())
    assert (drill.code, result["episodes_under_way"], result["episodes_lost"], result["groups_lost"]) == (0, 8, 4, 4)
    assert result["recovery_s"] > 0 and result["steps"][-1]["ok"] == 8 and (drill.out / "report.html").exists()
    assert [path for path in drill.out.rglob("*.json*") if "private-words" in path.read_text()] == []


def test_the_stored_command_line_has_no_secret_of_the_disrupting_command(tmp_path):
    options = DrillOptions(disrupt_command="kubectl --token=hunter2-42 rollout restart env", pause_time=2)
    line = describe_study("drill", options, fake_context(tmp_path, None))["command_line"]
    assert line == "envusers drill --disrupt-command 'kubectl --token=[secret] rollout restart env' --pause-time 2"


def test_the_workload_on_the_page_says_when_other_episodes_were_played(tmp_path):
    context = fake_context(tmp_path, None)
    assert context.classes and "before the study changed" not in context.describe_workload()
    context.short_episodes((1, 1), (0.01, 0.02))
    assert context.describe_workload().endswith("(before the study changed turns or think times)")


def test_an_episode_is_dated_by_its_runs_clock_however_late_it_starts_after_the_release(tmp_path):
    def script(run):
        run.began_at, run.waiting_before = time.monotonic() - 100, 1
        yield
        run.episodes.append({"start_s": 160.0, "end_s": 161.0})
        return summary_of(run.spec)

    context = fake_context(tmp_path, script)
    step = drive._play(context, "disturbed", context.spec, lambda found: False)
    assert step.time_of(161.0) == pytest.approx(time.time() + 61, abs=20)
