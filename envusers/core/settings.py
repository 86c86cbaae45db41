"""Every option of a run, declared once: the command line, the web form, suites and the docs all follow this."""

import ipaddress
import json
import math
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from envusers.core.errors import did_you_mean
from envusers.core.finding_codes import CODES
from envusers.core.options import ANY_CASE, COMMA_SEPARATED, ONE_OR_MORE, Count, Options, flag, option, split_list
from envusers.core.units import parse_quantity

Shape = Literal["batch", "oversample", "pool", "lockstep"]
AbortStyle = Literal["close", "fin", "rst", "silent"]
EnvRunner = Literal["serial", "asyncio", "threads", "processes"]
McpDialect = Literal["auto", "handshake", "stateless", "sse", "openenv", "openenv-ws"]

Seconds = Annotated[float, Field(ge=0, le=1e6)]
Deadline = Annotated[float, Field(gt=0, le=1e6)]
Turns = Annotated[int, Field(ge=0, le=10**12)]

REWARD_FIELD_HELP = "The dotted path of the reward in a record of a rollout log, as in metrics.env."
JOIN_ON_HELP = (
    "The dotted path that pairs a logged episode with its row of --reset-data, or LOGKEY=DATAKEY if the two differ. "
    "The DATAKEY @row is the row's number, from 0."
)


class Settings(Options):
    """The validated options. An option that is None was not given, so a class attribute or the run's shape decides."""

    min_turns: Turns | None = option(
        None, "N", "Fewest turns in an episode (3).", web=True, heading="What an episode does"
    )
    max_turns: Turns | None = option(None, "N", "Most turns in an episode (20).", web=True)
    think_min: Seconds | None = option(None, "SECONDS", "Shortest think time before a turn (1).", web=True)
    think_max: Seconds | None = option(
        None, "SECONDS", "Longest think time before a turn (20).", web=True, usual_in="run"
    )
    think: str | None = option(
        None, "SPEC", "lognormal:MEDIAN,P90, exponential:MEAN, uniform:MIN,MAX, or a file of think times.", web=True
    )
    reset_data: str | None = option(
        None,
        "DATA",
        "Reset arguments: JSON, or a JSON, JSONL or CSV file. Rows are cycled by episode.",
        web=True,
        usual_in="all",
    )
    action: str | None = option(
        None, "DATA", "Actions in place of generated ones, given like --reset-data. Rows are cycled by turn.", web=True
    )
    text_field: str | None = option(
        None, "NAME", "The action's field that takes a text move (its only string field).", web=True
    )
    replay: Annotated[list[str], ONE_OR_MORE] = option(
        [],
        "PATH",
        "Play the episodes of a rollout log, or of a folder of logs, and check their rewards. Repeatable.",
        usual_in="all",
    )
    reward_field: str | None = option(None, "PATH", REWARD_FIELD_HELP, web=True)
    join_on: str | None = option(None, "KEY", JOIN_ON_HELP, web=True)
    tool_weights: str | None = option(
        None, "NAME=W,...", "Call only these tools, in these proportions. *=1 adds all the others.", web=True
    )
    exclude_tools: str | None = option(
        None, "NAME,...", "Never pick these tools. Patterns such as delete_* work.", web=True
    )
    allow_destructive: bool = option(False, None, "Also generate calls of tools that may destroy data.", web=True)
    empty_args: bool = option(False, None, "Call tools with {} in place of generated arguments.", web=True)
    verify: bool = option(False, None, "Call the env's verify tool after the last turn.", web=True)
    wait: Annotated[float, Field(le=1e6)] = option(
        1.0, "SECONDS", "How long a step of the benchmark env waits.", web=True
    )
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = option(
        None, "N", "Makes every episode's turns, think times and calls repeatable (random, and printed).", web=True
    )
    only_episode: Annotated[list[Annotated[int, Field(ge=0, le=10**12)]], COMMA_SEPARATED] = option(
        [], "N", "With the seed and options of an earlier run, play only this episode and print its calls. Repeatable."
    )

    shape: Annotated[Shape | None, ANY_CASE] = option(
        None,
        None,
        "How the trainer loads the server (chosen from the other options).",
        web=True,
        heading="When episodes start",
    )
    rl_steps: Count | None = option(
        None, "N", "RL steps to play, each of one episode per user (1).", web=True, usual_in="run"
    )
    train_time: Seconds = option(0.0, "SECONDS", "Pause between RL steps.", web=True)
    group_size: Count = option(1, "G", "Episodes that share their reset data, as in GRPO.", web=True, usual_in="all")
    hold: bool = option(False, None, "Begin no turn until every session of the step is admitted.", web=True)
    reuse_sessions: bool = option(False, None, "Reset on the same connection for the user's next episode.", web=True)
    keep: Count | None = option(None, "K", "Keep the first K episodes that end ok, and abort the rest.", web=True)
    abort_style: Annotated[AbortStyle, ANY_CASE] = option(
        "close", None, "How an aborted episode leaves the server.", web=True
    )
    episodes: Count | None = option(None, "N", "Play episodes without RL steps until N have ended.", web=True)
    arrival_rate: Annotated[float, Field(gt=0, le=1e5)] | None = option(
        None, "PER_SECOND", "Start episodes at random times, at this mean rate. At most -u play at once.", web=True
    )
    stop_after_turns: Count | None = option(None, "N", "Stop once at least N turns have been played.")
    linger: Seconds = option(0.0, "SECONDS", "Go on watching the server after the last episode.")
    reset_concurrency: Annotated[int, Field(ge=0, le=10**12)] = option(
        256, "N", "The most episodes that may connect or reset at once, over all workers; 0 for no limit.", web=True
    )

    env: str | None = option(
        None,
        "SPEC",
        "A Python env in place of --host: FILE.py:NAME, MODULE:NAME, or gymnasium:, gem:, textarena:, skyrl: or "
        "verifiers: and an ID.",
        heading="Python envs",
        usual_in="all",
    )
    env_kwargs: str | None = option(None, "JSON", "Arguments for making the Python env.")
    env_python: str | None = option(None, "PATH", "The Python that has the env's packages (our own).")
    env_runner: Annotated[EnvRunner | None, ANY_CASE] = option(
        None, None, "How the trainer runs many Python envs (as its framework does)."
    )
    env_workers: Annotated[int, Field(ge=1, le=4096)] | None = option(
        None, "N", "The threads or processes of --env-runner (32 threads, or one process for each session)."
    )

    server_command: str | None = option(
        None,
        "CMD",
        "Start the server with this command, and stop it afterwards. {port} in it is a free port.",
        heading="Servers and replicas",
        usual_in="all",
    )
    server_timeout: Deadline = option(120.0, "SECONDS", "How long a server that envusers starts may take to answer.")
    replicas: Annotated[int, Field(ge=1, le=1024)] | None = option(
        None, "N", "How many replicas to start, or how many there are behind --host."
    )
    replica_header: str | None = option(
        None, "NAME", "The response header that names the replica (the usual ones, such as X-Upstream)."
    )
    hosts: str | None = option(None, "A,B,...", "Several servers, used in turn and reported separately.")
    fixture: str | None = option(None, "ARGS", "Options for the bundled server; see `envusers serve --help`.")

    official_client: bool = option(
        False,
        None,
        "Use the deadlines, pings, compression and connection reuse of the protocol's official client.",
        heading="Connections",
    )
    client_timeout: Deadline = option(600.0, "SECONDS", "Deadline for one reply.", web=True)
    connect_timeout: Deadline = option(60.0, "SECONDS", "Deadline for connecting.", web=True)
    close_timeout: Deadline = option(30.0, "SECONDS", "Deadline for closing, if less than --client-timeout.")
    max_reply_size: Annotated[int, Field(ge=1, le=2**40)] = option(100 * 2**20, "SIZE", "Largest reply accepted.")
    ca_file: str | None = option(None, "FILE", "PEM certificates to trust in place of the system's.")
    source_addresses: str | None = option(None, "IP,...", "Local addresses to connect from, in turn, for more ports.")
    ws_engine: Annotated[Literal["websocket-client", "websockets"], ANY_CASE] = option(
        "websocket-client", None, "The WebSocket library.", web=True
    )
    ws_compression: bool = option(
        False, None, "Offer permessage-deflate, as the official client does. Needs --ws-engine websockets.", web=True
    )
    attach_session: bool = option(False, None, "OpenEnv: create the session over HTTP, then attach /ws to it.")
    mcp_dialect: Annotated[McpDialect, ANY_CASE] = option(
        "auto", None, "Which dialect of MCP to speak; auto asks the server."
    )
    new_connection_per_call: bool = option(
        False, None, "HTTP: never reuse a connection, to test that a load balancer keeps a session on one replica."
    )
    envs_per_user: Annotated[int, Field(ge=1, le=512)] = option(
        1, "N", "For a vector server: the number of envs that one user steps in a batch."
    )

    threshold: Annotated[list[str], COMMA_SEPARATED] = option(
        [],
        "EXPR",
        "A condition for passing, as in reset.p95<2s. Repeatable.",
        web=True,
        heading="The verdict",
        usual_in="run",
    )
    strict: bool = option(False, None, "Fail the run if it has any warning.", web=True)
    waive: Annotated[list[str], COMMA_SEPARATED] = option(
        [], "CODE", "List the findings with this code, but do not let them decide the verdict. Repeatable."
    )
    agent_error: list[str] = option(
        [], "REGEX", "A reply with these words is the agent's error, and its episode goes on. Repeatable."
    )
    server_error: list[str] = option(
        [], "REGEX", "A reply with these words is the server's fault, and its episode fails. Repeatable."
    )
    max_lag_ms: Annotated[float, Field(ge=0)] = option(
        250.0, "MS", "The run is invalid if the generator's p99 lag is above this; 0 turns the check off.", web=True
    )

    server_pid: Annotated[list[Annotated[int, Field(ge=1, lt=2**31)]], COMMA_SEPARATED] = option(
        [],
        "PID",
        "The root process of the server, or of one replica (found by its port). Repeatable.",
        heading="Watching the server",
    )
    monitor_url: Annotated[list[str], COMMA_SEPARATED] = option(
        [], "URL", "An `envusers agent` on the server's machine. Repeatable."
    )
    server_metrics: Annotated[list[str], COMMA_SEPARATED] = option(
        [], "URL", "A replica's own Prometheus page, with the standard process_* figures. Repeatable."
    )
    prometheus: str | None = option(None, "URL", "A Prometheus server with cAdvisor's container_* figures.")
    prometheus_selector: str | None = option(
        None, "SELECTOR", 'The labels of the server\'s containers there, as in namespace="rl",container="env".'
    )
    stacks: bool = option(False, None, "Sample the server's Python stacks, and name the lines that take its time.")

    out: str | None = option(None, "DIR", "The run directory (runs/<time>-<name>).", heading="Output", usual_in="run")
    gpus: Count | None = option(None, "N", "GPUs that wait for each step, to report idle GPU-hours.", web=True)
    metrics_port: Annotated[int, Field(ge=0, le=65535)] | None = option(
        None, "PORT", "Serve Prometheus /metrics on this port, at the address of --web-host."
    )
    web_allow_host: Annotated[list[str], COMMA_SEPARATED] = option(
        [], "NAME", "Another name under which the web UI is reached, such as that of a proxy. Repeatable."
    )

    @field_validator("max_reply_size", mode="before")
    @classmethod
    def _size(cls, value: object) -> object:
        return int(parse_quantity(value, "bytes")) if isinstance(value, str) else value

    @field_validator("tool_weights")
    @classmethod
    def _weights(cls, value: str | None) -> str | None:
        parse_tool_weights(value)
        return value

    @field_validator("agent_error", "server_error", mode="before")
    @classmethod
    def _patterns(cls, value: object) -> object:
        patterns = list(value) if isinstance(value, list | tuple) else [value]
        for pattern in map(str, patterns):
            try:
                if re.search(pattern, ""):
                    raise ValueError("it matches every reply, so give the words of the error")
            except re.error as error:
                raise ValueError(f"it is not a regular expression: {error}") from None
        return patterns

    @field_validator("waive")
    @classmethod
    def _codes(cls, codes: list[str]) -> list[str]:
        for code in (code for code in codes if code not in CODES):
            raise ValueError(f"no finding has the code {code!r}{did_you_mean(code, CODES)}")
        return codes

    @field_validator("source_addresses")
    @classmethod
    def _addresses(cls, value: str | None) -> str | None:
        for address in split_list(value):
            ipaddress.ip_address(address)
        return value

    @property
    def sets_think_time(self) -> bool:
        return bool(self.think) or self.think_min is not None or self.think_max is not None

    @property
    def env_arguments(self) -> Any:
        """The parsed --env-kwargs. This is a dict in any settings that `from_options` has returned."""
        try:
            return json.loads(self.env_kwargs or "{}")
        except (ValueError, RecursionError):
            return None

    def conflicts(self) -> Iterator[str]:
        # A field's validator would quote the text, which may hold a secret.
        if not isinstance(self.env_arguments, dict):
            yield """--env-kwargs must be a JSON object, as in '{"size": 8}'"""
        for least, most in (("min_turns", "max_turns"), ("think_min", "think_max")):
            low, high = getattr(self, least), getattr(self, most)
            if low is not None and high is not None and low > high:
                yield f"{flag(least)} {low:g} is above {flag(most)} {high:g}: swap them"
        if self.think and (self.think_min is not None or self.think_max is not None):
            yield "--think and --think-min/--think-max both set the think time: give one of them"
        if self.ws_compression and self.ws_engine != "websockets":
            yield "websocket-client cannot compress: add --ws-engine websockets to --ws-compression"
        if self.action and (self.tool_weights or self.exclude_tools or self.empty_args):
            yield "--action already chooses every call: drop --tool-weights, --exclude-tools and --empty-args"
        for name in ("action", "tool_weights", "exclude_tools", "empty_args"):
            if self.replay and getattr(self, name):
                yield f"--replay plays the logged calls, and {flag(name)} chooses others: drop one"
        for name in ("reward_field", "join_on"):
            if not self.replay and getattr(self, name):
                yield f"{flag(name)} says how to read a rollout log: name the log with --replay"
        for name in ("hosts", "fixture"):
            if self.server_command and getattr(self, name):
                yield f"--server-command starts the server to test, and {flag(name)} is about another: drop one"
        for name in ("env_kwargs", "env_python", "env_runner", "env_workers"):
            if not self.env and getattr(self, name):
                yield f"{flag(name)} says how to run a Python env: name the env with --env"
        for name in ("hosts", "fixture", "server_command", "replicas"):
            if self.env and getattr(self, name):
                yield f"--env names the env to test, and {flag(name)} is about a server: drop one"
        if bool(self.prometheus) != bool((self.prometheus_selector or "").strip("{} ")):
            yield "--prometheus and --prometheus-selector go together: one is the server, and the other picks the pods"
        sources = [name for name in ("monitor_url", "server_metrics", "prometheus") if getattr(self, name)]
        if self.prometheus and len(sources) > 1:
            yield f"--prometheus finds every replica, so {flag(sources[0])} would count one twice: drop one"
        if self.only_episode and self.seed is None and not self.replay:
            yield "--only-episode needs the --seed that the earlier run printed, because the seed fixes the episode"


JSON_OPTIONS = ("reset_data", "action", "env_kwargs")
"""A suite or a Python function may give these as data, in place of text."""
WEB_OPTIONS = frozenset(name for name in Settings.model_fields if Settings.declared(name)["web"])
USUAL_IN_RUN = frozenset(name for name in Settings.model_fields if Settings.declared(name)["usual_in"])
USUAL_IN_STUDIES = frozenset(name for name in USUAL_IN_RUN if Settings.declared(name)["usual_in"] == "all")


def parse_tool_weights(text: str | None) -> dict[str, float]:
    """Parse `a=3,b=1` into weights by tool name or pattern. A name alone has the weight 1."""
    weights = {}
    for part in split_list(text):
        name, equals, weight = part.partition("=")
        try:
            weights[name.strip()] = value = float(weight) if equals else 1.0
        except ValueError:
            value = math.nan
        if not 0 <= value < 1e12 or not name.strip() or part.startswith("{"):
            raise ValueError(f"{part!r} is not NAME=WEIGHT, as in search=3,get_cart=1")
    if weights and not any(weights.values()):
        raise ValueError("every weight is 0")
    return weights
