"""This module keeps resources on purpose after a session has ended, to imitate a server that leaks."""

import contextlib
import mmap
import os
import threading

from .memory import allocate_resident
from .options import Options


class Leaks:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._blocks: list[mmap.mmap | None] = []
        self._remainder_bytes = 0

    def keeps_slot(self, ending: str) -> bool:
        return _option_name(ending) in self._options.leak_slots_on

    def leak_after(self, ending: str) -> None:
        """Leak what the options ask for. ``ending`` is a key of ``ended`` in ``/stats``."""
        options = self._options
        if options.leak_memory and (not options.leak_memory_on or _option_name(ending) in options.leak_memory_on):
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


def _option_name(ending: str) -> str:
    return "silent" if ending == "ping_timeout" else ending
