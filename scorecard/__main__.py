"""Tries envusers on other people's envs: `python -m scorecard [PATTERN ...]`. docs/scorecard.md says how it scores."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from fnmatch import fnmatch
from pathlib import Path

from scorecard.case import Case
from scorecard.cases import CASES

ROOT = Path(__file__).parent.parent
OUT = ROOT / "runs" / "scorecard"
PAGE = ROOT / "docs" / "scorecard.md"
# The case gets only loopback, and every process in it ends when the first one does.
ISOLATED = ("unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc")
VARIABLES = {
    "ENVUSERS_TOKEN": "scorecard",
    # The scorecard judges answers and not speed, so a busy machine must not change it.
    "LOCUST_MAX_LAG_MS": "0",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "HF_HUB_OFFLINE": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "OPENREWARD_DISABLE_UPDATE_CHECK": "1",
    "OTEL_SDK_DISABLED": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
    "TERM": "xterm",
    "WANDB_MODE": "disabled",
}


def installed(packages: str) -> Path:
    """Return the folder that holds the packages."""
    if python := os.environ.get(f"ENVUSERS_{packages.upper().replace('-', '_')}_PYTHON"):
        return Path(python).parent.parent
    subprocess.run(["make", "--silent", f".venv-{packages}/.installed"], cwd=ROOT, check=True)
    return ROOT / f".venv-{packages}"


def try_case(case: Case) -> None:
    prefix, folder = installed(case.packages), OUT / case.name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    # Other people's code sees none of the user's own variables, which may hold secrets.
    variables = {**VARIABLES, "PATH": os.environ["PATH"], "HOME": str(folder)}
    subprocess.run([*ISOLATED, sys.executable, "-m", "scorecard.play", case.name, prefix], cwd=ROOT, env=variables)


def mistakes(case: Case) -> list[str]:
    """What was wrong when the case was last tried."""
    if not (path := OUT / case.name / "answers.json").exists():
        return ["it was not played"]
    return [f"{name}: {answer}" for name, answer in json.loads(path.read_text()).items() if answer != "right"]


def table() -> str:
    groups: dict[str, list[Case]] = {}
    for case in CASES:
        groups.setdefault(case.framework, []).append(case)
    lines = ["| Framework | Envs | Right | Wrong |", "|---|---|---|---|"]
    for framework, cases in groups.items():
        kinds = ", ".join(f"{kind} ({count})" for kind, count in Counter(case.kind for case in cases).items())
        wrong = [f"`{case.name}`" for case in cases if mistakes(case)]
        lines.append(f"| {framework} | {kinds} | {len(cases) - len(wrong)} | {', '.join(wrong)} |")
    lines.append(f"| **All** | {len(CASES)} | {sum(not mistakes(case) for case in CASES)} |  |")
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m scorecard", description=__doc__)
    parser.add_argument("patterns", nargs="*", help="Try only the cases whose name or framework matches.")
    parser.add_argument("--wrong", action="store_true", help="Try only those that were wrong or not played last time.")
    parser.add_argument("--write", action="store_true", help="Put the table into docs/scorecard.md.")
    options = parser.parse_args()
    patterns = options.patterns or ["*"]
    chosen = [case for case in CASES if any(fnmatch(name, p) for p in patterns for name in (case.name, case.framework))]
    for case in chosen:
        if not options.wrong or mistakes(case):
            try_case(case)
            print(f"{case.name}: {'; '.join(mistakes(case)) or 'right'}", flush=True)
    print(f"\n{table()}\nThe output of each case is in {OUT}.")
    if options.write:
        PAGE.write_text(re.sub(r"\| Framework \|.*\n(\|.*\n)+", lambda _: table(), PAGE.read_text()))
    return int(sum(bool(mistakes(case)) for case in chosen) > 0.05 * len(chosen))


sys.exit(main())
