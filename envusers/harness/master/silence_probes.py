"""Asks a server that has gone silent whether it answers at all, and reads where its stacks wait."""

import time
from collections.abc import Iterable

from gevent.pool import Group

from envusers.analysis.stalls import PROBE_S, Silence
from envusers.servers.server import Server

_STACKS_S = 10.0


class SilenceProbes:
    def __init__(self, servers: Iterable[Server]) -> None:
        self._servers = {target.name: (server, target) for server in servers for target in server.targets}
        self._greenlets = Group()

    def start(self, silence: Silence) -> None:
        if silence.host in self._servers:
            self._greenlets.spawn(self._probe, silence)

    def _probe(self, silence: Silence) -> None:
        server, target = self._servers[silence.host]
        began, began_s = time.monotonic(), silence.to_s
        # A server that has gone refuses at once, and a proxy in front of it answers at once.
        silence.is_mute = target.status_of("/health", PROBE_S) is None and time.monotonic() - began > PROBE_S / 2
        if silence.is_mute:
            silence.to_s = max(silence.to_s, began_s + PROBE_S)
        silence.waits_at = server.where_it_waits()

    def close(self) -> None:
        """Wait for the probes that are under way."""
        self._greenlets.join(PROBE_S + _STACKS_S)
        self._greenlets.kill()
