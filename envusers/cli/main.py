"""The `envusers` command."""

import argparse
import sys
from importlib import import_module

from envusers.core.errors import ExitCode, SetupError, did_you_mean

COMMANDS = {
    "run": "play episodes against a server, or against the bundled one",
    "serve": "start the bundled server",
    "check": "does this server work, and what should be run next?",
    "preflight": "is it ready for my training run: go or no go?",
    "init": "write a locustfile for a server",
    "capacity": "how many sessions does it hold, and what breaks first?",
    "soak": "will it last, or does it leak?",
    "integrity": "are rewards the same under load as alone?",
    "sweep": "run openenv-scaling's grid and write its files",
    "suite": "run the experiments of YAML files",
    "rollouts": "say what a trainer's rollout logs hold, or convert them",
    "report": "rebuild a run's report.html",
    "compare": "compare two runs",
    "agent": "serve a server's process statistics to another machine",
    "dashboards": "copy out the Grafana and Prometheus files",
}
_INTERRUPTED = 130


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if not argv or argv[0].startswith("-"):
        from importlib.metadata import version  # Slow to load, and only needed here.

        parser = argparse.ArgumentParser(
            prog="envusers",
            usage="envusers COMMAND [options]",
            description="Load tests for the servers that host RL environments.\n\ncommands:\n"
            + "\n".join(f"  {name:<12}{text}" for name, text in COMMANDS.items()),
            epilog="`envusers COMMAND --help` lists a command's options.",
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
        code: int = import_module(module).main(argv[1:])
    except SetupError as error:
        print(f"envusers: {error}", file=sys.stderr)
        return ExitCode.CANNOT_START
    except KeyboardInterrupt:
        return _INTERRUPTED
    return code
