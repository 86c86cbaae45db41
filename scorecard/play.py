"""Plays one case as a new user would, and writes what was wrong. It is started inside the case's own network."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from scorecard.case import PORT, Case
from scorecard.cases import CASES

QUICK = ("-u", "2", "--think-min", "0", "--think-max", "0", "--seed", "1")
START_LIMIT_S = 180
COMMAND_LIMIT_S = 300


def play(case: Case, prefix: Path) -> dict[str, str]:
    """Return "right", or else what was wrong, for each command."""
    site = next(prefix.glob("lib/python3.??/site-packages"), prefix)

    def filled(*words: str) -> list[str]:
        places = {"bin": prefix / "bin", "site": site, "here": Path(__file__).parent, "port": PORT}
        for name, place in places.items():
            words = tuple(word.replace(f"{{{name}}}", str(place)) for word in words)
        return list(words)

    if case.server and not start(filled(*case.server)):
        return {"start": "the server did not start"}
    options = filled(*case.target, *(("--reset-data", case.tasks) if case.tasks else ()))
    commands = {"check": ["check", *options], "run": ["run", *options, "--episodes", "10", "--max-turns", "4", *QUICK]}
    if case.rollouts:
        [log] = filled(case.rollouts)
        episodes = str(len(Path(log).read_bytes().splitlines()))
        commands["replay"] = ["run", *options, "--replay", log, "--episodes", episodes, *QUICK]
    return {name: judge(case, name, words) for name, words in commands.items()}


def start(command: list[str]) -> bool:
    """The server ends with the namespace."""
    with Path("server.log").open("wb") as log:
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    deadline = time.monotonic() + START_LIMIT_S
    while server.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", PORT)) == 0:
                return True
        time.sleep(0.1)
    return False


def judge(case: Case, name: str, words: list[str]) -> str:
    log = Path(f"{name}.log")
    with log.open("wb") as output:
        command = [sys.executable, "-m", "envusers", *words, "--out", name]
        try:
            code = subprocess.run(command, stdout=output, stderr=output, timeout=COMMAND_LIMIT_S).returncode
        except subprocess.TimeoutExpired:
            return f"it had not ended after {COMMAND_LIMIT_S} s"
    right_code, cause = (1, case.fault) if case.fault else (0, "")
    if name == "replay" and case.log_is_of_other_tasks:
        right_code, cause = 2, "of other tasks"
    if code != right_code:
        return f"it exited with {code}"
    if cause not in " ".join(log.read_text().split()):
        return "it did not name the cause"
    if name != "replay" or cause:
        return "right"
    replay = json.loads(Path(name, "summary.json").read_text())["replay"]
    if not replay["compared"]:
        return "it compared no reward"
    if bool(replay["mismatched"]) != bool(case.why_rewards_differ):
        return f"{replay['mismatched']} of {replay['compared']} rewards differed"
    return "right"


if __name__ == "__main__":
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    os.chdir(os.environ["HOME"])
    [chosen] = (case for case in CASES if case.name == sys.argv[1])
    Path("answers.json").write_text(json.dumps(play(chosen, Path(sys.argv[2]))))
