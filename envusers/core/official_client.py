"""The defaults of the client that a trainer would use for a protocol."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from envusers.core.settings import Settings


@dataclass(frozen=True)
class OfficialClient:
    """A limit that is None does not exist in that client."""

    name: str
    """What messages call it, such as "OpenEnv's EnvClient"."""
    connect_s: float | None = None
    connect_setting: str = "its connect timeout"
    """The name of the setting with which a trainer changes `connect_s`."""
    reply_s: float | None = None
    reply_setting: str = "its timeout"
    ping_s: float | None = None
    """The time between its WebSocket pings."""
    pong_s: float | None = None
    """How long it waits for the answer to a ping before it gives the session up."""
    ping_setting: str = "its ping timeout"
    idle_reuse_s: float | None = None
    """How long it keeps an idle HTTP connection for the next call."""
    options: Mapping[str, object] = field(default_factory=dict, hash=False)
    """Further options that --official-client sets, by their names in Python."""

    def limit_of(self, op: str) -> tuple[float | None, str]:
        """Return the deadline of an operation, and the setting that changes it."""
        return (self.connect_s, self.connect_setting) if op == "connect" else (self.reply_s, self.reply_setting)


def as_official(settings: Settings, clients: Sequence[OfficialClient]) -> Settings:
    """Return the settings with each option that the user has not given set as the strictest of these clients has it."""
    wanted = {name: value for client in clients for name, value in client.options.items()}
    for name, limits in (
        ("connect_timeout", [client.connect_s for client in clients if client.connect_s]),
        ("client_timeout", [client.reply_s for client in clients if client.reply_s]),
    ):
        if limits:
            wanted[name] = min(limits)
    official = settings.model_copy(update={k: v for k, v in wanted.items() if k not in settings.model_fields_set})
    # Only one of the two WebSocket libraries can compress, and the user may have chosen the other.
    return official if official.ws_engine == "websockets" else official.model_copy(update={"ws_compression": False})
