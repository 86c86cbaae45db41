"""What every study has in common, and the function that runs one.

study = study_named("soak")
options = study.options.from_options({"waves": 4, "host": "localhost:8000"})
result = run_study(study, options, "awm", ["--reset-data", "tasks.jsonl"], say=print)
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar, cast

import orjson

from envusers.core.errors import SetupError, Verdict
from envusers.core.findings import Outcome, finding, outcome_of
from envusers.core.results import FORMAT
from envusers.launch.child import LOG
from envusers.runs.directory import REPORT, RUN, claim_directory
from envusers.runs.page import Section, write_page
from envusers.runs.wording import describe_hosts
from envusers.studies.launcher import CutShort, Launcher
from envusers.studies.options import RunArguments, StudyOptions


@dataclass
class StudyData:
    """What a study has measured so far. Each study adds fields of its own, all with defaults."""

    cut_short: str | None = None
    """Why the study ended early, as a clause such as "it was interrupted"."""
    server_lost: str | None = None
    """A sentence that says when the server stopped listening, if it did. The study then fails."""


@dataclass(frozen=True)
class Findings:
    """What a study concludes from its data."""

    verdict: Verdict
    headline: str
    answer: list[str]
    """The sentences that the command prints last."""
    reasons: list[str]
    """The sentences that say why the verdict is `fail` or `invalid`. They are dropped for any other verdict."""
    details: Mapping[str, Any]
    """The study's own keys in its JSON file."""
    warnings: Mapping[str, str] = field(default_factory=dict)
    """The study's own warnings, as a message for each code. Those of its runs are added."""


OptionsT = TypeVar("OptionsT", bound=StudyOptions)
DataT = TypeVar("DataT", bound=StudyData)


@dataclass(frozen=True, kw_only=True)
class Study(Generic[OptionsT, DataT]):
    """A command that answers one question about a server with several runs. `studies/NAME/study.py` declares one."""

    name: str
    description: str
    epilog: str
    options: type[OptionsT]
    controlled: Mapping[str, str]
    """The options of a run that the study sets itself, each with the reason why a user cannot."""
    most_users: Callable[[OptionsT], int]
    """The number of users that the bundled server must have room for."""
    data: Callable[[], DataT]
    drive: Callable[[Launcher, OptionsT, DataT], None]
    """This plays the runs. It fills the data as it goes, so that a study that ends early still reports."""
    judge: Callable[[OptionsT, DataT], Findings]
    """This does no I/O, and accepts data that is filled only in part."""
    report: Callable[[Any], Sequence[Section]]
    """This makes the sections of the page from the content of the JSON file."""
    own_locustfile: str | None = None
    """The path of the locustfile that the study always plays, if it takes none from the user."""
    composite: bool = False
    """Whether the study is made of others. Its own answer and page then cover a lost server and every warning."""


class StudyResult(NamedTuple):
    summary: dict[str, Any]
    """The content of `NAME.json`."""
    directory: Path


def study_named(name: str) -> Study[Any, Any]:
    study: Study[Any, Any] = import_module(f"envusers.studies.{name}.study").STUDY
    return study


def run_study(
    study: Study[OptionsT, DataT],
    options: OptionsT,
    locustfile: str | None = None,
    run_arguments: Sequence[str] = (),
    say: Callable[[str], None] = lambda line: None,
) -> StudyResult:
    """Play a study, and write its JSON file and its page. Raises SetupError if it cannot start.

    `run_arguments` are options of `envusers run`, for each of its runs. `say` is given the lines of progress.
    A KeyboardInterrupt stops the current run, and the result then has `interrupted` set. It is raised again only if
    it came before the directory was made.
    """
    if locustfile and study.own_locustfile:
        raise SetupError(f"{study.name} takes no locustfile: give the server as --host URL")
    arguments = RunArguments(study.name, run_arguments, study.controlled)
    options = options.model_copy(update={"strict": options.strict or arguments.settings.strict})
    launcher = Launcher(study.name, options, study.own_locustfile or locustfile, arguments, say)
    with launcher.servers(study.most_users(options)):
        first_lines = ["No --host was given, so this tests the bundled demo server."] if launcher.bundled else []
        first_lines += [f"Note: {note}" for note in arguments.notes]
        directory = launcher.directory = claim_directory(options.directory(), study.name, f"{study.name}.json")
        try:
            return StudyResult(play(study, options, launcher, study.data(), first_lines)[0], directory)
        except SetupError:
            if not any(directory.rglob(RUN)):
                # Nothing was measured, so the corrected command may use the same --out.
                _discard(directory, f"{study.name}.json", launcher.run_directories)
            raise


def play(
    study: Study[OptionsT, DataT], options: OptionsT, launcher: Launcher, data: DataT, first_lines: Sequence[str] = ()
) -> tuple[dict[str, Any], Findings]:
    """Drive and judge a study whose servers and directory are ready. Write its files, and return its summary."""
    launcher.command, interrupted = study.name, False
    try:
        for line in first_lines:
            launcher.say(line)
        study.drive(launcher, options, data)
    except CutShort as cause:
        data.cut_short = str(cause)
    except KeyboardInterrupt:
        data.cut_short, interrupted = "it was interrupted", True
    data.server_lost = lost = launcher.server_lost
    findings = study.judge(options, data)
    if lost and not study.composite:
        first = f"{lost} Look in its own log, and in the kernel's log for an out-of-memory kill."
        answer, reasons = [first, *findings.answer], [lost, *findings.reasons]
        findings = replace(findings, verdict="fail", headline="The server went away", answer=answer, reasons=reasons)
    summary = {
        "format": FORMAT,
        "command": study.name,
        "hosts": [target.name for target in launcher.targets],
        "bundled_server": launcher.bundled,
        "interrupted": interrupted,
        **conclude(findings, launcher.warnings, strict=options.strict),
        **findings.details,
    }
    summary = launcher.without_secrets(summary)
    _write(study, summary, launcher)
    return summary, findings


def conclude(findings: Findings, run_warnings: Mapping[str, str], *, strict: bool) -> dict[str, Any]:
    """The keys that give the outcome in every study's JSON file."""
    verdict, warnings = findings.verdict, {**run_warnings, **findings.warnings}
    reasons = (findings.reasons or [f"{findings.headline}."]) if verdict in ("fail", "invalid") else []
    found = [finding("run_failed" if verdict == "fail" else "run_invalid", reason) for reason in reasons]
    found += [finding(code, message, severity="warning") for code, message in warnings.items()]
    outcome = outcome_of(({**each, "remedy": ""} for each in found), strict=strict and not reasons)
    return {
        **outcome,
        "verdict": outcome["verdict"] if outcome["reasons"] else verdict,
        "headline": findings.headline,
        "answer": [*findings.answer, *([] if reasons else outcome["reasons"])],
    }


def _write(study: Study[Any, Any], summary: dict[str, Any], launcher: Launcher) -> None:
    tested = describe_hosts(summary["hosts"], bundled=summary["bundled_server"])
    directory, title = launcher.directory, f"envusers {study.name}: {tested}"
    sentences = summary["reasons" if study.composite else "answer"]
    try:
        text = orjson.dumps(summary, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)
        (directory / f"{study.name}.json").write_bytes(text)
        write_page(
            directory / REPORT, title, cast(Outcome, summary), summary["headline"], sentences, study.report(summary)
        )
    except OSError as error:
        launcher.say("\n".join(summary["answer"]))
        raise SetupError(f"cannot write to {directory} ({error.strerror}): free some space") from None


def _discard(directory: Path, marker: str, runs: Sequence[Path]) -> None:
    """Remove what a study that could not start has made, and nothing that was there before."""
    with contextlib.suppress(OSError):
        (directory / marker).unlink()
        for run in runs:
            (run / LOG).unlink()
            run.rmdir()
            if run.parent != directory:
                run.parent.rmdir()
        directory.rmdir()
