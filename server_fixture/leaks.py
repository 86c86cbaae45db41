"""Keeps resources on purpose after a session has ended, to imitate a server that leaks."""

import contextlib
import mmap
import os
import threading

from .costs import allocate_resident
from .options import Options


class Leaks:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._blocks: list[mmap.mmap | None] = []
        self._remainder_bytes = 0

    def keeps_slot(self, endings: set[str]) -> bool:
        return not endings.isdisjoint(self._options.leak_slots_on)

    def leak_after(self, endings: set[str]) -> None:
        """Leak what the options ask for, after a session that ended in these ways."""
        options = self._options
        if options.leak_memory and (not options.leak_memory_on or endings & set(options.leak_memory_on)):
            # Memory becomes resident in whole pages. The remainder is added to the next leak, so that the average is
            # exact even for a leak smaller than a page.
            pages, self._remainder_bytes = divmod(self._remainder_bytes + options.leak_memory, mmap.PAGESIZE)
            self._blocks.append(allocate_resident(pages * mmap.PAGESIZE))
        # These leaks end up using all descriptors or threads. The session must still end when that happens.
        with contextlib.suppress(OSError, RuntimeError):
            if options.leak_descriptors:
                os.open(os.devnull, os.O_RDONLY)
            if options.leak_threads:
                threading.Thread(target=threading.Event().wait, daemon=True).start()


def ending_names(ending: str, mid_call: bool) -> set[str]:
    """Return the names that the options have for how a session ended. ``ending`` is a key of ``ended`` in the stats."""
    name = "silent" if ending == "ping_timeout" else ending
    return {name, "mid_call"} if mid_call else {name}
