"""What a study plans for when it is given --replay."""

import json

import pytest

from envusers.launch.locustfile import UserClass
from envusers.studies import launcher as launcher_module
from envusers.studies.launcher import Launcher
from envusers.studies.options import RunArguments, StudyOptions

OWN = UserClass("Own", "openenv", None, most_turns=20, fixture=None, think_mean_s=10, think_long_s=19)
SHORTENED = ["--think-min", 0.1, "--think-max", 0.6]


@pytest.mark.parametrize(
    ("thinks_s", "options", "mean_s", "long_s", "trial_options"),
    [
        ((30, 50), (), 40, 50, SHORTENED),
        ((0.01, 0.03), (), 0.02, 0.03, []),
        ((2, None), (), 6, 19, SHORTENED),
        ((30, 50), ("--think-max", "19"), 10, 19, []),
    ],
)
def test_the_log_gives_the_turns_and_think_times(
    tmp_path, monkeypatch, thinks_s, options, mean_s, long_s, trial_options
):
    monkeypatch.setattr(launcher_module, "user_classes", lambda *_: [OWN])
    calls = [{"name": "add", "think_s": think_s} for think_s in thinks_s] + [{"name": "add", "same_turn": True}]
    (log := tmp_path / "log.jsonl").write_text(json.dumps({"calls": calls}) + '\n{"calls": [')
    arguments = RunArguments("capacity", ["--replay", str(log), *options], {})
    launcher = Launcher("capacity", StudyOptions(), None, arguments, print)
    [user] = launcher.classes
    assert (user.most_turns, user.think_mean_s, user.think_long_s) == (2, pytest.approx(mean_s), long_s)
    assert launcher.short_episodes((3, 3), (0.1, 0.6)) == trial_options
    really_run, cut_line = arguments.notes
    assert ("really run" in really_run, "line 2: the line is cut short" in cut_line) == (True, True)
    arguments.files.rollouts.close()
