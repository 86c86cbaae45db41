"""A list of JSON values that lives on disk."""

import os
import tempfile
from array import array
from typing import Any

import orjson

from envusers.core.errors import SetupError


class Spool:
    """Keeps values in a temporary file that has no name, and only their offsets in memory."""

    def __init__(self) -> None:
        try:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        except OSError as error:
            raise _cannot_write(error) from None
        self._offsets = array("Q", [0])

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def append(self, value: Any) -> None:
        data = orjson.dumps(value)
        self._offsets.append(self._offsets[-1] + len(data))
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            raise _cannot_write(error) from None

    def __getitem__(self, index: int) -> Any:
        return orjson.loads(self.packed(index))

    def packed(self, index: int) -> bytes:
        """Return a value as JSON."""
        start, end = self._offsets[index], self._offsets[index + 1]
        # pread leaves the file's position alone, which forked processes share.
        return os.pread(self._file.fileno(), end - start, start)

    def close(self) -> None:
        self._file.close()


def _cannot_write(error: OSError) -> SetupError:
    return SetupError(
        f"cannot keep the logged episodes in a temporary file ({error.strerror}); set TMPDIR to a folder with room"
    )
