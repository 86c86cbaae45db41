"""The `envusers` command."""

import argparse
import os
import sys
from importlib import import_module
from importlib.util import find_spec

from envusers.core.errors import ExitCode, SetupError, did_you_mean

_GROUPS = {
    "Is my env ready?": {
        "check": "does it work, and what should I run next?",
        "run": "what does an RL step cost, and does it meet my thresholds?",
        "preflight": "will it carry my training run: go or no go?",
    },
    "What goes wrong with it?": {
        "capacity": "how many sessions does it hold, and what breaks first?",
        "soak": "will it last, or does it leak?",
        "integrity": "are rewards the same under load as alone?",
        "drill": "what does losing a replica cost?",
    },
    "How do I make it better, and keep it so?": {
        "tune": "which settings carry my sessions most cheaply?",
        "compare": "is one run worse than another?",
        "suite": "run the experiments of YAML files, as one CI job",
    },
    "How do I play my own workload?": {
        "rollouts": "say what a trainer's logs hold, for --replay",
        "init": "write a locustfile for a server's tools",
        "sweep": "run openenv-scaling's grid and write its files",
    },
    "Other tools:": {
        "serve": "start the bundled demo server",
        "agent": "serve a server's memory and CPU figures to another machine",
        "report": "rebuild the report.html of a run or a study",
        "dashboards": "copy out the Grafana and Prometheus files",
    },
}
COMMANDS = [name for group in _GROUPS.values() for name in group]
_EXAMPLES = """Examples:
  envusers run -u 16 --think-max 0.2    (on the bundled demo server)
  envusers check --env my_env.py:Shop
  envusers preflight --host localhost:8000 --sessions 512
  envusers integrity --host localhost:8000 --replay rollouts/

`envusers COMMAND --help` lists a command's options."""
_INTERRUPTED = 130
_PIPE_CLOSED = 141


def _study(name: str, argv: list[str]) -> int:
    from envusers.cli.study import study_main  # Each command loads only what it needs.

    return study_main(name, argv)


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if not argv or argv[0].startswith("-"):
        from importlib.metadata import version  # This is slow to load, and is needed only here.

        parser = argparse.ArgumentParser(
            prog="envusers",
            usage="envusers COMMAND [options]",
            description="Load tests for RL environments: servers (--host) and Python envs (--env)."
            + "".join(
                f"\n\n{title}" + "".join(f"\n  {name:<12}{text}" for name, text in group.items())
                for title, group in _GROUPS.items()
            ),
            epilog=_EXAMPLES,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        parser.add_argument("--version", action="version", version=f"envusers {version('envusers')}")
        parser.parse_args(argv)
        parser.print_help()
        return ExitCode.CANNOT_START
    try:
        if argv[0] not in COMMANDS:
            raise SetupError(f"unknown command {argv[0]!r}{did_you_mean(argv[0], COMMANDS) or '; see envusers --help'}")
        module = "envusers.server_fixture.main" if argv[0] == "serve" else f"envusers.cli.{argv[0]}"
        # A command that has no module here is a study.
        code: int = import_module(module).main(argv[1:]) if find_spec(module) else _study(argv[0], argv[1:])
        sys.stdout.flush()
    except SetupError as error:
        print(f"envusers: {error}", file=sys.stderr)
        return ExitCode.CANNOT_START
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes the stream again at exit, and would print a traceback.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    return code
