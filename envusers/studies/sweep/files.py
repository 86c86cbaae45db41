"""Writes openenv-scaling's two files. They are appended to, so that several sweeps can share a folder."""

import csv
import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import orjson

from envusers.core.errors import SetupError
from envusers.core.text import as_label
from envusers.studies.sweep.rows import SUMMARY_COLUMNS

RAW = "raw.jsonl"
TABLE = "summary.csv"


class SweepFiles:
    """Raises SetupError if the files cannot be written, or if the table has other columns."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._append(RAW, b"")
        self._append(TABLE, b"")
        with (folder / TABLE).open(encoding="utf-8-sig", errors="replace") as file:
            header = file.readline(4096).strip()
        if not header:
            self._append(TABLE, _csv_line(SUMMARY_COLUMNS))
        elif header != ",".join(SUMMARY_COLUMNS):
            raise SetupError(f"{folder / TABLE} has other columns than a sweep writes: choose another --output-dir")

    def add(self, raw: Iterable[Mapping[str, Any]], summary: Mapping[str, Any]) -> None:
        self._append(RAW, b"".join(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE) for row in raw))
        self._append(TABLE, _csv_line(summary.values()))

    def _append(self, name: str, content: bytes) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with (self._folder / name).open("a+b") as file:
                # An editor may have removed the newline at the end of the last row.
                if content and file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
                    file.write(b"\n")
                file.write(content)
        except OSError as error:
            raise SetupError(f"cannot write {self._folder / name} ({error.strerror}): choose another folder") from None


def _csv_line(cells: Iterable[object]) -> bytes:
    line = io.StringIO()
    # Text is not shortened, because plots group their rows by URL.
    csv.writer(line).writerow(as_label(cell, limit=10_000) if isinstance(cell, str) else cell for cell in cells)
    return line.getvalue().encode()
