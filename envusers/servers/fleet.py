"""Works out how many replicas a server has. One address may have any number behind it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from envusers.core.errors import EnvFailure
from envusers.core.text import counted
from envusers.servers.sources import TIMEOUT_S, Sources
from envusers.transport.clock import CallClock, Expired
from envusers.transport.http import Connection
from envusers.transport.target import Target

_BALANCERS = re.compile(r"nginx|openresty|envoy|awselb|caddy|traefik|kong|apache|cloudflare|google frontend", re.I)
_PROBES_PER_NAME = 12
"""A balancer that picks at random would almost surely have shown one more replica in this many probes for each."""
_MOST_PROBES = 1000


@dataclass(frozen=True)
class Fleet:
    count: int | None
    """The number of replicas that the load is offered to, or None if that is unknown."""
    why: str
    """A clause that says how the number is known, or why it is not and what would settle it."""


def count_replicas(given: int | None, targets: Sequence[Target], sources: Sources) -> Fleet:
    if given:
        return Fleet(max(given, len(targets)), "--replicas says so")
    named, balancer = _ask(targets[0]) if len(targets) == 1 else (set(), False)
    watched = sum(len(sample.replicas) for sample in sources.first.values())
    if sources.local and any(process["proxy"] for process in sources.local.tree.watched):
        balancer = True
    elif sources.local:
        watched += len(sources.local.replicas)
    counts = {
        f"{counted(len(targets), 'host')} were given": len(targets),
        f"the load balancer named {len(named)}": len(named),
        f"{watched} are watched": watched,
    }
    why, count = max(counts.items(), key=lambda item: item[1])
    # A selector finds every pod. Any other source is for one replica, and a balancer may have more.
    if count > 1 or (watched and (sources.finds_all or not balancer)):
        return Fleet(count, why if count > 1 else "one is watched")
    where = "is a proxy or a load balancer" if balancer else "may be a load balancer"
    return Fleet(None, f"{targets[0].name} {where}, so the number of replicas is unknown: give --replicas")


def _ask(target: Target) -> tuple[set[str], bool]:
    """Return the replicas that answer on new connections, and whether the answers come through a balancer."""
    names: set[str] = set()
    balancer, without_news = False, 0
    for _ in range(_MOST_PROBES):
        clock = CallClock()
        connection = Connection(target, clock)
        try:
            clock.begin(TIMEOUT_S)
            response = connection.request("GET", target.resource("/health"))
        except (EnvFailure, Expired):
            break
        finally:
            connection.drop()
            clock.close()
        balancer = bool(clock.replicas or response.header("via") or _BALANCERS.search(response.header("server")))
        without_news = without_news + 1 if names.issuperset(clock.replicas[-1:]) else 0
        names.update(clock.replicas[-1:])
        if without_news >= _PROBES_PER_NAME * len(names):
            break
    return names, balancer
