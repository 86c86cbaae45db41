import json

import pytest
from running import ROOT

from envusers.analysis.replay import ReplayTotals
from envusers.core.findings import outcome_of
from envusers.studies.integrity.replay_compare import Play, ReplayRuns
from envusers.studies.integrity.replay_judge import judge_replay


def play(reward, logged=1, departs_at=None):
    departure = departs_at and {"call": departs_at, "tool": "add", "kind": "result"}
    place = {"file": "log", "line": 1, "position": 0, "group": 0, "group_size": 1}
    return Play(0, place | {"logged_reward": logged, "reward": reward, "departure": departure})


@pytest.mark.parametrize(
    ("loaded", "alone", "verdict", "counts"),
    [
        ([play(1)] * 64, [], "pass", (0, 0, 0)),
        ([play(0)] * 64, [play(1)] * 2, "fail", (64, 0, 0)),
        ([play(0)] * 64, [play(0)] * 2, "pass", (0, 64, 0)),
        ([play(0, logged=0.9)] * 32 + [play(1, logged=0.9)] * 32, [play(1, logged=0.9)] * 20, "fail", (32, 32, 0)),
        ([play(0)] * 64, [play(0), play(1)], "invalid", (0, 0, 64)),
        ([play(0)] * 64, [play(1)], "invalid", (0, 0, 0)),
        ([play(0)] + [play(1)] * 63, [play(1)] * 256, "invalid", (1, 0, 0)),
        ([play(1, departs_at=1)] * 64, [play(1, departs_at=2)] * 2, "fail", (64, 0, 0)),
        ([play(1, departs_at=2)] * 64, [play(1, departs_at=2)] * 2, "pass", (0, 0, 0)),
        ([play(1, logged=None)] * 64, [], "invalid", (0, 0, 0)),
    ],
)
def test_episodes_are_sorted_by_what_they_do_alone(loaded, alone, verdict, counts):
    totals = ReplayTotals()
    totals.add({"index": 0, "outcome": "ok", "replay": each.replay} for each in loaded)
    summary = {"verdict": "pass", "reasons": [], "episodes": {"failed": 0}, "replay": totals.summarise()}
    findings = judge_replay(ReplayRuns(0, 1, {"loaded": summary}, loaded, alone), None)
    replay = findings.details["replay"]
    assert outcome_of(findings.findings)["verdict"] == verdict
    assert (replay["differs_under_load"], replay["differs_alone_too"], replay["varies_alone"]) == counts


def test_rewards_lost_under_load_are_told_from_those_that_a_judge_changed(cli):
    judged = cli.write("judged.jsonl", '{"calls": [{"name": "save_note", "arguments": {"text": "hush"}}], "reward": 9}')
    logs = ("--replay", ROOT / "examples" / "rollouts.jsonl", "--replay", judged)
    study = cli.run(*logs, "--fixture=--zero-rewards-above 1", "--think-max", 0, command="integrity")
    result = json.loads((study.out / "integrity.json").read_text())
    examples = result["replay"]["examples"]
    assert (study.code, result["replay"]["compared"]) == (1, 64)
    assert sorted(each["line"] for each in examples["differs_under_load"]) == [1, 3, 4, 5, 6, 8]
    assert [(each["file"], each["alone_reward"]) for each in examples["differs_alone_too"]] == [(str(judged), 0)]
    assert [path for path in study.out.rglob("*.*") if b"hush" in path.read_bytes()] == []
