"""The real servers in this folder use this module to apply planted faults and to count what they do.

It runs under each server's own interpreter, so it uses only the standard library. `real_servers.py` passes the
settings in an environment variable. Events go to a file, so that they add up over workers and can be read while the
server is blocked.
"""

import dataclasses
import json
import os
from collections import Counter

VARIABLE = "ENVUSERS_PLANTED"


@dataclasses.dataclass(frozen=True)
class Plants:
    """`crash_every=5` makes calls 5, 10, 15 and so on crash. Each worker counts on its own, and 0 means never."""

    crash_every: int = 0
    refuse_every: int = 0
    """A call that is due both to crash and to be refused crashes."""
    setup_crash_every: int = 0
    mask_every: int = 0
    """NeMo Gym only: these verify replies have `mask_sample` set and the failure kind `verifier_error`."""
    call_delay_s: float = 0.0
    setup_delay_s: float = 0.0
    verify_delay_s: float = 0.0
    """NeMo Gym only."""


class Planted:
    def __init__(self):
        settings = json.loads(os.environ[VARIABLE])
        self.plants = Plants(**settings["plants"])
        self._events = os.open(settings["events"], os.O_WRONLY | os.O_APPEND)
        self._seen = Counter()

    def record(self, event):
        self._seen[event] += 1
        os.write(self._events, f"{event}\n".encode())

    def is_due(self, event, every):
        """Return whether the latest event of this kind is one of those that `every` selects."""
        return every > 0 and self._seen[event] % every == 0

    def begin_setup(self):
        """Count a session's setup, and raise if it is due to crash."""
        self.record("setups")
        if self.is_due("setups", self.plants.setup_crash_every):
            self.record("setup_crashes")
            raise RuntimeError("planted crash in setup")

    def begin_call(self, crash=False, refuse=False):
        """Count a call. Raise if it must crash, and return whether it must be refused."""
        self.record("calls")
        if crash or self.is_due("calls", self.plants.crash_every):
            self.record("crashes")
            raise RuntimeError("planted crash")
        if refuse or self.is_due("calls", self.plants.refuse_every):
            self.record("refusals")
            return True
        return False
