"""Every option of a run, declared once: the command line, the web form, suites and the docs all follow this."""

import ipaddress
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from envusers.core.errors import SetupError
from envusers.core.units import parse_quantity

Shape = Literal["batch", "oversample", "pool", "lockstep"]
AbortStyle = Literal["close", "fin", "rst", "silent"]
McpDialect = Literal["auto", "handshake", "stateless", "openenv", "openenv-ws"]

Seconds = Annotated[float, Field(ge=0, le=1e6)]
Deadline = Annotated[float, Field(gt=0, le=1e6)]
Count = Annotated[int, Field(ge=1, le=10**12)]
Turns = Annotated[int, Field(ge=0, le=10**12)]


def _option(default: Any, metavar: str | None, text: str, *, web: bool = False) -> Any:
    """`web` puts the option in the web form. Only options that cannot name a file or a command may have it."""
    return Field(default, description=text, json_schema_extra={"metavar": metavar, "web": web})


class Settings(BaseModel):
    """The validated options. None means not given, so that a class attribute or the run's shape decides."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, extra="forbid")

    # What an episode does.
    min_turns: Turns | None = _option(None, "N", "Fewest turns in an episode (3).", web=True)
    max_turns: Turns | None = _option(None, "N", "Most turns in an episode (20).", web=True)
    think_min: Seconds | None = _option(None, "SECONDS", "Shortest think time before a turn (1).", web=True)
    think_max: Seconds | None = _option(None, "SECONDS", "Longest think time before a turn (20).", web=True)
    think: str | None = _option(
        None, "SPEC", "lognormal:MEDIAN,P90, exponential:MEAN, or a file of measured think times.", web=True
    )
    reset_data: str | None = _option(
        None, "DATA", "Reset arguments: JSON, or a JSON, JSONL or CSV file. Rows are cycled by episode.", web=True
    )
    action: str | None = _option(
        None, "DATA", "Actions in place of generated ones, given like --reset-data. Rows are cycled by turn.", web=True
    )
    tool_weights: str | None = _option(
        None, "NAME=W,...", "Call only these tools, in these proportions. *=1 adds all the others.", web=True
    )
    exclude_tools: str | None = _option(
        None, "NAME,...", "Never pick these tools. Patterns such as delete_* work.", web=True
    )
    empty_args: bool = _option(False, None, "Call tools with {} in place of generated arguments.", web=True)
    verify: bool = _option(False, None, "Call the env's verify tool after the last turn.", web=True)
    wait: Annotated[float, Field(le=1e6)] = _option(
        1.0, "SECONDS", "How long a step of the benchmark env waits.", web=True
    )
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = _option(
        None, "N", "Fixes every episode's plan by its index (random, and printed).", web=True
    )

    # When episodes start.
    shape: Shape | None = _option(
        None, None, "How the trainer loads the server (follows from the other options).", web=True
    )
    rl_steps: Count | None = _option(None, "N", "RL steps to play, each of one episode per user (1).", web=True)
    train_time: Seconds = _option(0.0, "SECONDS", "Pause between RL steps.", web=True)
    group_size: Count = _option(1, "G", "Episodes that share their reset data, as in GRPO.", web=True)
    hold: bool = _option(False, None, "Begin no turn until every session of the step is admitted.", web=True)
    reuse_sessions: bool = _option(False, None, "Reset on the same connection for the user's next episode.", web=True)
    keep: Count | None = _option(None, "K", "Oversample: keep the first K episodes and abort the rest.", web=True)
    abort_style: AbortStyle = _option("close", None, "How an aborted episode leaves the server.", web=True)
    episodes: Count | None = _option(None, "N", "Run a pool until N episodes have ended.", web=True)
    arrival_rate: Annotated[float, Field(gt=0, le=1e5)] | None = _option(
        None, "PER_SECOND", "Pool: start episodes at Poisson times, with -u as the most at once.", web=True
    )
    stop_after_turns: Count | None = _option(None, "N", "Stop once at least N turns have been played.")
    linger: Seconds = _option(0.0, "SECONDS", "Go on watching the server after the last episode.")
    reset_concurrency: Annotated[int, Field(ge=0, le=10**12)] = _option(
        256, "N", "Most connects plus resets at once, over all workers; 0 for no limit.", web=True
    )

    # How the server is reached.
    hosts: str | None = _option(None, "A,B,...", "Several servers, used in turn and reported apart.")
    client_timeout: Deadline = _option(600.0, "SECONDS", "Deadline for one reply.", web=True)
    connect_timeout: Deadline = _option(60.0, "SECONDS", "Deadline for connecting.", web=True)
    close_timeout: Deadline = _option(30.0, "SECONDS", "Deadline for closing, if less than --client-timeout.")
    max_reply_size: Annotated[int, Field(ge=1, le=2**40)] = _option(100 * 2**20, "SIZE", "Largest reply accepted.")
    ca_file: str | None = _option(None, "FILE", "PEM certificates to trust in place of the system's.")
    source_addresses: str | None = _option(None, "IP,...", "Local addresses to connect from, in turn, for more ports.")
    ws_engine: Literal["websocket-client", "websockets"] = _option(
        "websocket-client", None, "The WebSocket library.", web=True
    )
    ws_compression: bool = _option(
        False, None, "Offer permessage-deflate, as the official client does. Needs --ws-engine websockets.", web=True
    )
    attach_session: bool = _option(False, None, "OpenEnv: create the session over HTTP, then attach /ws to it.")
    mcp_dialect: McpDialect = _option("auto", None, "Which MCP to speak; auto asks the server.")
    new_connection_per_call: bool = _option(
        False, None, "HTTP: never reuse a connection, to expose missing stickiness."
    )
    envs_per_user: Annotated[int, Field(ge=1, le=512)] = _option(
        1, "N", "Vector envs: how many one user steps in a batch."
    )

    # What is measured and judged.
    threshold: list[str] = _option([], "EXPR", "A condition for passing, as in reset.p95<2s. Repeatable.", web=True)
    max_lag_ms: Annotated[float, Field(ge=0)] = _option(
        250.0, "MS", "Generator lag p99 above which the run is invalid; 0 turns this off.", web=True
    )
    gpus: Count | None = _option(None, "N", "GPUs that wait for each step, to report idle GPU-hours.", web=True)
    server_pid: Annotated[int, Field(ge=1, lt=2**31)] | None = _option(
        None, "PID", "The server's root process (found by its port)."
    )
    monitor_url: list[str] = _option([], "URL", "An `envusers agent` on the server's machine. Repeatable.")
    fixture: str | None = _option(None, "ARGS", "Options for the bundled server; see `envusers serve --help`.")
    out: str | None = _option(None, "DIR", "The run directory (runs/<time>-<name>).")
    metrics_port: Annotated[int, Field(ge=0, le=65535)] | None = _option(
        None, "PORT", "Serve Prometheus /metrics on this port, at the address of --web-host."
    )

    @field_validator("max_reply_size", mode="before")
    @classmethod
    def _size(cls, value: object) -> object:
        return int(parse_quantity(value, "bytes")) if isinstance(value, str) else value

    @field_validator("threshold", "monitor_url", mode="before")
    @classmethod
    def _repeatable(cls, value: object) -> object:
        items = value if isinstance(value, list) else [value]
        return [part.strip() for item in items for part in str(item).split(",") if part.strip()]

    @field_validator("shape", "abort_style", "ws_engine", "mcp_dialect", mode="before")
    @classmethod
    def _choice(cls, value: object) -> object:
        return value.strip().lower() if isinstance(value, str) else value

    @field_validator("tool_weights")
    @classmethod
    def _weights(cls, value: str | None) -> str | None:
        parse_tool_weights(value)
        return value

    @field_validator("source_addresses")
    @classmethod
    def _addresses(cls, value: str | None) -> str | None:
        for address in split_list(value):
            ipaddress.ip_address(address)
        return value

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Settings from parsed options, ignoring those of others. Raises SetupError with every mistake at once."""
        given = {name: options[name] for name in cls.model_fields if options.get(name) not in (None, "")}
        try:
            settings = cls(**given)
        except ValidationError as error:
            raise SetupError("; ".join(_describe(mistake) for mistake in error.errors())) from None
        if conflicts := settings._conflicts():
            raise SetupError("; ".join(conflicts))
        return settings

    def _conflicts(self) -> list[str]:
        conflicts = []
        for least, most in (("min_turns", "max_turns"), ("think_min", "think_max")):
            low, high = getattr(self, least), getattr(self, most)
            if low is not None and high is not None and low > high:
                conflicts.append(f"{flag(least)} {low:g} is above {flag(most)} {high:g}: swap them")
        if self.think and (self.think_min is not None or self.think_max is not None):
            conflicts.append("--think and --think-min/--think-max both set the think time: give one of them")
        if self.ws_compression and self.ws_engine != "websockets":
            conflicts.append("websocket-client cannot compress: add --ws-engine websockets to --ws-compression")
        if self.action and (self.tool_weights or self.exclude_tools or self.empty_args):
            conflicts.append("--action fixes every call: drop --tool-weights, --exclude-tools and --empty-args")
        return conflicts


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def split_list(text: str | None) -> list[str]:
    return [part.strip() for part in (text or "").split(",") if part.strip()]


def parse_tool_weights(text: str | None) -> dict[str, float]:
    """Weights by tool name or pattern, from `a=3,b=1`. A bare name weighs 1."""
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


def _describe(mistake: Mapping[str, Any]) -> str:
    problem = mistake["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return f"{flag(mistake['loc'][0])} {mistake['input']!r}: {problem}"
