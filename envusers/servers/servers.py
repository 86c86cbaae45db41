"""Finds which processes of this machine are the servers under test."""

from collections.abc import Sequence

from envusers.servers.discovery import find_listeners, is_local
from envusers.transport.target import Target


def is_here(target: Target) -> bool:
    return target.proxy is None and is_local(target.address.hostname)


def find_servers(targets: Sequence[Target]) -> tuple[list[int], Target | None]:
    """Return the root pids of all the servers, or else no pids and the first server that was not found.

    No pids are given then, because a total over only some of the servers would be mistaken for the whole.
    """
    pids: set[int] = set()
    for target in targets:
        found = find_listeners(target.address.hostname, target.address.port) if is_here(target) else []
        if not found:
            return [], target
        pids.update(found)
    return sorted(pids), None


def why_unseen(*, local: bool) -> str:
    """Return a clause that says why a server's processes are not measured, and gives the remedy."""
    if local:
        return "its process was not found: give --server-pid"
    return "it is remote: run `envusers agent` there and give --monitor-url"
