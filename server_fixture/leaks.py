"""Resources that the server keeps on purpose after a session has ended."""

import contextlib
import mmap
import os
import threading

from .memory import resident
from .options import Options


class Leaks:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._blocks: list[mmap.mmap | None] = []
        self._owed_bytes = 0

    def keeps_slot(self, ending: str) -> bool:
        return _option_name(ending) in self._options.leak_slots_on

    def after(self, ending: str) -> None:
        """Leak what the options ask for. ``ending`` is a key of ``ended`` in ``/stats``."""
        options = self._options
        if options.leak_memory and (not options.leak_memory_on or _option_name(ending) in options.leak_memory_on):
            # Memory becomes resident by the page. Carrying the remainder keeps small leaks exact on average.
            pages, self._owed_bytes = divmod(self._owed_bytes + options.leak_memory, mmap.PAGESIZE)
            self._blocks.append(resident(pages * mmap.PAGESIZE))
        # Running out is where these leaks lead, and the session still has to end.
        with contextlib.suppress(OSError, RuntimeError):
            if options.leak_descriptors:
                os.open(os.devnull, os.O_RDONLY)
            if options.leak_threads:
                threading.Thread(target=threading.Event().wait, daemon=True).start()


def _option_name(ending: str) -> str:
    return "silent" if ending == "ping_timeout" else ending
