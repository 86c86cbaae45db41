"""Uses a known amount of memory or CPU time."""

import mmap
import os
import time

_RANDOM_BYTES = os.urandom(64 * 1024)


def allocate_resident(size: int) -> mmap.mmap | None:
    """Return a block of ``size`` bytes that is filled with random data, or None for a size of 0.

    The block is a memory mapping of its own. Unlike heap memory, it always adds to the resident size, and it returns to
    the system as soon as nothing refers to it.
    """
    if not size:
        return None
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    for offset in range(0, size, len(_RANDOM_BYTES)):
        block.write(_RANDOM_BYTES[: size - offset])
    return block


def burn_cpu(seconds: float) -> None:
    """Compute until this thread has used that much CPU time."""
    deadline = time.thread_time() + seconds
    while time.thread_time() < deadline:
        sum(range(500))
