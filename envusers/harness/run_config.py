"""The master's description of a run, which each worker gets in a message."""

from typing import Any, TypedDict


class ServerConfig(TypedDict):
    url: str
    bundled: bool
    facts: dict[str, Any]


class RunConfig(TypedDict):
    version: str
    time: float
    """The master's wall clock when it sent this."""
    settings: dict[str, Any]
    seed: int
    shape: str
    inputs: dict[str, Any]
    ca_pem: str | None
    connections: int
    processes: int
    sources: dict[str, str]
    """The digest of each user class's files, by the name of the class."""
    servers: dict[str, list[ServerConfig]]
    """The servers of each user class, by the name of the class."""
