"""Memory that shows in a process's resident size."""

import mmap
import os

_NOISE = os.urandom(64 * 1024)


def resident(size: int) -> mmap.mmap | None:
    """Return ``size`` touched, incompressible bytes, or None for a size of 0.

    A mapping of its own cannot hide in free heap, and goes back to the system as soon as it is dropped.
    """
    if not size:
        return None
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    for offset in range(0, size, len(_NOISE)):
        block.write(_NOISE[: size - offset])
    return block
