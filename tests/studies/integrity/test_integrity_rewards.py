"""Plays the whole study against envs that are functions, with no process."""

import itertools
import json
import random
from dataclasses import replace

import pytest
from fake_runs import USER, fake_context, spec_of, summary_of

from envusers.analysis.replay import ReplayTotals
from envusers.harness.master.replay import Replay
from envusers.studies.base import play
from envusers.studies.integrity.options import IntegrityOptions
from envusers.studies.integrity.study import STUDY
from envusers.studies.integrity.witness import Witness


class Env:
    """`reward` and `text` are given the task, the sessions at once, and the number of episodes before this one."""

    def __init__(self, reward, text=lambda task, sessions, before: "ok"):
        self.reward, self.text, self.played, self.runs = reward, text, itertools.count(), []

    def __call__(self, run):
        spec, plan = run.spec, run.spec.probe.plan
        size, logs = plan.settings.group_size, plan.logs and Replay(plan.logs, plan.settings, [])
        self.runs.append(spec)
        for step in range(spec.settings.rl_steps):
            for index in range(step * spec.users, (step + 1) * spec.users):
                group = plan.groups[index // size % len(plan.groups)]
                task = group * size + index % size
                task = logs.episode_for(index, task)[1] if logs else task
                run.episodes.append(self.episode(index, task, group, spec.users, plan))
            yield
        (totals := ReplayTotals()).add(run.episodes)
        return summary_of(spec, run.episodes, replay=totals)

    def episode(self, index, task, group, sessions, plan):
        situation = (task, sessions, next(self.played))
        reward, seed = self.reward(*situation), group if plan.adds_seed else None
        reply = {"observation": {"text": self.text(*situation)}, "reward": reward, "done": True}
        call = {"op": "step", "turn": 1, "is_turn": True, "request": None, "reply": reply, "foreign": []}
        trace = {"script": task, "group": group, "seed": seed, "marker": "", "marked": True, "late_call": None}
        record = {"index": index, "user": "Agent", "step": 1, "group": index, "outcome": "ok", "reward": reward}
        record |= {"start_s": 0, "end_s": 1, "queue_s": 0, "info": {"integrity": trace | {"calls": [call]}}}
        if plan.logs:
            place = {"file": "log", "line": task + 1, "position": task, "group": index, "group_size": 1}
            logged = plan.logs.episode_at(task).get("reward")
            record["replay"] = place | {"logged_reward": logged, "reward": reward, "departure": None}
        return record


def context_for(env, folder, logged=None, **options):
    if logged:
        rows = [{"calls": [{"action": {"n": task}}], "reward": logged(task)} for task in range(64)]
        (folder / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
        options["replay"] = [str(folder / "log.jsonl")]
    protocol = options.pop("protocol", "openenv")
    return fake_context(folder, env, spec_of(seed=1, **options), classes=[replace(USER, protocol=protocol)])


def studied(env, folder, logged=None, **options):
    context = context_for(env, folder, logged, **options)
    result = play(STUDY, IntegrityOptions(), context, STUDY.data())
    result["codes"] = [each["code"] for each in result["findings"]]
    return result


def odd(task, *_):
    return task % 2


def coin(chance, seed=0):
    rng = random.Random(seed)
    return lambda *_: int(rng.random() < chance)


@pytest.mark.parametrize(
    ("reward", "verdict", "codes"),
    [
        pytest.param(odd, "pass", [], id="as logged"),
        pytest.param(lambda *_: 0, "fail", ["rewards_lost"], id="always 0"),
        pytest.param(lambda task, *_: odd(task) * (task != 61), "fail", ["rewards_lost"], id="one task is broken"),
        pytest.param(lambda task, _, before: odd(task) * (before != 21), "fail", ["rewards_lost"], id="one play"),
        pytest.param(lambda task, _, before: odd(task) * (before < 40), "fail", ["rewards_lost"], id="a quota"),
        pytest.param(lambda task, n, _: odd(task) * (n < 5), "fail", ["rewards_differ", "rewards_lost"], id="load"),
        pytest.param(lambda *_: None, "invalid", ["rewards_lost"], id="no reward at all"),
        pytest.param(lambda *_: 1, "pass", ["reward_differs_from_log"], id="more than logged"),
    ],
)
def test_episodes_must_earn_what_their_log_did(reward, verdict, codes, tmp_path):
    result = studied(Env(reward), tmp_path, odd)
    assert (result["verdict"], result["codes"]) == (verdict, codes)


def test_only_episodes_that_do_not_repeat_are_left_out(tmp_path):
    flip = coin(0.3)
    result = studied(Env(lambda task, *_: flip() if task % 8 == 3 else odd(task)), tmp_path, odd)
    assert result["verdict"] == "pass" and "episodes_unrepeatable" in result["codes"]
    assert 0 < result["unrepeatable"] <= 8 and result["replay"]["varies_alone"]


def test_unrepeatable_episodes_do_not_hide_a_loss_in_others(tmp_path):
    flip = coin(0.3)
    result = studied(Env(lambda task, *_: flip() if task % 8 == 3 else odd(task) * (task != 61)), tmp_path, odd)
    assert result["codes"][0] == "rewards_lost" and "1 of the 64" in result["reasons"][0]


@pytest.mark.parametrize("chance", [0.1, 0.5, 0.7])
@pytest.mark.parametrize("seed", range(3))
def test_a_random_env_neither_passes_nor_is_accused(chance, seed, tmp_path):
    flip = coin(chance, seed)
    result = studied(Env(lambda task, *_: odd(task) * flip()), tmp_path, odd)
    assert (result["verdict"], result["codes"][0]) == ("invalid", "rewards_lost")


def test_episodes_that_get_another_task_each_time_are_not_accused(tmp_path):
    result = studied(Env(lambda *_: 0, lambda task, _, before: f"question {before * 7 % 1000}"), tmp_path, odd)
    assert (result["verdict"], result["codes"]) == ("invalid", ["rewards_lost", "seed_ignored"])


def test_a_field_that_always_varies_excuses_no_loss(tmp_path):
    env = Env(lambda task, *_: odd(task) * (task < 50), lambda task, _, before: f"joke {before * 7 % 1000}")
    assert studied(env, tmp_path, odd)["verdict"] == "fail"


@pytest.mark.parametrize(
    ("options", "verdict"),
    [
        ({"waive": ["rewards_lost"]}, "pass"),
        ({"threshold": ["replay.mismatch_ratio<0.1"]}, "pass"),
        ({"threshold": ["replay.mismatch_ratio<0.01"]}, "fail"),
    ],
)
def test_the_user_may_allow_losses(options, verdict, tmp_path):
    assert studied(Env(lambda task, *_: odd(task) * (task < 60)), tmp_path, odd, **options)["verdict"] == verdict


@pytest.mark.parametrize("protocol", ["openenv", "swe_rex"])
def test_no_rewards_in_the_log_or_the_replies_is_not_tested(protocol, tmp_path):
    result = studied(Env(lambda *_: None), tmp_path, lambda task: None, protocol=protocol)
    assert result["verdict"] == "pass" and result["not_tested"][0].startswith("Rewards, because")


@pytest.mark.parametrize(
    ("env", "verdict", "codes"),
    [
        pytest.param(Env(odd), "pass", [], id="healthy"),
        pytest.param(Env(lambda task, _, before: odd(task) * (before < 8)), "fail", ["rewards_lost"], id="quota"),
        pytest.param(
            Env(lambda task, _, before: (task == 0) * (before < 8)), "fail", ["rewards_lost"], id="one earner"
        ),
        pytest.param(Env(lambda task, n, _: odd(task) * (n < 5)), "fail", ["rewards_differ"], id="load"),
        pytest.param(Env(odd, lambda _, __, before: before > 30), "fail", ["state_corrupted"], id="corrupted"),
        pytest.param(Env(odd, lambda _, __, before: before > 0), "pass", ["state_corrupted"], id="a warm-up"),
        pytest.param(Env(odd, lambda _, __, before: before), "pass", [], id="a counter"),
        pytest.param(Env(odd, lambda _, __, before: before // 20), "pass", ["seed_ignored"], id="a slow clock"),
    ],
)
def test_generated_scripts_are_compared_with_themselves(env, verdict, codes, tmp_path):
    result = studied(env, tmp_path)
    assert (result["verdict"], result["codes"]) == (verdict, codes)


def test_every_run_plays_whole_groups(tmp_path):
    result = studied(env := Env(odd), tmp_path, group_size=6)
    assert result["verdict"] == "pass" and {spec.users for spec in env.runs} == {6, 30}


def test_members_of_a_group_that_disturb_each_other_are_not_taken_for_a_random_env(tmp_path):
    env = Env(odd, lambda task, sessions, before: task if sessions == 1 else before * 7 % 1000)
    assert studied(env, tmp_path, group_size=4)["codes"] == ["replies_differ"]


@pytest.mark.parametrize(("breaks", "codes"), [(False, []), (True, ["rewards_lost"])])
def test_a_witness_sees_what_broke_between_its_plays(breaks, codes, tmp_path):
    context, witness = context_for(env := Env(odd), tmp_path), Witness()
    witness.play(context, "first")
    env.reward = (lambda *_: 0) if breaks else odd
    witness.play(context, "last")
    assert [each["code"] for each in witness.findings()] == codes and len(env.runs) == 2 + breaks
