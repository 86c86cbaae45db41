"""`envusers init` writes a locustfile for a server's tools."""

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
    protocol, tool_count, left_out = create_locustfile(path, options.host, Settings.from_options(vars(options)))
    print(f"Wrote {path} for {protocol.title}" + (f", with {counted(tool_count, 'tool')}." if tool_count else "."))
    if left_out:
        print(f"The file does not hold {listed(left_out)}: give {'them' if left_out[1:] else 'it'} to each run.")
    print(f"Try it: envusers run {shlex.quote(os.path.join('.', path))} -u 1 --think-max 1")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="envusers init",
        description=f"Write a short locustfile for a server, with a task for each of its first {MOST_TASKS} tools. "
        "It opens a session and lists the tools, but calls none.",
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
