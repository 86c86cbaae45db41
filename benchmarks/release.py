"""Compares this checkout with an earlier release, in one run: `python benchmarks/release.py PYTHON_OF_THE_RELEASE`."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import peers
import rig
from bench import ENDLESS, show
from peers import Load

STUDIES = {
    "capacity": ("--max-users", 512),
    "integrity": (),
    "soak": ("--endings", "normal,close,fin,rst"),
}


@contextlib.contextmanager
def played(python: str, *words: object) -> Iterator[tuple[float, Path]]:
    """Play a study, and give its seconds and its directory."""
    with tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        command = [python, "-m", "envusers", *map(str, words), "--out", "study"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
        yield time.monotonic() - began, Path(folder, "study")


def run_start(pythons: dict[str, str], rounds: int) -> None:
    """The time that one more run adds to a study: a sweep of one request, with 2 and with 22 repetitions"""

    def milliseconds(python: str, url: str) -> float:
        seconds = []
        for reps in (2, 22):
            with played(python, "sweep", "--host", url, "-n", 1, "-w", 0, "--reps", reps) as (took_s, _):
                seconds.append(took_s)
        return (seconds[1] - seconds[0]) / 20 * 1000

    with rig.serve() as server:
        show(
            [{name: milliseconds(it, server.url) for name, it in pythons.items()} for _ in range(rounds)],
            "ms",
            "before",
        )


def outside_load(pythons: dict[str, str], rounds: int) -> None:
    """The share of a study's time that lies outside the load of its runs. The study's own waits count as outside"""
    for study, options in STUDIES.items():
        for name, python in pythons.items():
            with rig.serve("--env", "tools") as server, played(python, study, "--host", server.url, *options) as result:
                took_s, directory = result
                loads_s = [json.loads(path.read_text())["wall_s"] for path in directory.glob("*/summary.json")]
            print(f"  {study:<10}{name:<8}{1 - sum(loads_s) / took_s:4.0%} of {took_s:.1f} s, in {len(loads_s)} runs")


def sizes(pythons: dict[str, str], rounds: int) -> None:
    """What a study writes, and how long it takes, on the bundled server"""
    for words in (("check",), ("preflight", "--sessions", 512)):
        for name, python in pythons.items():
            with played(python, *words) as (took_s, directory):
                written = sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
            print(f"  {words[0]:<10}{name:<8}{written / 1e6:6.1f} MB in {took_s:.1f} s")


def turns(pythons: dict[str, str], rounds: int) -> None:
    """CPU per turn, over WebSocket with 500 sessions and over HTTP with 200"""
    for peer, users in ((peers.ENGINES[0], 500), ("envusers", 200)):
        with contextlib.ExitStack() as stack:
            running = {}
            for name, python in pythons.items():
                server = stack.enter_context(rig.serve("--reply-size", 50))
                command = [python, *peers.command(peer, Load(users, ENDLESS), server.url, "")[1:]]
                running[name] = stack.enter_context(rig.Generator(command)), server
                running[name][0].warm_up(server, 3 * users)
            figures = [
                {name: generator.cpu_s_per_turn(server, 2) * 1e6 for name, (generator, server) in running.items()}
                for _ in range(3 * rounds)
            ]
            show(figures, "us", "before")


PARTS = {part.__name__.replace("_", "-"): part for part in (run_start, outside_load, sizes, turns)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("before", help="a Python that has the earlier release installed")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    rig.raise_file_limit()
    for chosen in arguments.only:
        print(f"{chosen}: {PARTS[chosen].__doc__}", flush=True)
        PARTS[chosen]({"before": os.path.abspath(arguments.before), "now": sys.executable}, arguments.rounds)
