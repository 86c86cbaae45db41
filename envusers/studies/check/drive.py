"""`envusers check`: does this server work, and what should be run next?"""

import argparse
import math
import os
import shlex
from importlib.resources import files
from typing import Any

import orjson

from envusers.analysis import check
from envusers.cli.arguments import seconds
from envusers.core.errors import EXIT_CODES, SetupError
from envusers.core.text import counted
from envusers.protocols.detect import DETECT_S, REPLY_S, detect, suggest_reset_data
from envusers.runs.load import read_lines
from envusers.studies.check.report import sections_of
from envusers.studies.launcher import SHAPE_OPTIONS, Question, question_parser

_PROBE = str(files("envusers.users") / "probe_check.py")
_SESSIONS = 4
_IDLE_MAX_S = 60.0
_OPERATIONS_PER_EPISODE = 8
_START_S = 60.0
_CONTROLLED = {
    **dict.fromkeys((*SHAPE_OPTIONS, "--users", "--tags", "--exclude-tags"), "it plays a few episodes of its own"),
    "--hosts": "check one server at a time, with --host",
}


def main(argv: list[str]) -> int:
    question = Question(_parser(), argv, _CONTROLLED)
    if question.name:
        raise SetupError("check takes no locustfile: give the server as --host URL")
    checker = _Checker(question)
    with question.asking(_SESSIONS):
        checker.ask()
    verdict, headline = check.judge(checker.result)
    if question.interrupted and verdict == "pass":
        verdict, headline = "invalid", "Stopped early"
    question.finish(checker.result, verdict, headline, check.answer(checker.result), sections_of)
    return EXIT_CODES[verdict]


class _Checker:
    """Fills `result` as it goes, so that an interrupted check still reports what it has learnt."""

    def __init__(self, question: Question) -> None:
        self._question = question
        self._reset_options: list[str] = []
        settings, options = question.settings, question.options
        self._reply_s = settings.client_timeout if question.gave("--client-timeout") else REPLY_S
        self._idle_max_s: float | None = options.idle_max or (_IDLE_MAX_S if options.idle else None)
        found = ("protocol", "dialect", "episode", "tools", "sessions", "idle", "reset_data", "next_command")
        self.result: dict[str, Any] = {**dict.fromkeys(found), "seen": [], "notes": []}

    def ask(self) -> None:
        question, result, target = self._question, self.result, self._question.targets[0]
        question.say(f"Asking {target.name} what it speaks")
        found = detect(target, question.settings.connect_timeout if question.gave("--connect-timeout") else DETECT_S)
        result["seen"] = found.seen
        if found.protocol is None:
            return
        self._protocol = found.protocol
        result.update(
            protocol=found.protocol.key, dialect=target.facts.get("dialect") if found.protocol.key == "mcp" else None
        )
        self._play_episode()
        if result["episode"]["verdict"] != "pass":
            return
        rungs = self._ladder()
        if found.envs is None:
            users = len(rungs) or _SESSIONS
            question.say(f"Opening {users} sessions at once")
            summary = self._run("sessions", "sessions", users, "--hold")
            result["sessions"] = check.read_sessions(summary)
        else:
            result["sessions"] = {"asked": 0, "admitted": found.envs, "refusal": None, "failure": None, "unfinished": 0}
        if check.judge(result)[0] == "pass":
            result["next_command"] = self._next_command()
            if rungs:
                self._climb(rungs)

    def _play_episode(self) -> None:
        question, result = self._question, self.result
        question.say(f"Playing one episode of {self._protocol.title}")
        self._read_episode("episode")
        failure = result["episode"]["failure"]
        if not failure or failure["kind"] != "reset_failed" or question.gave("--reset-data"):
            return
        if "scenario" not in failure["detail"].lower():
            result["notes"].append("If its reset needs arguments, give them with --reset-data.")
            return
        if (data := suggest_reset_data(self._protocol, question.targets[0], self._reply_s)) is None:
            result["notes"].append("""It needs --reset-data, as in '{"scenario": "NAME", "task_idx": 0}'.""")
            return
        result["reset_data"], self._reset_options = data, ["--reset-data", orjson.dumps(data).decode()]
        result["notes"].append(
            f"It needs --reset-data, as Agent World Model does: without any, {check.describe(failure)}. "
            f"So the check used the first scenario that it lists, {data['scenario']}."
        )
        question.say("Playing another, with a scenario")
        self._read_episode("episode-with-scenario")

    def _read_episode(self, name: str) -> None:
        summary = self._run(name, "episode", 1)
        self.result.update(check.read_episode(summary, next(iter(read_lines(self._question.directory / name)), {})))

    def _ladder(self) -> list[check.Rung]:
        if self._idle_max_s is None:
            return []
        key, dialect = self._protocol.key, self.result["dialect"]
        if key in ("openenv_http", "vector") or dialect == "stateless":
            self.result["notes"].append("--idle does not apply: this protocol has no session to keep alive.")
            return []
        return check.ladder(self._idle_max_s, pings=key == "openenv" or dialect == "openenv-ws")

    def _climb(self, rungs: list[check.Rung]) -> None:
        users, gaps = self.result["sessions"]["admitted"], [gap_s for gap_s, _ in rungs]
        idle_s = max(gaps) if users >= len(rungs) else min(sum(gaps), sum(gaps) / users + max(gaps))
        self._question.say(f"Idling: {len(rungs)} gaps on {counted(users, 'session')}, about {math.ceil(idle_s)} s")
        try:
            self._run("idle", "idle", users, "--episodes", len(rungs), rungs=rungs, idle_s=idle_s)
        finally:
            # The rungs that ended before a Ctrl-C still count.
            self.result["idle"] = check.read_idle(rungs, read_lines(self._question.directory / "idle"))

    def _run(
        self, name: str, probe: str, users: int, *more: object, rungs: object = (), idle_s: float = 0.0
    ) -> dict[str, Any]:
        """One run of the probe with the tag `probe`, and its summary."""
        question = self._question
        options = [*more, *self._reset_options, "--tags", probe, "--users", users, "--client-timeout", self._reply_s]
        options += ["--min-turns", 1, "--max-turns", 1, "--think=", "--think-min", 0, "--think-max", 0]
        if not question.gave("--connect-timeout"):
            options += ["--connect-timeout", self._reply_s]
        if not question.gave("--max-lag-ms"):
            # A few sessions cannot saturate the generator, and the kernel's clock keeps its delays out of the times.
            options += ["--max-lag-ms", 0]
        run = question.run(
            name,
            *options,
            "Probe" + self._protocol.user_class.removesuffix("User"),
            locustfile=_PROBE,
            limit_s=_START_S + idle_s + _OPERATIONS_PER_EPISODE * self._reply_s,
            env={check.RUNGS_VARIABLE: orjson.dumps(rungs).decode()},
        )
        if run.summary is None:
            raise SetupError(run.error)
        return run.summary

    def _next_command(self) -> str:
        """It asks for no more sessions than the server has just admitted."""
        question = self._question
        host = question.options.host or os.environ.get("LOCUST_HOST")
        if host:
            server = ["--host", host]
        else:
            server = [f"--fixture={question.options.fixture}"] if question.options.fixture else []
        seats = question.settings.envs_per_user if self._protocol.key == "vector" else 1
        users = min(_SESSIONS, self.result["sessions"]["admitted"] // seats)
        short = question.short_episodes(turns=(3, 5), think_s=(0, 1))
        words = [self._protocol.locustfile, *server, "-u", users, *short, *self._reset_options, *question.passed]
        return shlex.join(["envusers", "run", *map(str, words)])


def _parser() -> argparse.ArgumentParser:
    parser = question_parser(
        "check",
        "Does this server work? Finds its protocol, plays one episode, calls each tool with generated arguments, "
        "opens a few sessions at once, and names the command to try next.",
    )
    parser.usage = "envusers check --host URL [options]"
    parser.epilog = (
        "The tools are really called: keep some out with --exclude-tools. Options of `envusers run` such as "
        f"--reset-data and --action are passed on; --client-timeout is {REPLY_S:g} here. "
        "Exit codes: 0 it works, 1 it does not, 2 could not start, 3 cannot tell."
    )
    parser.add_argument(
        "--idle",
        action="store_true",
        help="Also find the longest idle gap that a session survives, with and without pings answered.",
    )
    parser.add_argument(
        "--idle-max",
        type=seconds(0.1),
        metavar="TIME",
        help=f"The longest gap to try ({_IDLE_MAX_S:g} s). Implies --idle.",
    )
    return parser
