"""The commands as Python functions. The load always runs in a child process, so the caller is never patched."""

import contextlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from envusers.api.keywords import as_text
from envusers.api.results import Result, RunResult, load_run
from envusers.core.errors import SetupError
from envusers.launch.handle import LOG, RunHandle
from envusers.launch.warm import WarmProcess
from envusers.runs.directory import RUN, claim_directory

Locustfile = str | os.PathLike[str] | None
Progress = bool | Callable[[str], object]

_COMMAND_LINE_ONLY = ("web", "autostart", "headful", "worker")
_RELAY_S = 0.1


def run(locustfile: Locustfile = None, *, progress: Progress = True, **options: Any) -> RunResult:
    """Play episodes against a server, as `envusers run` does. With no `host`, the bundled server is started.

    `locustfile` is a path or the name of a shipped one. `options` are those of `envusers run --help`, with `_` for `-`.
    `progress` is True to print the run's lines, False for silence, or a function that is given each line.
    Raises SetupError if the run cannot start. A KeyboardInterrupt stops the run, and is raised again once the
    results are written.

    Example::

        result = envusers.run("awm", host="localhost:8000", users=256, think_max=2, thresholds=["reset.p95<2s"])
        result.assert_passed()
    """
    words, keywords = _words_for(locustfile), as_text(options)
    if refused := [keyword for keyword in _COMMAND_LINE_ONLY if keywords.get(keyword)]:
        raise SetupError(f"{refused[0]} works only on the command line, since such a process has no single result")
    with WarmProcess() as warm:
        spec = warm.parse(words, keywords)
        directory = claim_directory(spec.settings.out, Path(spec.locustfile or "run").stem, LOG).absolute()
        try:
            _relay_to_the_end(warm.start(spec, directory, live=False), _printer(progress))
        except KeyboardInterrupt as interrupt:
            if (directory / RUN).exists():
                _attach(interrupt, load_run(directory))
            raise
        except SetupError:
            if not (directory / RUN).exists():
                # Nothing was measured, so the corrected call may use the same `out`.
                with contextlib.suppress(OSError):
                    (directory / LOG).unlink()
                    directory.rmdir()
            raise
    return load_run(directory)


def _relay_to_the_end(run: RunHandle, say: Callable[[str], None]) -> None:
    """Pass on each line that the run prints. Raises SetupError, unless the run has left results to open."""
    with (run.directory / LOG).open("rb") as log:

        def relay() -> None:
            *lines, unfinished = log.read().split(b"\n")
            log.seek(-len(unfinished), os.SEEK_CUR)
            for line in lines:
                say(line.decode(errors="replace").rstrip())

        try:
            while run.poll(_RELAY_S):
                relay()
        finally:
            run.stop()
            run.join()
            relay()
    if run.refusal or not (run.directory / RUN).exists():
        run.wait()


def check(locustfile: Locustfile = None, *, progress: Progress = True, **options: Any) -> Result:
    """Find out whether a server works, as `envusers check` does. The arguments are as for `run`."""
    return _study("check", locustfile, progress, options)


def capacity(locustfile: Locustfile = None, *, progress: Progress = True, **options: Any) -> Result:
    """Find how many sessions a server holds, as `envusers capacity` does. The arguments are as for `run`."""
    return _study("capacity", locustfile, progress, options)


def soak(locustfile: Locustfile = None, *, progress: Progress = True, **options: Any) -> Result:
    """Look for leaks, as `envusers soak` does. The arguments are as for `run`."""
    return _study("soak", locustfile, progress, options)


def integrity(locustfile: Locustfile = None, *, progress: Progress = True, **options: Any) -> Result:
    """Find out whether load changes rewards, as `envusers integrity` does. The arguments are as for `run`."""
    return _study("integrity", locustfile, progress, options)


def preflight(locustfile: Locustfile = None, *, progress: Progress = True, **options: Any) -> Result:
    """Decide whether a server is ready for training, as `envusers preflight` does. The arguments are as for `run`."""
    return _study("preflight", locustfile, progress, options)


def drill(locustfile: Locustfile = None, *, progress: Progress = True, **options: Any) -> Result:
    """Disturb a replica in the middle of an RL step, as `envusers drill` does. The arguments are as for `run`."""
    return _study("drill", locustfile, progress, options)


def tune(locustfile: Locustfile = None, *, progress: Progress = True, **options: Any) -> Result:
    """Find the cheapest settings, as `envusers tune` does. `vary` may be a mapping such as `{"workers": [1, 2]}`."""
    if isinstance(vary := options.get("vary"), Mapping):
        listed = {name: [each] if isinstance(each, str | int) else each for name, each in vary.items()}
        options["vary"] = [f"{name}={','.join(map(str, values))}" for name, values in listed.items()]
    return _study("tune", locustfile, progress, options)


def _study(command: str, locustfile: Locustfile, progress: Progress, options: dict[str, Any]) -> Result:
    # The studies import `requests`. After that, a user class could no longer be imported with Locust's patches.
    from envusers.studies.base import run_study, study_named
    from envusers.studies.console import answer_lines

    study, say = study_named(command), _printer(progress)
    keywords = as_text(options)
    own = study.options.from_options({name: keywords.pop(name) for name in study.options.own_names() & keywords.keys()})
    summary, directory = run_study(study, own, _words_for(locustfile), keywords, say)
    result = Result(dict(summary), directory)
    if result.summary["interrupted"]:
        raise _attach(KeyboardInterrupt(), result)
    say("\n".join(answer_lines(summary)))
    return result


def _words_for(locustfile: object) -> list[str]:
    if locustfile is None:
        return []
    if not isinstance(locustfile, str | os.PathLike):
        raise SetupError(f"{locustfile!r} is not a locustfile: save the user class in a .py file, and give its path")
    return [os.fspath(locustfile)]


def _printer(progress: Progress) -> Callable[[str], None]:
    def say(line: str) -> None:
        if callable(progress):
            progress(line)
        elif progress:
            # A closed pipe, or a terminal that cannot show a character, must not end the run.
            with contextlib.suppress(OSError, UnicodeError):
                print(f"{line}\n", end="", flush=True)

    return say


def _attach(interrupt: KeyboardInterrupt, result: Result) -> KeyboardInterrupt:
    """Attach the result to the interrupt, which is raised again so that it stops the caller's loop or test session."""
    vars(interrupt)["result"] = result
    interrupt.add_note(f"The results so far are in {result.directory}, and in this exception's `result`.")
    return interrupt
