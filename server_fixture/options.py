"""The server's command-line options. `make docs` puts their help into the manual."""

import argparse
import math
import re
from collections.abc import Callable
from typing import NoReturn

PROG = "envusers serve"
BACKLOG = 65535
MAX_ENVS = 512
ENVS = ("tools", "benchmark", "vector", "mcp", "ors", "nemo-gym", "swe-rex")
LEAK_ENDINGS = ("close", "fin", "rst", "silent", "mid_call")
_BYTES = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_SECONDS = {"": 1.0, "s": 1.0, "ms": 0.001}
_DEFAULTS = {"ping_interval": 20.0, "keep_alive": 5.0, "idle_timeout": 0.0}
# These envs take the values of the real servers that they imitate.
_ENV_DEFAULTS = {
    "ors": {"ping_interval": 10.0, "keep_alive": 60.0, "idle_timeout": 900.0},
    "nemo-gym": {"keep_alive": 30.0},
}


class StartError(Exception):
    """The server cannot start. The message is one line, with the cause and the remedy."""


class Options(argparse.Namespace):
    """These are the parsed options. Durations are in seconds, sizes in bytes and rates from 0 to 1."""

    host: str
    port: int
    workers: int
    env: str
    seed: int
    certfile: str | None
    keyfile: str | None
    auth_token: str | None
    exit_with_stdin: bool
    max_sessions: int | None
    max_open_files: int | None
    isolation: str
    wait_mode: str
    threads: int
    ping_interval: float
    ping_timeout: float
    max_message: int
    http_mode: str
    keep_alive: float
    mcp_era: str
    mcp_reply: str
    page_size: int | None
    free_session_on: str
    num_envs: int
    episode_steps: int
    batch_timeout: float
    connect_delay: float
    reset_delay: float
    tool_delay: float
    verify_delay: float
    done_delay: float
    session_memory: int
    episode_cpu: float
    reply_size: int
    error_rate: float
    hang_rate: float
    disconnect_rate: float
    malformed_rate: float
    reset_error_rate: float
    leak_slots_on: list[str]
    keep_cancelled: bool
    leak_memory: int
    leak_memory_on: list[str]
    leak_descriptors: bool
    leak_threads: bool
    zombies: bool
    idle_timeout: float
    late_reply_rate: float
    accept_burst: int | None
    slow_verify_rate: float
    slow_verify_delay: float
    masked_verify_rate: float
    failure_kind: str
    shared_state: bool
    silent_reset_rate: float
    slowdown_per_reset: float
    zero_rewards_after: int | None
    zero_rewards_above: int | None
    ignore_seed: bool
    reset_keeps_state: bool
    drop_all_after: int | None


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog=PROG,
        description="An RL environment server with known delays and faults, to load-test against.",
        epilog="Durations are seconds (0.5) or carry a unit (500ms). Sizes look like 4096, 100kB or 2MiB.",
        usage="%(prog)s [options]",
        allow_abbrev=False,
    )
    for add_group in (_add_server, _add_protocols, _add_costs, _add_faults, _add_field_faults, _add_hidden_faults):
        add_group(parser)
    return parser


def parse_options(argv: list[str] | None) -> Options:
    """Parse the command line and check that the options fit together. Raises StartError."""
    options = build_parser().parse_args(argv, Options())
    for name, default in (_DEFAULTS | _ENV_DEFAULTS.get(options.env, {})).items():
        if getattr(options, name) is None:
            setattr(options, name, default)
    if options.error_rate + options.hang_rate + options.disconnect_rate + options.malformed_rate > 1 + 1e-9:
        raise StartError("the error, hang, disconnect and malformed rates add up to more than 1; lower one of them")
    if options.keyfile and not options.certfile:
        raise StartError("--keyfile needs --certfile")
    if options.isolation == "process" and options.env in ("benchmark", "vector"):
        raise StartError(f"--isolation process does not apply to --env {options.env}; remove it or choose another env")
    if options.zombies and options.isolation != "process":
        raise StartError("--zombies needs child processes; add --isolation process")
    if options.shared_state and options.isolation == "process":
        raise StartError("--shared-state needs all sessions in one process; remove --isolation process")
    return options


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartError(message)


def _add_server(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add(
        "--env",
        type=lambda name: name.replace("_", "-"),
        choices=ENVS,
        default="tools",
        help="the environment to serve (tools)",
    )
    add("--host", default="127.0.0.1", help="address to listen on (127.0.0.1)")
    add("--port", type=_integer(0, 65535), default=8000, help="port to listen on; 0 picks a free one (8000)")
    add("--workers", type=_integer(1, 256), default=1, metavar="N", help="number of server processes (1)")
    add("--seed", type=int, default=0, help="seed for the injected faults and the vector episodes (0)")
    add("--certfile", metavar="PEM", help="serve TLS with this certificate")
    add("--keyfile", metavar="PEM", help="the certificate's key, if it is in a file of its own")
    add("--auth-token", metavar="TOKEN", help="answer 401 to a request without this token, except on /stats")
    add("--exit-with-stdin", action="store_true", help="stop when standard input closes")
    add("--max-sessions", type=_integer(0), metavar="N", help="most sessions that each worker keeps open (no limit)")
    add("--max-open-files", type=_integer(32), metavar="N", help="most descriptors of each process (the hard limit)")
    add(
        "--isolation",
        choices=("none", "process"),
        default="none",
        help="with process, each session runs its tools in a child process (none)",
    )
    add(
        "--wait-mode",
        choices=("async", "thread", "blocking", "cpu"),
        default="async",
        help="how the server spends a delay (async)",
    )
    add("--threads", type=_integer(1), default=32, metavar="N", help="pool size for --wait-mode thread (32)")


def _add_protocols(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("protocols").add_argument
    add(
        "--ping-interval",
        type=_seconds,
        metavar="S",
        help="time between pings on a WebSocket (20) or in an ORS stream (10); 0 for none",
    )
    add(
        "--ping-timeout",
        type=_seconds,
        default=20.0,
        metavar="S",
        help="time to answer a ping, before close code 1011; 0 for no limit (20)",
    )
    add(
        "--max-message",
        type=_size,
        default=16 * 2**20,
        metavar="SIZE",
        help="a larger request gets close code 1009 or HTTP 413; 0 for no limit (16MiB)",
    )
    add(
        "--http-mode",
        choices=("stateless", "production", "awm"),
        default="stateless",
        help="/reset and /step work with stateless, give 404 with production and give 400 with awm (stateless)",
    )
    add(
        "--keep-alive",
        type=_seconds,
        metavar="S",
        help="close an HTTP connection that is idle for this long (5; 60 for ors, 30 for nemo-gym)",
    )
    add(
        "--mcp-era",
        choices=("both", "handshake", "stateless"),
        default="both",
        help="the MCP versions that the server accepts (both)",
    )
    add("--mcp-reply", choices=("json", "sse"), default="json", help="form of MCP replies (json)")
    add("--page-size", type=_integer(1), metavar="N", help="tools on each page of MCP's tools/list (all)")
    add(
        "--free-session-on",
        choices=("verify", "close", "never"),
        default="verify",
        help="when nemo-gym frees a session; with verify, /close_session does too (verify)",
    )
    add(
        "--num-envs",
        type=_integer(0, MAX_ENVS),
        default=2,
        metavar="N",
        help="number of envs in the vector pool at the start (2)",
    )
    add("--episode-steps", type=_integer(1), default=8, metavar="N", help="most steps in a vector episode (8)")
    add(
        "--batch-timeout",
        type=_seconds,
        default=120.0,
        metavar="S",
        help="time limit of a vector batch; 0 for no limit (120)",
    )


def _add_costs(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("costs").add_argument
    for name, what in (
        ("connect", "before a handshake is answered"),
        ("reset", "in each reset"),
        ("tool", "in each tool call or step"),
        ("verify", "in each verify"),
        ("done", "in the done tool, or when a session closes if the env has no such tool"),
    ):
        add(f"--{name}-delay", type=_seconds, default=0.0, metavar="S", help=f"wait {what}")
    add("--session-memory", type=_size, default=0, metavar="SIZE", help="resident memory that each open session holds")
    add("--episode-cpu", type=_seconds, default=0.0, metavar="S", help="CPU time that each reset uses")
    add("--reply-size", type=_size, default=0, metavar="SIZE", help="padding added to each turn's reply")


def _add_faults(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("faults").add_argument
    for name, what in (
        ("error", "turns that fail on the server"),
        ("hang", "turns that are never answered"),
        ("disconnect", "turns that drop the connection"),
        ("malformed", "turns answered with broken JSON"),
        ("reset-error", "resets that fail"),
    ):
        add(f"--{name}-rate", type=_rate, default=0.0, metavar="P", help=f"share of {what}")


def _add_field_faults(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("faults seen on real servers").add_argument
    for name, what in (
        ("slots", "never free the slot of a session that ends this way (repeatable)"),
        ("memory", "apply --leak-memory only to sessions that end this way (repeatable)"),
    ):
        add(f"--leak-{name}-on", action="append", choices=LEAK_ENDINGS, default=[], help=what)
    add("--leak-memory", type=_size, default=0, metavar="SIZE", help="memory kept for each ended session")
    add("--leak-descriptors", action="store_true", help="keep a descriptor for each ended session")
    add("--leak-threads", action="store_true", help="keep a thread for each ended session")
    add("--zombies", action="store_true", help="leave each session's child process as a zombie when it exits")
    add(
        "--keep-cancelled",
        action="store_true",
        help="finish a call after its client disconnects, and keep the session's slot until then",
    )
    add(
        "--idle-timeout",
        type=_seconds,
        metavar="S",
        help="drop sessions that send no request for this long; 0 for never (0; 900 for ors)",
    )
    add(
        "--late-reply-rate",
        type=_rate,
        default=0.0,
        metavar="P",
        help="share of WebSocket turns after which each reply answers the previous request",
    )
    add(
        "--accept-burst",
        type=_integer(1),
        metavar="N",
        help="drop a connection if N handshakes or resets are already in progress",
    )
    add("--slow-verify-rate", type=_rate, default=0.0, metavar="P", help="share of verify calls that are slow")
    add("--slow-verify-delay", type=_seconds, default=30.0, metavar="S", help="extra wait of a slow verify (30)")
    add(
        "--masked-verify-rate",
        type=_rate,
        default=0.0,
        metavar="P",
        help="share of nemo-gym's verify replies that have reward 0, mask_sample and a failure_kind",
    )
    add("--failure-kind", default="verifier_error", metavar="KIND", help="their failure_kind (verifier_error)")
    add("--drop-all-after", type=_integer(1), metavar="N", help="a worker drops all of its sessions at its Nth turn")
    add("--slowdown-per-reset", type=_seconds, default=0.0, metavar="S", help="each reset adds this to all later turns")


def _add_hidden_faults(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("faults that give wrong results without an error").add_argument
    add("--zero-rewards-after", type=_integer(0), metavar="N", help="every reward is 0 after more than N resets")
    add("--zero-rewards-above", type=_integer(0), metavar="N", help="every reward is 0 while over N sessions are open")
    add("--ignore-seed", action="store_true", help="a reset of tools draws its budget at random, whatever its seed")
    add("--reset-keeps-state", action="store_true", help="a second reset of a tools session keeps its database")
    add("--shared-state", action="store_true", help="all open sessions of a worker share one database or shell")
    add(
        "--silent-reset-rate",
        type=_rate,
        default=0.0,
        metavar="P",
        help="share of turns that restart the episode without telling the client, if other sessions are open",
    )


def _quantity(text: str, units: dict[str, int] | dict[str, float], expected: str) -> float:
    match = re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,2})?) ?([a-z]*)", text.lower())
    if match is None or match[2] not in units:
        raise argparse.ArgumentTypeError(f"{text!r} is not {expected}")
    return float(match[1]) * units[match[2]]


def _seconds(text: str) -> float:
    return _quantity(text, _SECONDS, "a duration such as 0.5 or 500ms")


def _size(text: str) -> int:
    return round(_quantity(text, _BYTES, "a size such as 4096, 100kB or 2MiB"))


def _rate(text: str) -> float:
    expected = "a rate from 0 to 1, such as 0.05"
    rate = _quantity(text, {"": 1}, expected)
    if rate > 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not {expected}")
    return rate


def _integer(low: int, high: float = math.inf) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and low <= int(text) <= high):
            bounds = f"of {low} or more" if high == math.inf else f"from {low} to {high}"
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number {bounds}")
        return int(text)

    return parse
