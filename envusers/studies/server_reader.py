"""Reads the server between a study's runs, when no run is watching it."""

from envusers.servers.sample import TreeSample
from envusers.studies.launcher import Launcher


class ServerReader:
    """Reads the memory, processes and sessions of a study's servers."""

    def __init__(self, launcher: Launcher) -> None:
        self._server = server = launcher.server
        self.local, self.remedy = server.is_local, server.unwatched
        self.slots, self.spare_bytes, self.memory_is_short = server.sessions, server.spare_bytes, server.memory_is_short

    def tree(self, *, fresh: bool = False) -> TreeSample:
        """Every figure is None if the server cannot be seen."""
        return self._server.sample(fresh=fresh) or TreeSample()
