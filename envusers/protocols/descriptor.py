"""What envusers needs to know about a protocol, apart from how to speak it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from envusers.core.official_client import OfficialClient
from envusers.core.settings import Settings
from envusers.protocols.client import Client
from envusers.protocols.detect import Detector
from envusers.transport.target import Target

ENDINGS = ("normal", "close", "fin", "rst", "silent")
"""The ways in which a client can leave a session. The last three send no close message."""


@dataclass(frozen=True)
class Traits:
    """What one server can do. Studies ask for these, and never for the protocol's name."""

    dialect: str | None = None
    has_sessions: bool = True
    """Whether the server keeps something for a client between its calls."""
    has_state: bool = False
    """Whether `Client.state` works."""
    takes_seed: bool = False
    """Whether the reset data may hold a `seed`."""
    on_one_socket: bool = False
    """Whether a session is one WebSocket. The server then pings it, and replies are matched to calls by their order."""
    calls_change_connections: bool = False
    """Whether the official client sends one session's calls over several connections, and so to several workers."""
    answers_unknown_sessions: bool = False
    """Whether a call for a session that the server does not know silently starts a new one."""
    pool_size: int | None = None
    """The number of envs, for a server that has a fixed pool of them."""
    endings: tuple[str, ...] = ENDINGS[:2]
    """The endings after which the server should free a session."""
    why_no_other_endings: str | None = None
    """If this is None, nothing is known about the other endings, and a user may still ask for them."""
    extra_connections: int = 0
    """How many connections a session holds on this server, beyond the protocol's `connections`."""


def with_lasting_sessions(traits: Traits) -> Traits:
    """The same traits, for a server whose sessions end only when the client closes them."""
    return replace(
        traits, endings=ENDINGS[:2], why_no_other_endings="these sessions outlive their connections by design"
    )


def one_episode_a_session(settings: Settings) -> Iterator[str]:
    """This is `refused_options` for a protocol whose sessions cannot be reset."""
    if settings.reuse_sessions:
        yield "--reuse-sessions does not apply to this protocol, whose sessions each serve one episode"


def one_episode_and_a_close(settings: Settings) -> Iterator[str]:
    """This is `refused_options` for a protocol whose sessions cannot be reset, and stay until they are closed."""
    yield from one_episode_a_session(settings)
    if (style := settings.abort_style) != "close":
        yield f"--abort-style {style} would leave sessions on the server for ever: use --abort-style close"


def _sessions_in_stats(target: Target, timeout_s: float) -> dict[str, object]:
    stats = target.get_json("/stats", timeout_s)
    return {"sessions": stats.get("total_sessions")} if isinstance(stats, dict) else {}


@dataclass(frozen=True)
class Protocol:
    """One entry of the registry. Another package adds one under the entry point `envusers.protocols`."""

    key: str
    """Its name in result files. `envusers run KEY` plays its locustfile."""
    title: str
    client: type[Client]
    locustfile: str
    """The name of the module whose users play this protocol when no locustfile is given."""
    detect: Callable[[Detector], bool] = lambda detector: False
    """This says whether a server speaks the protocol. It may send only requests that create nothing."""
    traits: Callable[[Target], Traits] = lambda target: Traits()
    """The target's `facts` are filled in before this is called."""
    user: str | None = None
    """The name of its user class, if the `envusers` package exports one."""
    endpoint: str | None = None
    """If a host's path ends with this, the protocol is the first that is tried."""
    batched: bool = False
    """Whether one user plays --envs-per-user episodes at once, on envs of a fixed pool."""
    gives_rewards: bool = True
    """Whether its replies have a place for a reward. If so, a replay counts a missing reward as 0."""
    connections: int = 1
    """How many connections one session may have open at once."""
    bundled_server: Callable[[int], list[str]] | None = None
    """This gives the bundled server's options for a number of episodes at once, if that server speaks the protocol."""
    server_figures: Callable[[Target, float], dict[str, object]] = _sessions_in_stats
    """This asks the server, within a number of seconds, for its own count of `sessions` or its `queue_depth`."""
    refused_options: Callable[[Settings], Iterator[str]] = lambda settings: iter(())
    """This yields a message for each option that the protocol cannot honour."""
    official_client: OfficialClient | None = None
    """The client that trainers use. --official-client applies its limits, and other runs warn when one is broken."""

    def connections_for(self, users: int, settings: Settings, targets: Iterable[Target] = ()) -> int:
        """The most connections that these users hold at once. Until the targets are inspected, it may be too few."""
        extra = max((self.traits(target).extra_connections for target in targets), default=0)
        return users * (self.connections + settings.attach_session + extra)
