"""A digest of the files that define a user class. A worker must have the same files as its master."""

import contextlib
import hashlib
import inspect
import sys
from functools import cache
from pathlib import Path
from typing import Any

_LIBRARIES = ("envusers.users.", "envusers.protocols.", "locust.")


@cache
def source_digest(user_class: Any) -> str:
    """Hash the files of the class, its client and their bases. Paths and line endings do not count.

    Call this at the start, so that a later edit of a file does not change the result.
    """
    texts = set()
    for base in (*user_class.__mro__, *user_class.client_class.__mro__):
        # A class that was made in a notebook or by `exec` has no file.
        with contextlib.suppress(TypeError, OSError):
            if not base.__module__.startswith(_LIBRARIES) and base.__module__ not in sys.stdlib_module_names:
                texts.add(Path(inspect.getfile(base)).read_text("utf-8-sig", "replace").strip())
    return hashlib.sha256("\0".join(sorted(texts)).encode()).hexdigest()[:16]
