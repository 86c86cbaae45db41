"""`envusers suite`: the experiments of YAML files, with results for CI."""

import argparse
import contextlib
import os
import re
import shlex
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from time import monotonic

import orjson

from envusers.core.errors import SetupError
from envusers.core.secrets import without_credentials, worth_hiding
from envusers.core.text import counted, one_line
from envusers.launch.child import ChildRun, run_child
from envusers.launch.command import free_port
from envusers.runs.directory import claim_directory, replace_file
from envusers.suite.experiments import Experiment, load_suites
from envusers.suite.results import (
    Attempt,
    Result,
    Verdict,
    as_json,
    as_junit,
    exit_code,
    figures_of,
    format_results,
)
from envusers.suite.server import PORT, SERVER_LOG, running
from envusers.transport.address import parse_address
from envusers.transport.headers import auth_headers

RESULTS = "suite.json"
JUNIT = "junit.xml"


def main(argv: list[str]) -> int:
    options = _parser().parse_intermixed_args(argv)
    auth_headers(os.environ)  # Malformed ones would stop every experiment.
    experiments = load_suites(options.paths)
    if options.list:
        print("\n".join(map(_describe, experiments)))
        return 0
    for number in [signal.SIGTERM] if sys.platform == "win32" else [signal.SIGTERM, signal.SIGHUP]:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    suite = _Suite(experiments, options.out, options.junit)
    print(f"envusers suite: {counted(len(experiments), 'experiment')}, results in {suite.directory}", flush=True)
    try:
        suite.run()
    finally:
        print("", *format_results(suite.results), sep="\n")
    return exit_code(suite.results)


class _Suite:
    def __init__(self, experiments: Sequence[Experiment], out: str | None, junit: str | None) -> None:
        self.results = [Result(experiment.name, one_line(str(experiment.file))) for experiment in experiments]
        self.directory = claim_directory(out, "suite", RESULTS)
        self._experiments = experiments
        self._began = monotonic()
        copy = os.environ.get("TEST_OUTPUT_JSON")
        self._json_paths = [self.directory / RESULTS, *([Path(copy)] if copy else [])]
        self._junit_path = Path(junit) if junit else self.directory / JUNIT
        try:
            self._save()
        except SetupError:
            (self.directory / RESULTS).unlink()
            raise

    def run(self) -> None:
        """Retries come after everything else has had its turn, when a passing disturbance is likelier to be over."""
        for number in range(1, max(experiment.retries for experiment in self._experiments) + 2):
            for position, (experiment, result) in enumerate(zip(self._experiments, self.results, strict=True), 1):
                if result.verdict != "pass" and number <= experiment.retries + 1:
                    again = f", attempt {number} of {experiment.retries + 1}" if number > 1 else ""
                    print(f"[{position}/{len(self.results)}] {experiment.name}{again}", flush=True)
                    slug = re.sub(r"[^A-Za-z0-9_]+", "-", experiment.name)[:80].strip("-")
                    self._attempt(experiment, result, f"{position:02}-{slug}/attempt-{number}")

    def _attempt(self, experiment: Experiment, result: Result, folder: str) -> None:
        began, figures, warnings = monotonic(), None, []
        verdict: Verdict = "interrupted"
        reasons = ["The suite was stopped during this experiment."]
        try:
            run, died = _play(experiment, self.directory / folder)
            if run.summary is None:
                verdict, reasons = "error", [run.error]
            else:
                verdict, reasons, figures = run.summary["verdict"], run.summary["reasons"], figures_of(run.summary)
                warnings = run.summary["warnings"]
            if verdict == "pass" and (died or run.exit_code):
                verdict, reasons = "fail", [] if died else [f"The run exited with code {run.exit_code}: {run.error}"]
            if died:
                reasons = [f"The server exited during the run: see {SERVER_LOG}.", *reasons]
        except (SetupError, OSError) as error:
            verdict, reasons = "error", [str(error)]
        finally:
            reasons = [one_line(reason, 1000, _secrets(experiment)) for reason in reasons]
            for warning in warnings:
                warning["message"] = one_line(warning["message"], 1000, _secrets(experiment))
            attempt = Attempt(verdict, reasons, folder, monotonic() - began, figures, warnings)
            result.attempts.append(attempt)
            self._save()
        print(f"  {attempt.verdict_text} in {attempt.time_taken:.1f} s", *attempt.sentences, sep="\n    ", flush=True)

    def _save(self) -> None:
        results = orjson.dumps(as_json(self.results, monotonic() - self._began), option=orjson.OPT_INDENT_2) + b"\n"
        for path in self._json_paths:
            _write(path, results)
        _write(self._junit_path, as_junit(self.results))


def _play(experiment: Experiment, directory: Path) -> tuple[ChildRun, bool]:
    """The run, and whether its server exited meanwhile."""
    directory, folder = directory.absolute(), experiment.file.absolute().parent
    directory.mkdir(parents=True)
    argv, host, server = [experiment.run, *experiment.arguments], experiment.host, None
    with contextlib.ExitStack() as stack:
        if experiment.server is not None and host is not None:
            port = free_port()
            host = host.replace(PORT, str(port))
            log = directory / SERVER_LOG
            server = stack.enter_context(running(experiment.server, port, parse_address(host), folder, log))
            argv.append(f"--server-pid={server.pid}")
        with contextlib.chdir(folder):
            run = run_child([*argv, *([f"--host={host}"] if host else [])], directory)
        return run, server is not None and server.poll() is not None


def _write(path: Path, content: bytes) -> None:
    """A link or a device such as /dev/stdout is written through, and not replaced."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink() or (path.exists() and not path.is_file()):
            path.write_bytes(content)
        else:
            replace_file(path, content)
    except OSError as error:
        raise SetupError(f"cannot write {path} ({error.strerror}): choose another place for it") from None


def _secrets(experiment: Experiment) -> list[str]:
    headers = auth_headers(os.environ).values()
    return worth_hiding([*experiment.secrets, *(value.rpartition(" ")[2] for value in headers)])


def _describe(experiment: Experiment) -> str:
    def lines() -> Iterator[str]:
        host = [f"--host={without_credentials(experiment.host)}"] if experiment.host else []
        yield shlex.join(["envusers", "run", experiment.run, *experiment.arguments, *host])
        if experiment.server:
            yield f"server: {shlex.join(experiment.server.command)}"
        if experiment.retries:
            yield f"retries: {experiment.retries}"

    return "\n  ".join([experiment.name, *(one_line(line, 2000, _secrets(experiment)) for line in lines())])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="envusers suite",
        description="Run the experiments of YAML files, one after another. All files are checked before any load.",
        epilog=f"An experiment has the keys run, options, thresholds, matrix, server, retries and stop. {RESULTS} is "
        "also written to $TEST_OUTPUT_JSON. Exit codes: 0 all passed, 1 one failed, 2 a bad file or one could not "
        "start, 3 one was invalid.",
    )
    parser.add_argument("paths", nargs="+", metavar="PATH", help="A suite, or a folder: every *tests.yaml below it.")
    parser.add_argument("--out", metavar="DIR", help="Where the results and all runs go (runs/<time>-suite).")
    parser.add_argument("--junit", metavar="FILE", help=f"Where the JUnit XML goes ({JUNIT} in that directory).")
    parser.add_argument("--list", "--dry-run", action="store_true", help="Check the files and show what would run.")
    return parser
