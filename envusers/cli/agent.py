"""``envusers agent``: lets a load test on another machine read this server's memory and CPU."""

import argparse
import sys

from envusers.cli.arguments import whole_number
from envusers.servers.agent import sampler_for, serve
from envusers.servers.discovery import find_listeners
from envusers.servers.remote import DEFAULT_PORT, TOKEN_VARIABLE


def main(argv: list[str]) -> int:
    """Serve samples until interrupted, and return the exit code. Raises SetupError if the agent cannot start."""
    options = _parser().parse_args(argv)
    sampler = sampler_for(options.server_pid, options.server_port)

    def announce(url: str) -> None:
        print(f"listening on {url}", flush=True)
        if options.server_port and not find_listeners(None, options.server_port):
            print(
                f"no server found on port {options.server_port} yet; if it is running, "
                "start the agent as the same user, or give --server-pid",
                file=sys.stderr,
            )

    serve(sampler.sample, options.bind.strip("[]"), options.port, announce, stacks=options.stacks)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="envusers agent",
        description="Run this on the server's machine, and give its address to the load test as --monitor-url.",
        epilog=f"Beyond loopback, set {TOKEN_VARIABLE} to the same secret here and where the load test runs.",
    )
    server = parser.add_mutually_exclusive_group(required=True)
    server.add_argument(
        "--server-pid", type=whole_number(1, 2**31 - 1), metavar="PID", help="sample this process and its descendants"
    )
    server.add_argument(
        "--server-port",
        type=whole_number(1, 65535),
        metavar="PORT",
        help="sample the server that listens on this port, also after it restarts",
    )
    parser.add_argument(
        "--stacks", action="store_true", help="let a run with --stacks sample the server's Python stacks"
    )
    parser.add_argument("--bind", default="127.0.0.1", metavar="ADDRESS", help="where to listen (default: %(default)s)")
    parser.add_argument(
        "--port",
        type=whole_number(0, 65535),
        default=DEFAULT_PORT,
        help="the agent's own port; 0 picks a free one (default: %(default)s)",
    )
    return parser
