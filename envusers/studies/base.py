"""What every study has in common, and the function that runs one.

study = study_named("soak")
result = run_study(study, study.options(waves=4), ["awm"], {"host": "localhost:8000"}, say=print)
"""

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from envusers.core.errors import SetupError
from envusers.core.findings import Finding, Outcome, finding, merged, outcome_of
from envusers.core.options import flag
from envusers.launch.handle import LOG
from envusers.launch.spec import RunSpec
from envusers.launch.warm import KeywordValue, WarmProcess
from envusers.runs.directory import REPORT, RUN, claim_directory
from envusers.runs.page import CHART_LIBRARY, Section, share_chart_library
from envusers.studies.context import INTERRUPTED, Context, CutShort, RunNotPlayed
from envusers.studies.files import StudyFiles, StudySummary, describe_study
from envusers.studies.options import StudyOptions
from envusers.workload.tools import describe_left_out

_ALWAYS_CONTROLLED = dict.fromkeys(("web", "autostart", "master", "worker"), "its runs are headless; --processes works")
_KILLED = "it was killed, or is still playing"


@dataclass
class StudyData:
    """What a study has measured so far. Each study adds fields of its own, all with defaults."""

    cut_short: str | None = None
    """Why the study ended early, as a clause such as "it was interrupted"."""
    server_lost: str | None = None
    """A sentence that says when the server stopped listening, if it did. The study then fails."""


@dataclass(frozen=True)
class Conclusion:
    """What a study concludes from its data. The verdict follows from the findings, with those of its runs added."""

    headline: str
    answer: Sequence[str]
    """The sentences that are printed after the findings."""
    findings: Sequence[Finding]
    details: Mapping[str, Any]
    """The study's own keys in its JSON file."""
    not_tested: Sequence[str] = ()
    """A sentence for each kind of fault that the study could not have shown."""
    good: Literal["pass", "info"] = "pass"
    """The verdict if no finding decides otherwise."""
    is_complete: bool = False
    """Whether the answer stands although the study was cut short. Otherwise that makes it cannot tell."""
    headlines: Mapping[str, str] | None = None
    """Headlines by verdict, for a study whose headline states its verdict."""
    from_outcome: Callable[[Outcome], Mapping[str, Any]] = lambda outcome: {}
    """This gives the study's own keys that follow from its verdict and its final findings."""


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
    """The names of the options of a run that the study sets itself, each with the reason why a user cannot."""
    most_users: Callable[[OptionsT], int] | None
    """The users that the bundled server must have room for. With None, `drive` opens its own with `serving`."""
    data: Callable[[], DataT]
    drive: Callable[[Context, OptionsT, DataT], None]
    """This plays the runs. It fills the data as it goes, so that a study that ends early still reports."""
    judge: Callable[[OptionsT, DataT], Conclusion]
    """This does no I/O. It is also called while the study plays, for a checkpoint, with data filled only in part."""
    report: Callable[[Any], Sequence[Section]]
    """This makes the sections of the page from the content of the JSON file."""
    own_locustfile: str | None = None
    """The path of the locustfile that the study always plays, if it takes none from the user."""


class StudyResult(NamedTuple):
    summary: StudySummary
    """The content of `NAME.json`, which also has the keys of `Conclusion.details`."""
    directory: Path


def study_named(name: str) -> Study[Any, Any]:
    study: Study[Any, Any] = import_module(f"envusers.studies.{name}.study").STUDY
    return study


def run_study(
    study: Study[OptionsT, DataT],
    options: OptionsT,
    words: Sequence[str] = (),
    keywords: Mapping[str, KeywordValue] = {},
    say: Callable[[str], None] = lambda line: None,
) -> StudyResult:
    """Play a study, and write its JSON file and its page. Raises SetupError if it cannot start.

    `words` and `keywords` are the user's arguments for `envusers run`. `say` is given the lines of progress.
    A KeyboardInterrupt stops the study, and the result then has `interrupted` set. It is raised again only if it came
    before the directory was made.
    """
    with WarmProcess() as warm, contextlib.ExitStack() as stack:
        spec = _checked(study, warm.parse(words, {**options.for_runs(), **keywords}, options.own_names()))
        context = Context(spec, warm, say, options.time_limit)
        if study.most_users:
            stack.enter_context(context.serving(study.most_users(options)))
        directory = claim_directory(options.directory(spec.settings.out), study.name, f"{study.name}.json")
        context.directory = context.whole.directory = directory
        if study.most_users:
            context.keep_server_logs()
        try:
            return StudyResult(play(study, options, context, study.data(), _first_lines(context)), directory)
        except SetupError:
            if not any(directory.rglob(RUN)):
                # Nothing was measured, so the corrected command may use the same --out.
                _discard(directory, study.name, [run.directory for run in context.whole.handles])
            raise


def _checked(study: Study[Any, Any], spec: RunSpec) -> RunSpec:
    # Every run of a study is given its own number of users, which overrides a configured one.
    given, configured = spec.given - (spec.configured & {"users"}), ", which a LOCUST_ variable or a file sets,"
    if mistakes := [
        f"{flag(name)}{configured * (name in spec.configured)} cannot go with {study.name}: {why}"
        for name, why in {**_ALWAYS_CONTROLLED, **study.controlled}.items()
        if name in given
    ]:
        raise SetupError("; ".join(mistakes))
    if study.own_locustfile and spec.locustfile and "locustfile" not in spec.configured:
        raise SetupError(f"{study.name} takes no locustfile: give the server as --host URL")
    return spec.changed(locustfile=study.own_locustfile or spec.locustfile)


def _first_lines(context: Context) -> list[str]:
    files = context.spec.files
    notes = list(itertools.chain(*files.notes.values()))
    if files.rollouts:
        notes += ["The calls of --replay really run on the server, shell commands included."]
        notes += files.rollouts.summary.left_out()
    return ["No --host was given, so this tests the bundled demo server."] * context.is_bundled + [
        f"Note: {n}" for n in notes
    ]


def play(
    study: Study[OptionsT, DataT], options: OptionsT, context: Context, data: DataT, first_lines: Sequence[str] = ()
) -> StudySummary:
    """Drive and judge a study whose context is ready, and write its files. A larger study calls this for its parts."""
    about = describe_study(study.name, options, context, takes_locustfile=not study.own_locustfile)
    is_whole = not context.is_part
    error: SetupError | None = None

    def summarise(data: DataT) -> StudySummary:
        data.server_lost = context.server_lost
        summary: StudySummary = context.without_secrets(
            {**about, **conclude(study.judge(options, data), data, context)}
        )
        if study.own_locustfile:
            summary["workload_plan"] = None  # The user chose no episodes.
        return summary

    with StudyFiles(context.directory, study.name, study.report) as files:
        if is_whole:
            context.whole.checkpoint = files.checkpoints(lambda: summarise(replace(data, cut_short=_KILLED)))
        try:
            context.whole.checkpoint()
            for line in first_lines:
                context.say(line)
            study.drive(context, options, data)
        except CutShort as cause:
            context.cut_short = context.cut_short or str(cause)
            error = cause.error if isinstance(cause, RunNotPlayed) and not context.whole.played else None
        except SetupError as mistake:
            context.cut_short, error = f"it could not go on ({mistake})", mistake
        except KeyboardInterrupt:
            context.stop_everything(INTERRUPTED)
            context.cut_short = INTERRUPTED
        finally:
            if is_whole:
                context.whole.checkpoint = lambda: None
                context.stop_everything("the study had ended")
                for run in context.whole.handles:
                    run.stop()
                    run.join()
        data.cut_short = context.cut_short
        summary = summarise(data)
        try:
            files.write(summary, None if is_whole else share_chart_library(context.whole.directory))
        except OSError as failed:
            context.say(f"Cannot write to {context.directory} ({failed.strerror}). `envusers report` writes the page.")
    if error:
        raise error
    return summary


def conclude(conclusion: Conclusion, data: StudyData, context: Context) -> dict[str, Any]:
    """Return the keys of a study's JSON file that follow from its conclusion and from its runs.

    A finding of the study replaces those of its runs that have the same code.
    """
    own = [*context.whole.server_findings.values(), *conclusion.findings]
    own = [each for place, each in enumerate(own) if each not in own[:place]]
    if data.cut_short == _KILLED or (data.cut_short and not (conclusion.is_complete or data.server_lost)):
        own.append(finding("cut_short", f"The study was cut short, because {data.cut_short}."))
    of_runs = merged(each for each in context.findings if all(each["code"] != it["code"] for it in own))
    settings = context.spec.settings
    outcome = outcome_of([*own, *of_runs], strict=settings.strict, waive=settings.waive)
    verdict = conclusion.good if outcome["verdict"] == "pass" else outcome["verdict"]
    headline = "The server went away" if data.server_lost else conclusion.headline
    left_out = [describe_left_out(context.whole.tools_left_out)] if context.whole.tools_left_out else []
    return {
        "interrupted": context.whole.stop_reason == INTERRUPTED,
        **outcome,
        "verdict": verdict,
        "headline": (conclusion.headlines or {}).get(verdict, headline),
        "answer": list(dict.fromkeys([*outcome["reasons"], *conclusion.answer])),
        "not_tested": list(dict.fromkeys([*left_out, *conclusion.not_tested])),
        "workload_plan": context.describe_workload(),
        **conclusion.details,
        **conclusion.from_outcome(outcome),
    }


def _discard(directory: Path, name: str, runs: Sequence[Path]) -> None:
    """Remove what a study that could not start has made, and nothing that was there before."""
    with contextlib.suppress(OSError):
        for file in (
            directory / f"{name}.json",
            directory / REPORT,
            directory / CHART_LIBRARY,
            *(run / LOG for run in runs),
        ):
            file.unlink(missing_ok=True)
        for folder in dict.fromkeys([*runs, *(run.parent for run in runs), directory.absolute()]):
            folder.rmdir()
