"""Reading suites. Nothing here sends load."""

import json

import pytest
from fake_runs import spec_of, summary_of
from running import ROOT

from envusers.core.errors import SetupError
from envusers.core.histogram import Histogram
from envusers.core.tally import CallTally
from envusers.suite.experiments import load_suites
from envusers.suite.results import figures_of

SMALLEST = """\
smoke:
  run: benchmark
  options: {users: 20, min-turns: 2, max-turns: 2, think-min: 0, think-max: 0.1, wait: 0.1}
  thresholds: ["step.p95<1s"]
"""
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))


@pytest.fixture
def load(tmp_path):
    def load(content, name="a_tests.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_suites([str(tmp_path)])

    return load


def test_the_shipped_suites_are_valid():
    assert {"smoke", "awm-step[users=2000]", "http[users=10]"} <= {e.name for e in load_suites([str(ROOT / "suites")])}


@pytest.mark.parametrize(
    "content",
    [
        SMALLEST.encode("utf-8-sig"),
        SMALLEST.encode("utf-16"),
        SMALLEST.replace("\n", "\r\n"),
        f"---\n---\n{SMALLEST}---\n# nothing\n",
        SMALLEST.replace("options", "OPTIONS").replace("min-turns", "Min_Turns").replace("users", "u"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(load, content):
    (experiment,) = load(content, "A_TESTS.YML")
    assert (experiment.name, experiment.run) == ("smoke", "benchmark")
    assert " ".join(experiment.arguments) == (
        "--users=20 --min-turns=2 --max-turns=2 --think-min=0 --think-max=0.1 --wait=0.1 --threshold=step.p95<1s"
    )


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ("options: {users: 1e3, seed: 010}", ["--users=1000", "--seed=010"]),
        ("options: {hold: yes, verify: no, exclude-tools: no}", ["--hold", "--exclude-tools=no"]),
        ("options: {exclude_tools: [a, b], tool-weights: {c: 3}}", ["--exclude-tools=a,b", "--tool-weights=c=3"]),
        ("options: {agent-error: [a b, 'c,d']}", ["--agent-error=a b", "--agent-error=c,d"]),
        ("options: {<<: {users: 1, seed: 2}, users: 3}", ["--users=3", "--seed=2"]),
        ("options: {tags: [act, read], only-summary: true}", ["--tags", "act", "read", "--only-summary"]),
        ("options: {tags:[act,read]}", ["--tags", "act", "read"]),  # YAML 1.2 parsers refuse this.
        ("stop: {episode_reward_mean: -1}", ["--threshold=reward.mean>=-1"]),
        (
            "stop: {timesteps_total: 1e3, time_total_s: 40}",
            ["--stop-after-turns=1000", "--run-time=40", "--threshold=turns.per_second>=25"],
        ),
    ],
)
def test_values_become_arguments(load, body, arguments):
    assert list(load(f"a:\n  {body}")[0].arguments) == arguments


def test_json_options_keep_what_yaml_would_mangle(load):
    (experiment,) = load("a:\n  options:\n    reset-data: {Id: 007, at: 1:30, land: no, n: 1e3, i: 3, s: '3', b: true}")
    expected = {"Id": "007", "at": "1:30", "land": "no", "n": 1000, "i": 3, "s": "3", "b": True}
    assert json.loads(experiment.arguments[0].partition("=")[2]) == expected


def test_a_matrix_names_each_cell_without_its_secrets(load):
    experiments = load("a:\n  matrix: {run: [episodes, awm], reset-data: [{api_key: hunter2hunter2}], users: 2}")
    assert [(e.name, e.run) for e in experiments] == [
        ("a[run=episodes, reset-data=#1, users=2]", "episodes"),
        ("a[run=awm, reset-data=#1, users=2]", "awm"),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a:\n  treshold: x", r":2: unknown key 'treshold'.*did you mean 'thresholds'"),
        ("a:\n  run: benchmrk", r":2: .*did you mean 'benchmark'"),
        ("a:\n  options:\n    think-mx: 1", r":3: unknown option --think-mx; did you mean '--think-m"),
        ("a:\n  options:\n    min-turn: 1", r":3: unknown option --min-turn; did you mean '--min-turns'"),
        ("a:\n  options:\n    spawn-rate: fast", r":3: .*--spawn-rate"),
        ("a:\n  options:\n    run-time: 1:30", r":3: --run-time '1:30' is not a time"),
        ("a:\n  options:\n    think-max: 0,5", r":3: --think-max '0,5'"),
        ("a:\n  options:\n    users: [1, 2]", r":3: .*matrix"),
        ("a:\n  options: {server-error: [a, '(']}", r":2: --server-error '\(': it is not a regular expression"),
        ("a:\n  options:\n    users:", r":3: --users needs one value"),
        ("a:\n  options: {min-turns: 5, max-turns: 2}", r":2: --min-turns 5 is above"),
        ("a:\n  options: {users: 2, keep: 3}", r":2: --keep 3 is more"),
        ("a:\n  options: {reset-data: gone.csv}", r":2: .*gone.csv"),
        ("a:\n  options: {fixture: --eror-rate 1}", r":2: --fixture"),
        ("a:\n  options: {out: /tmp}", r":2: 'out' is not an option"),
        ("a:\n  options:\n    think_max: 1\n    think-max: 2", r":4: 'think-max' is given twice, first at .*:3"),
        ("a: {}\na: {}", r":2: 'a' is given twice"),
        ("a: {}\n---\na: {}", r":3: the name 'a' is taken by .*:1"),
        ("a:\n  thresholds:\n    - rset.p95<2s", r":3: .*did you mean 'reset.p95'"),
        ("a:\n  retries: -1", r":2: retries is a count"),
        ("a:\n  stop: {time_total_s: 5}\n  options: {t: 5}", r":2: 'stop' sets --run-time"),
        (f"a:\n  matrix: {{users: {list(range(1, 21))}, seed: {list(range(20))}}}", r":2: .*400 combinations"),
        ("a:\n  server: envusers serve", r":2: where will the server listen"),
        ("a:\n  server: cd x && serve {port}", r":2: .*without a shell"),
        ("a:\n  server: no-such-program {port}", r":2: server: there is no program"),
        ("a: !!python/object/apply:os.getpid []", r":1: the tag .* is not allowed"),
        ("a:\n\trun: awm", r":2: .*tabs"),
        ("a:\n  run:\xa0awm\n  retries: 1", r":3: .*no-break spaces"),
        ("run: awm", r":1: 'run' is not an experiment"),
        ("# nothing", r"no experiment in it"),
        ("caf\xe9: {}".encode("latin-1"), r"save it as UTF-8"),
        ("a: &a [*a]", r"too large or too deep"),
        pytest.param(BOMB, r"too large or too deep", id="aliases"),
        pytest.param("- " * 5000, r"too deep", id="nesting"),
        pytest.param("#" * (2**20 + 1), r"at most 1 MiB", id="size"),
    ],
)
def test_a_mistake_is_named_with_its_line(load, content, message):
    with pytest.raises(SetupError, match=message):
        load(content)


def test_the_mistakes_of_all_files_come_together(load):
    load("a: {}\n", "first_tests.yaml")
    with pytest.raises(SetupError, match=r"(?s)2 mistakes.*second_tests.yaml:1: the name 'a'.*second_tests.yaml:2"):
        load("a: {}\nb: {retries: x}", "second_tests.yaml")


@pytest.mark.parametrize(
    ("options", "argument"),
    [
        ("env: a.py:Env, env_runner: threads, env_workers: 2", "--env-runner=threads"),
        ("env: a.py:Env, env_kwargs: {size: 8}", '--env-kwargs={"size":8}'),
        ("prometheus: localhost:9090, prometheus_selector: 'pod=\"env\"'", '--prometheus-selector=pod="env"'),
    ],
)
def test_options_that_need_each_other_are_accepted_together(load, options, argument):
    (experiment,) = load(f"a:\n  options: {{{options}}}\n")
    assert argument in experiment.arguments


def test_an_option_that_needs_another_is_refused_alone(load):
    with pytest.raises(SetupError, match="name the env with --env"):
        load("a:\n  options: {env_runner: threads}\n")


def test_an_env_that_only_verifies_has_a_turn_latency():
    summary = summary_of(spec_of(), calls=[("verify", CallTally(Histogram([7.0])))])
    assert figures_of(summary)["turn_p50_ms"] == 7.0
