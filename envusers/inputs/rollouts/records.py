"""Splits a log file into records: the lines of JSONL, the items of a JSON document, rows of Parquet, or samples."""

import codecs
import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from io import BufferedIOBase
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from envusers.inputs.rollouts import parquet

if sys.version_info >= (3, 14):
    import zipfile

    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError, zipfile

MAX_RECORD_BYTES = 64 * 2**20
"""The limit for one line, and for a JSON document that is spread over lines. Each is parsed whole."""

MAX_RECORD_OBJECTS = 1_000_000
"""The limit for the JSON objects in one record. Small objects take twenty times as much memory as their text."""

_LIMIT = f"{MAX_RECORD_BYTES // 2**20} MiB"
_NOT_SPACE = re.compile(r"\S")
_CUT_TOKEN = re.compile(r"[\w\\.+-]{0,12}")
_DECODER = json.JSONDecoder()
_NOT_TEXT = "it is not UTF-8 text; give JSON in UTF-8, plain or compressed with gzip, or a Parquet file"


class Record(NamedTuple):
    line: int
    value: Any


class Unreadable(NamedTuple):
    """A record that cannot be read. `problem` gives the cause and the remedy, and quotes no content."""

    line: int
    problem: str


def read_records(path: Path, on_progress: Callable[[], None]) -> Iterator[Record | Unreadable]:
    """Yield the records of a file one by one. The kind of file is told by its content."""
    line = 0
    try:
        with io.BufferedReader(io.FileIO(path), 2**20) as file:
            start = file.peek(4)
            if start.startswith(b"PAR1"):
                records = _parquet_records(path)
            elif start.startswith(b"PK\x03\x04"):
                records = _inspect_samples(file)
            else:
                stream = gzip.GzipFile(fileobj=file) if start.startswith(b"\x1f\x8b") else file
                records = _text_records(stream, on_progress)
            for record in records:
                line = record.line
                yield record
                on_progress()
    except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile, ZstdError):
        yield Unreadable(line + 1, "the compressed data is cut or damaged from here on; copy the file again")
    except OSError as error:
        yield Unreadable(line + 1, f"the file cannot be read ({error.strerror}); check the path and its permissions")


def _parquet_records(path: Path) -> Iterator[Record | Unreadable]:
    number = 0
    try:
        for number, row in enumerate(parquet.parquet_rows(path), 1):
            yield Record(number, row)
    except parquet.ParquetError as error:
        yield Unreadable(number + 1, str(error))


def _inspect_samples(file: IO[bytes]) -> Iterator[Record | Unreadable]:
    """An `.eval` log is a zip archive. A sample's number counts as its line."""
    try:
        with zipfile.ZipFile(file) as archive:
            # A sample that was tried again is there twice, and its name stands for the later one.
            names = dict.fromkeys(name for name in archive.namelist() if re.fullmatch(r"samples/.*\.json", name))
            if not names:
                yield Unreadable(1, "the zip archive has no samples of Inspect; unpack it, and give the logs in it")
            for number, name in enumerate(names, 1):
                with archive.open(name) as member:
                    content = member.read(MAX_RECORD_BYTES + 1)
                yield from (record._replace(line=number) for record in _document_records(content))
    except (RuntimeError, ValueError) as error:  # It is encrypted, or uses a feature that Python lacks.
        raise zipfile.BadZipFile from error


def _text_records(stream: BufferedIOBase, on_progress: Callable[[], None]) -> Iterator[Record | Unreadable]:
    lines = _filled_lines(stream, on_progress)
    head = dict(islice(lines, 2))
    number, first = next(iter(head.items()), (1, b""))
    if not first:
        yield Unreadable(1, "the file is empty; give a log that has at least one episode")
    elif first.startswith(b"version https://git-lfs"):
        yield Unreadable(number, "the file is a Git LFS pointer and not the log itself; fetch it with `git lfs pull`")
    elif b"\0" in first[:1024]:
        yield Unreadable(number, _NOT_TEXT)
    elif _is_document(*head.values()):
        start = b"".join(head.get(number, b"\n") for number in range(1, max(head) + 1))
        yield from _document_records(start + stream.read(max(0, MAX_RECORD_BYTES + 1 - len(start))))
    else:
        for number, line in chain(head.items(), lines):
            if len(line) > MAX_RECORD_BYTES:
                problem = f"the line is over {_LIMIT}, so reading stops here; write one episode on each line"
                yield Unreadable(number, problem)
                return
            yield from _parse(line, number, "the line")


def _filled_lines(stream: BufferedIOBase, on_progress: Callable[[], None]) -> Iterator[tuple[int, bytes]]:
    """Yield numbered lines. They end at a line feed only, since JSON may hold Unicode's other line breaks unescaped."""
    for number, line in enumerate(iter(partial(stream.readline, MAX_RECORD_BYTES + 1), b""), 1):
        if (line := line.removeprefix(codecs.BOM_UTF8)).strip():
            yield number, line
        else:
            on_progress()


def _is_document(first: bytes, second: bytes = b"") -> bool:
    """Whether the first two lines of a file start a JSON value that is spread over lines, and not JSONL."""
    if not first.lstrip().startswith((b"{", b"[")) or not second:
        return False
    # A first line that ends where a value must follow is far more likely indented JSON than damaged JSONL.
    if first.rstrip().endswith((b"{", b"[", b",")):
        return True
    return not second.startswith(b"{") and any(isinstance(found, Unreadable) for found in _parse(first, 1, ""))


def _document_records(content: bytes) -> Iterator[Record | Unreadable]:
    if len(content) > MAX_RECORD_BYTES:
        yield Unreadable(1, f"the JSON document is over {_LIMIT}; write it as JSONL, with one episode on each line")
    else:
        yield from _parse(content, 1, "the document")


def _parse(content: bytes, line: int, subject: str) -> Iterator[Record | Unreadable]:
    """Yield the JSON values in `content`, which starts on `line`."""
    if content.count(b'{"') > MAX_RECORD_OBJECTS and not content.lstrip().startswith(b"["):
        yield Unreadable(line, f"{subject} has over {MAX_RECORD_OBJECTS:,} objects; write one episode on each line")
        return
    first_line, counted_to = line, 0
    try:
        text = content.decode().rstrip()
        for start, value in _values(text):
            line += text.count("\n", counted_to, start)
            counted_to = start
            yield Record(line, value)
    except UnicodeDecodeError as error:
        is_cut = error.end == len(content)
        yield Unreadable(line + content.count(b"\n", 0, error.start), _is_cut(subject) if is_cut else _NOT_TEXT)
    except json.JSONDecodeError as error:
        # A cut leaves a string open, or ends the text within a word such as `false` or an escape such as `\\u00e9`.
        is_cut = error.msg.startswith("Unterminated") or bool(error.pos and _CUT_TOKEN.fullmatch(text, error.pos))
        problem = f"{subject} is not valid JSON at column {error.colno} ({error.msg}); correct or remove it"
        yield Unreadable(first_line + error.lineno - 1, _is_cut(subject) if is_cut else problem)
    except (RecursionError, ValueError):
        yield Unreadable(line, f"{subject} nests too deeply or has a number with thousands of digits; remove it")


def _is_cut(subject: str) -> str:
    return f"{subject} is cut short, as happens when its writer crashes or is still at work; complete or remove it"


def _values(text: str) -> Iterator[tuple[int, Any]]:
    """Yield the values that follow each other in `text`, each with its offset.

    An array stands for its items, unless it is a conversation. That becomes one object with the key `messages`.
    """
    end = _skip_space(text, 0)
    while (start := end) < len(text):
        if text[start] == "[" and not _is_conversation(text, start):
            end = _skip_space(text, start + 1)
            while not text.startswith("]", end):
                item, item_end = _DECODER.raw_decode(text, end)
                yield end, item
                end = _skip_space(text, item_end)
                end = _skip_space(text, end + text.startswith(",", end))
            end += 1
        else:
            value, end = _DECODER.raw_decode(text, start)
            yield start, {"messages": value} if isinstance(value, list) else value
        end = _skip_space(text, end)


def _is_conversation(text: str, array_start: int) -> bool:
    start = _skip_space(text, array_start + 1)
    return text.startswith("{", start) and "role" in _DECODER.raw_decode(text, start)[0]


def _skip_space(text: str, start: int) -> int:
    found = _NOT_SPACE.search(text, start)
    return found.start() if found else len(text)
