"""Measures how often `envusers compare` is wrong, on pairs of fresh runs against the bundled server.

No run is used twice. The two runs of a pair have different seeds, and each starts its own server.
"""

import argparse
import os
import tempfile
from collections import Counter
from pathlib import Path

import envusers

SHORT = {"min_turns": 3, "max_turns": 3, "think_min": 0, "think_max": 0.1}
VERIFIED = {**SHORT, "users": 32, "episodes": 192, "verify": True}
STEPS = {**SHORT, "users": 32, "rl_steps": 4, "verify": True}
VERIFIER = "--verify-delay 0.1 --slow-verify-delay 1"

# Each case has the options of both runs, and the server's options for run A and for run B.
CASES = {
    "same: one RL step of 64": ({**SHORT, "users": 64}, "", ""),
    "same: a 6 s pool of 16": ({**SHORT, "users": 16, "run_time": 6}, "--tool-delay 20ms", "--tool-delay 20ms"),
    "same: 5% slow verifiers": (VERIFIED, f"{VERIFIER} --slow-verify-rate 0.05", f"{VERIFIER} --slow-verify-rate 0.05"),
    "same: 4 RL steps of 32": (STEPS, VERIFIER, VERIFIER),
    "worse: 3% very slow verifiers": (
        STEPS,
        VERIFIER,
        "--verify-delay 0.1 --slow-verify-delay 2 --slow-verify-rate 0.03",
    ),
    "worse: no rewards": (VERIFIED, "", "--zero-rewards-after 1"),
    "worse: 11% slow verifiers": (VERIFIED, VERIFIER, f"{VERIFIER} --slow-verify-rate 0.11"),
}


def judge_pair(options, *servers):
    with tempfile.TemporaryDirectory() as folder:
        runs = [
            envusers.run("awm", out=Path(folder, name), fixture=server or None, progress=False, **options)
            for name, server in zip("ab", servers, strict=True)
        ]
        return envusers.compare(*runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=15, help="pairs for each case (15)")
    outcomes = {name: Counter() for name in CASES}
    for _ in range(parser.parse_args().pairs):
        for name, case in CASES.items():
            comparison = judge_pair(*case)
            outcomes[name][comparison.verdict] += 1
            print(f"{name}: {comparison.verdict}", *comparison.reasons, f"load {os.getloadavg()[0]:.1f}", sep="; ")
    for name, counts in outcomes.items():
        print(f"{name}: {dict(counts)}")


if __name__ == "__main__":
    main()
