from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

import envusers
from envusers.api.keywords import as_text


@pytest.mark.parametrize(
    ("keywords", "arguments"),
    [
        ({"users": np.int64(8), "think_max": 0.5, "min_turns": 2.0}, "--users=8 --think-max=0.5 --min-turns=2"),
        ({"hold": True, "verify": False, "seed": None, "url": "a"}, "--hold --host=a"),
        ({"thresholds": ["reset.p95<2s", "step.p50<1s"]}, "--threshold=reset.p95<2s --threshold=step.p50<1s"),
        ({"threshold": "reset.p95<2s", "run_time": timedelta(minutes=1)}, "--threshold=reset.p95<2s --run-time=60"),
        ({"tool_weights": {"buy": 3, "*": 1}, "hosts": ("a", "b")}, "--tool-weights=buy=3,*=1 --hosts=a,b"),
        ({"reset_data": [{"n": np.int64(3)}], "action": Path("a.csv")}, '--reset-data=[{"n":3}] --action=a.csv'),
        ({"fixture": ["--hold=a b"]}, "--fixture='--hold=a b'"),
    ],
)
def test_keywords_become_options(keywords, arguments, warm):
    assert " ".join(warm.parse_only([], as_text(keywords))["words"]) == arguments


def test_many_rows_need_no_file(warm):
    rows = [{"task_idx": index} for index in range(50_000)]
    assert warm.parse([], as_text({"reset_data": rows})).files.inputs.reset_rows == rows


@pytest.mark.parametrize(
    ("arguments", "keywords", "words"),
    [
        ((), {"hold": "no"}, "hold is True or False"),
        ((), {"reset_data": {"when": object()}}, "reset_data must be a dict"),
        ((), {"web": True}, "only on the command line"),
        ((dict,), {}, "save the user class in a .py file"),
        (("awn",), {}, "did you mean 'awm'"),
    ],
)
def test_a_bad_argument_is_a_setup_error_that_leaves_nothing_behind(arguments, keywords, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(envusers.SetupError, match=words):
        envusers.run(*arguments, **keywords)
    assert not any(tmp_path.iterdir())


def test_one_value_to_vary_is_not_split_into_its_letters(monkeypatch):
    monkeypatch.setattr("envusers.api.commands._study", lambda *arguments: arguments[-1])
    options = envusers.tune(vary={"env-runner": "threads", "env-workers": [1, 2], "replicas": 12})
    assert options["vary"] == ["env-runner=threads", "env-workers=1,2", "replicas=12"]
