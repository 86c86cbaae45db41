"""What all studies share, with fake runs."""

import errno
import json

import pytest
from fake_runs import USER, fake_context, spec_of, summary_of

from envusers.cli.main import main
from envusers.core.errors import SetupError
from envusers.core.findings import finding
from envusers.studies import files
from envusers.studies.base import Conclusion, Study, StudyData, play
from envusers.studies.context import Context
from envusers.studies.options import StudyOptions


def study_of(drive, *findings, good="pass"):
    return Study(
        name="check",
        description="",
        epilog="",
        options=StudyOptions,
        controlled={},
        most_users=None,
        data=StudyData,
        drive=lambda context, options, data: drive(context),
        judge=lambda options, data: Conclusion("Done", ["It was done."], findings, {"seen": []}, good=good),
        report=lambda summary: [],
    )


def played(context, drive, *findings, **keywords):
    return play(study_of(drive, *findings, **keywords), StudyOptions(), context, StudyData())


def three_runs(context):
    for users in (3, 6000, 98):
        context.play(f"run-{users}", context.spec.changed(users=users))


def warning_of_each_user(run):
    yield
    users = run.spec.users or 1
    found = finding("episodes_failed", f"{users} of {2 * users} failed.", severity="warning", count=users, of=2 * users)
    return {**summary_of(run.spec), "findings": [found]}


@pytest.mark.parametrize(
    ("options", "good", "verdict"),
    [
        ({}, "pass", "pass"),
        ({}, "info", "info"),
        ({"strict": True}, "info", "fail"),
        ({"strict": True, "waive": ["episodes_failed"]}, "pass", "pass"),
    ],
)
def test_the_findings_of_runs_are_merged_with_their_true_totals(tmp_path, options, good, verdict):
    summary = played(fake_context(tmp_path, warning_of_each_user, spec_of(**options)), three_runs, good=good)
    merged = summary["findings"][-1]
    assert (summary["verdict"], bool(summary["reasons"])) == (verdict, verdict == "fail")
    assert merged["message"].startswith("In 3 runs, 6,101 of 12,202 episodes failed.") and merged["run"] == "run-6000"
    assert json.loads((tmp_path / "check.json").read_text()) == summary


def test_a_waived_failure_is_listed_and_does_not_decide(tmp_path):
    context = fake_context(tmp_path, None, spec_of(waive=["does_not_work"]))
    summary = played(context, lambda context: None, finding("does_not_work", "It is broken."))
    assert (summary["verdict"], [each["waived"] for each in summary["findings"]]) == ("pass", [True])


def test_the_file_on_disk_says_cannot_tell_until_the_study_has_ended(tmp_path):
    saved = []
    played(fake_context(tmp_path, None), lambda context: saved.append((tmp_path / "check.json").read_text()))
    assert json.loads(saved[0])["verdict"] == "invalid" and "killed" in saved[0]


def test_an_interrupt_returns_the_run_under_way_and_ends_the_study(tmp_path):
    runs = []

    def interrupt(run):
        raise KeyboardInterrupt

    def drive(context):
        runs.append(context.play("first", context.spec, watch=interrupt))
        runs.append(context.play("second", context.spec))

    summary = played(fake_context(tmp_path, warning_of_each_user), drive)
    assert [run.stopped for run in runs] == [True]
    assert (summary["interrupted"], summary["verdict"]) == (True, "invalid")


def test_a_restart_between_two_runs_fails_the_study(tmp_path):
    answers = iter([[], ["pid 7"]])
    summary = played(fake_context(tmp_path, warning_of_each_user, replaced=lambda: next(answers)), three_runs)
    assert (summary["verdict"], summary["findings"][0]["code"]) == ("fail", "server_restarted")
    assert "'run-6000'" in summary["reasons"][0]


def test_a_run_without_results_ends_the_study_and_only_the_first_is_a_setup_error(tmp_path):
    def script(run):
        yield
        return summary_of(run.spec) if run.spec.users == 3 else None

    summary = played(fake_context(tmp_path, script), three_runs, finding("does_not_work", "It is broken."))
    assert [each["code"] for each in summary["findings"]][:2] == ["does_not_work", "cut_short"]
    with pytest.raises(SetupError, match="gave no summary"):
        played(fake_context(tmp_path, script), lambda context: context.play("first", context.spec))


def test_a_full_disk_keeps_the_last_checkpoint_and_the_answer(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    lines, found = [], finding("does_not_work", "It is broken.")
    context = fake_context(tmp_path, None, say=lines.append)
    summary = played(context, lambda context: monkeypatch.setattr(files, "replace_file", full), found)
    assert summary["verdict"] == json.loads((tmp_path / "check.json").read_text())["verdict"] == "fail"
    assert "No space left" in lines[-1]


def test_report_rebuilds_the_page_of_a_study(tmp_path):
    result = {"protocol": None, "seen": [], "episode": None, "tools": None}
    summary = played(fake_context(tmp_path, None), lambda context: None, finding("does_not_work", "It is broken."))
    (tmp_path / "check.json").write_text(json.dumps(summary | result))
    (tmp_path / "report.html").unlink()
    assert main(["report", str(tmp_path)]) == 0 and "It is broken." in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("options", "always", "expected"),
    [
        ({}, False, (3, 3, 0.6)),
        ({"max_turns": 9, "think_max": 30}, False, (None, 9, 30)),
        ({"max_turns": 9, "think": "lognormal:4,15"}, True, (3, 3, 0.6)),
    ],
)
def test_short_episodes_respect_the_users_options(tmp_path, options, always, expected):
    context = fake_context(tmp_path, None, spec_of(**options), classes=[USER])
    settings = context.short_episodes((3, 3), (0.1, 0.6), always=always).settings
    assert (settings.min_turns, settings.max_turns, settings.think_max, settings.think) == (*expected, None)


@pytest.mark.parametrize(("users", "expected"), [(1, 4), (7, 4), (8, 8)])
def test_a_study_plays_whole_groups(tmp_path, users, expected):
    assert Context.whole_groups(fake_context(tmp_path, None, spec_of(group_size=4)), users) == expected


@pytest.mark.parametrize(("refusals", "code"), [(3, "server_restarted"), (10**6, "server_lost")])
def test_a_server_that_comes_back_was_restarted_and_not_lost(tmp_path, monkeypatch, refusals, code):
    def cannot_start(run):
        yield

    monkeypatch.setattr("envusers.studies.context._RESTART_S", 5 if code == "server_restarted" else 0)
    looks = iter(range(refusals))
    context = fake_context(tmp_path, cannot_start, refusing=lambda: ["http://fake"] * (next(looks, None) is not None))
    summary = played(context, three_runs)
    assert (summary["verdict"], summary["findings"][0]["code"]) == ("fail", code)
