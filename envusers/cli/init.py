"""`envusers init` writes a locustfile for a server."""

import argparse
import os
import shlex
from pathlib import Path

from envusers.api.init import MOST_TASKS, create_locustfile
from envusers.core.settings import Settings
from envusers.core.text import counted, listed
from envusers.protocols.detect import DETECT_TIMEOUT_S, REPLY_TIMEOUT_S


def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)
    path = Path(options.file)
    subject, guesses, left_out = create_locustfile(path, options.host, Settings.from_options(vars(options)))
    lines = [f"Wrote {path} for {subject}."]
    if guesses:
        lines.append(f"None of these routes was called. Check the {counted(guesses, 'line')} marked GUESS.")
    if left_out:
        lines.append(f"The file does not hold {listed(left_out)}: give {'them' if left_out[1:] else 'it'} to each run.")
    lines.append(f"Try it: envusers run {shlex.quote(os.path.join('.', path))} -u 1 --think-max 1")
    print("\n".join(lines))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="envusers init",
        description=f"Write a short locustfile for a server, with a task for each of its first {MOST_TASKS} tools. "
        "It opens a session and lists the tools, but calls none. For a server with its own REST API, it writes a "
        "client from /openapi.json.",
    )
    add = parser.add_argument
    add("file", nargs="?", default="locustfile.py", metavar="FILE", help="Never overwritten (locustfile.py).")
    add("-H", "--host", "--url", required=True, metavar="URL", help="The server.")
    add("--reset-data", metavar="DATA", help="Reset arguments: JSON, or a JSON, JSONL or CSV file.")
    add("--ca-file", metavar="FILE", help="PEM certificates to trust in place of the system's.")
    add("--client-timeout", default=REPLY_TIMEOUT_S, metavar="SECONDS", help="Deadline for one reply (%(default)g).")
    add(
        "--connect-timeout", default=DETECT_TIMEOUT_S, metavar="SECONDS", help="Deadline while detecting (%(default)g)."
    )
    return parser
