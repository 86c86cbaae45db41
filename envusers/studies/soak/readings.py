"""Reads the server's resources after a step of the soak, once the server has cleaned up."""

import time
from typing import NamedTuple

from envusers.core.text import counted, size
from envusers.servers.sample import TreeSample
from envusers.servers.server import Server
from envusers.studies.soak.leaks import RESOURCES, Reading, Room

SLOW_SOURCE_S = 2.0
"""A source whose samples are further apart than this is read only once after a step."""

_LEAST_WAIT_S = 0.25
_PAUSE_S = 0.05
_STILL_BYTES = 100_000
_HELD_BY_A_SESSION = ("slots", "threads", "children")


class QuietReading(NamedTuple):
    reading: Reading
    freed_late: int = 0
    """This is the number of slots, threads or children that were there at the first look and had gone at the last."""
    waited_s: float = 0.0


def read(server: Server) -> Reading:
    tree = server.sample(fresh=True) or TreeSample()
    return {
        # This is RSS, because PSS moves whenever an unrelated process maps or unmaps the same libraries.
        "memory": tree.rss_bytes,
        "slots": server.sessions()[0],
        "descriptors": tree.descriptors,
        "threads": tree.threads,
        "children": None if tree.children is None else tree.children - (tree.zombies or 0),
        "zombies": tree.zombies,
    }


def read_when_quiet(server: Server, before: Reading, *, settle_s: float, running_call_s: float) -> QuietReading:
    """Read the server once its counts are back at `before` and its memory is steady, or else after `settle_s`.

    `running_call_s` is how long a cancelled call may still run. It is added to the wait, because a server that frees a
    session only when its call has ended does not leak.
    """
    began = time.monotonic()
    if server.sources.interval_s > SLOW_SOURCE_S:
        time.sleep(running_call_s + settle_s)
        return QuietReading(read(server), 0, time.monotonic() - began)
    time.sleep(_LEAST_WAIT_S)
    first = reading = read(server)
    # A server that does not count its slots gives no sure sign that the cancelled calls have ended.
    earliest = began + (running_call_s if reading["slots"] is None else 0)
    while time.monotonic() < began + running_call_s + settle_s:
        time.sleep(_PAUSE_S)
        earlier, reading = reading, read(server)
        is_back = all((reading[name] or 0) <= (before[name] or 0) for name in RESOURCES if name != "memory")
        is_still = abs((reading["memory"] or 0) - (earlier["memory"] or 0)) < _STILL_BYTES
        if is_back and is_still and time.monotonic() >= earliest:
            break
    freed_late = max(0, *((first[name] or 0) - (reading[name] or 0) for name in _HELD_BY_A_SESSION))
    return QuietReading(reading, freed_late, time.monotonic() - began)


def room(server: Server, replica_memory: float | None = None) -> dict[str, Room]:
    """Return what the server has to spare of each resource whose limit is known."""
    tree, (taken, most) = server.sample(fresh=True) or TreeSample(), server.sessions()
    # The growth is that of all replicas together. Remote ones each have a limit of their own.
    found, replicas = {}, max(1, len(tree.replicas))
    under_limits = tree.memory_spare_bytes and tree.memory_spare_bytes * (1 if server.sources.local else replicas)
    memory = [
        Room(spare, f"the {size(spare)} of memory that {where}")
        for spare, where in (
            (tree.system_available_bytes, "was free on the server's machine"),
            (under_limits, "was left under the server's cgroup limit"),
        )
        if spare is not None
    ]
    if replica_memory and tree.rss_bytes:
        found["memory"] = Room(
            replicas * replica_memory - tree.rss_bytes, f"the {size(replica_memory)} of --replica-memory"
        )
    elif memory:
        found["memory"] = min(memory)
    if taken is not None and most is not None:
        found["slots"] = Room(most - taken, f"the server's limit of {counted(most, 'session')}")
    if (used := tree.descriptors) and (ratio := tree.descriptors_used_ratio):
        found["descriptors"] = Room(used / ratio - used, "the server's limit on open files (ulimit -n)")
    return found
