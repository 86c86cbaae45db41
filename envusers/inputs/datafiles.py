"""Reads the data that users provide: rows for ``--reset-data`` and ``--action``, and measured think times."""

import json
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import orjson

from envusers.core.errors import SetupError
from envusers.core.secrets import WITHHELD, may_hold_a_secret
from envusers.inputs.tables import (
    MAX_ROWS,
    Column,
    CsvCell,
    CsvTable,
    DataError,
    first_non_number,
    is_number,
    read_numbers,
    read_table,
    shorten,
)
from envusers.workload import think
from envusers.workload.think import MAX_THINK_S

MAX_FILE_BYTES = 64 * 2**20
MAX_DEPTH = 64
"""How deep JSON may nest. Encoders give up somewhat deeper, and a row is sent inside an envelope."""

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(r"\s*[\[{]")
_NOT_SPACE = re.compile(r"\S")
_SURROGATE = re.compile("[\ud800-\udfff]")
_BOOLEANS = {"true": True, "false": False}
_TIME_WITH_UNIT = re.compile(r"(.*\d)\s*(ms|s)", re.IGNORECASE)
_MILLISECONDS = re.compile(r"(?:^|_|think|time|duration|latency)(?:ms|msecs?|millis|milliseconds?)$")
_OTHER_UNIT = re.compile(r"(?:^|_)([un\u00b5\u03bc]s|(?:micro|nano)seconds|minutes?|mins|hours?)$")
# The patterns are in order of preference, because a trace may have both think_s and the server's latency.
_TIME_HEADERS = (
    re.compile(r"think"),
    re.compile(r"duration|latency|elapsed|wait|delay"),
    re.compile(r"(?:^|_)(?:s|secs?|seconds|ms|milliseconds)$"),
)


def read_rows(
    text_or_path: str, option: str, *, allow_file: bool = True, note: Callable[[str], object] = str
) -> list[dict[str, Any]]:
    """Return the rows of inline JSON, or of a JSON, JSONL, CSV or TSV file. There is at least one.

    Every value can be sent as JSON or MessagePack. Raises SetupError, with ``option`` named as the source.
    ``note`` is given a sentence for each column that looks like numbers and is read as text.
    """
    inline = _JSON_START.match(text_or_path.lstrip("'")) and not (allow_file and os.path.isfile(text_or_path))
    if not (inline or allow_file):
        raise SetupError(f"{option} must be JSON here: a file can be named only on the command line")
    # Inline JSON is not quoted back, since it may hold a key.
    with _naming_source(option, None if inline else text_or_path):
        text = text_or_path if inline else _read_text(text_or_path)
        if not inline and not _is_json(text_or_path, text):
            return _table_rows(read_table(text), lambda doubt: note(f"{option}: {doubt}"))
        rows = _json_items(text)
        for number, row in enumerate(rows, 1):
            if not isinstance(row, dict):
                raise DataError(f'row {number} is {_show(row)}; each row must be an object, as in {{"task_idx": 0}}')
            _check_sendable(row, f"row {number}")
        return rows


def read_think_times(path: str) -> list[float]:
    """Return the seconds in a file of one number a line, a JSON array, or a CSV column. There is at least one.

    Of several columns, the one with a header such as ``think_s`` is read, or else the only one with numbers. A header
    that ends in ``ms`` means milliseconds. Raises SetupError.
    """
    with _naming_source("--think", path):
        text = _read_text(path)
        if not _is_json(path, text):
            return _table_times(read_table(text))
        times = _json_items(text)
        for number, time in enumerate(times, 1):
            if type(time) not in (int, float) or not 0 <= time <= MAX_THINK_S:
                raise DataError(
                    f"item {number} is {_show(time)}; list seconds from 0 to {MAX_THINK_S:,.0f}, as in [0.8, 2.5]"
                )
        return [float(time) for time in times]


@contextmanager
def _naming_source(option: str, source: str | None) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        # Text such as api_key=... is taken for a path.
        source = WITHHELD if source and may_hold_a_secret(source) else source
        raise SetupError(f"{option}{'' if source is None else f' {source!r}'}: {error}") from None


def _read_text(path: str) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise DataError(f"cannot read the file ({cause}); check the path") from None
    if len(content) > MAX_FILE_BYTES:
        raise DataError(f"the file is over {MAX_FILE_BYTES // 2**20} MiB; keep a sample of its rows")
    not_text = DataError("the file is not UTF-8 text; save it as UTF-8 (in a spreadsheet, as UTF-8 CSV)")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise not_text from None
    if "\0" in text:
        raise not_text
    return text


def _is_json(path: str, text: str) -> bool:
    return path.lower().endswith(_JSON_SUFFIXES) or _JSON_START.match(text) is not None


def _json_items(text: str) -> list[Any]:
    """Return the items of a JSON array, or the documents that follow each other in ``text``."""
    items: list[Any] = []
    end = 0
    while start := _NOT_SPACE.search(text, end):
        try:
            document, end = _decode(text, start.start())
        except json.JSONDecodeError as error:
            near = shorten(text[error.pos : error.pos + 80].partition("\n")[0].strip())
            # The mistake may lie inside a secret, whose name then comes before it.
            if near and may_hold_a_secret(text[max(0, error.pos - 1000) : error.pos + 80]):
                near = WITHHELD
            raise DataError(
                f"line {error.lineno}, column {error.colno}: not valid JSON at {repr(near) if near else 'the end'} "
                f"({error.msg}); JSON needs double quotes around names and text, and has no comments or trailing commas"
            ) from None
        items.extend(document if isinstance(document, list) else [document])
        if len(items) > MAX_ROWS:
            raise DataError(f"it has more than {MAX_ROWS:,} rows; keep a sample of them")
    if not items:
        raise DataError("it is empty; add at least one row")
    return items


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    document = dict(pairs)
    if len(document) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise DataError(f"an object has the key {shorten(key)!r} twice; keep one")
    return document


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def _decode(text: str, start: int) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, start)
    except RecursionError:
        raise DataError(f"it nests deeper than {MAX_DEPTH} levels; flatten it") from None
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise DataError("a number has thousands of digits; put it in quotes to send it as text") from None


def _check_sendable(value: Any, where: str) -> None:
    """Raise DataError if the value cannot be sent as JSON.

    A shallow value that orjson writes without a null needs no closer check, because orjson refuses large integers
    and broken Unicode, and writes NaN as null.
    """
    with suppress(TypeError):
        text = orjson.dumps(value)
        if b"null" not in text and text.count(b"{") + text.count(b"[") <= MAX_DEPTH:
            return
    _check_each_part(value, where)


def _check_each_part(value: Any, where: str, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise DataError(f"{where} nests deeper than {MAX_DEPTH} levels; flatten it")
    if isinstance(value, dict | list):
        for inner in (*value, *value.values()) if isinstance(value, dict) else value:
            _check_each_part(inner, where, depth + 1)
    elif isinstance(value, float) and not math.isfinite(value):
        raise DataError(f"{where} holds {_show(value)}, which JSON cannot carry; write a finite number or null")
    elif isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise DataError(f"{where} holds {_show(value)}, which is over 64 bits; give it as a string in JSON")
    elif isinstance(value, str) and _SURROGATE.search(value):
        raise DataError(f"{where} holds {_show(value)}, which is not valid Unicode; remove the broken character")


def _show(value: Any) -> str:
    return (
        "an array"
        if isinstance(value, list)
        else "an object"
        if isinstance(value, dict)
        else shorten(json.dumps(value))
    )


def _table_rows(table: CsvTable, note: Callable[[str], object]) -> list[dict[str, Any]]:
    if "" in table.columns:
        raise table.columns[""][0].error("has no header above it; start with a line of column names, such as task_idx")
    typed = {}
    for name, cells in table.columns.items():
        values = typed[name] = _typed(cells, table.delimiter)
        if values and isinstance(values[0], str) and (non_number := first_non_number(cells)):
            note(f"the column {name!r} is sent as text, because line {non_number.line} has no plain number in it.")
    first, *others = table.columns.values()
    if all(column.lines == first.lines for column in others):
        return [dict(zip(typed, values, strict=False)) for values in zip(*typed.values(), strict=True)]
    rows: dict[int, dict[str, Any]] = defaultdict(dict)
    for name, cells in table.columns.items():
        for line, value in zip(cells.lines, typed[name], strict=True):
            rows[line][name] = value
    return [rows[line] for line in sorted(rows)]


def _typed(cells: Column, delimiter: str) -> list[Any]:
    """Return a column's values, as text unless every cell is of one other type."""
    if all(text.lower() in _BOOLEANS for text in cells.texts):
        return [_BOOLEANS[text.lower()] for text in cells.texts]
    if all(map(_JSON_START.match, cells.texts)):
        values = [_json_cell(cell) for cell in cells]
        if None not in values:
            for line, value in zip(cells.lines, values, strict=True):
                _check_sendable(value, f"line {line}")
            return values
        # Text may start with a bracket, as in "[urgent] call back"; a broken object is a mistake.
        broken = cells[values.index(None)]
        if any(value is not None for value in values) or re.match(r"""[\[{]\s*['"\u201c]""", broken.text):
            raise broken.error("is not valid JSON; use double quotes in it, doubled, and quotes around the whole cell")
    if (numbers := read_numbers(cells, delimiter)) is None:
        return cells.texts
    _check_sendable(lowest := min(numbers), f"line {cells.lines[numbers.index(lowest)]}")
    return numbers


def _json_cell(cell: CsvCell) -> Any:
    """Return the object or array in a cell, or None if it is not JSON."""
    try:
        value, end = _decode(cell.text, 0)
    except json.JSONDecodeError:
        return None
    except DataError as error:
        raise DataError(f"line {cell.line}: {error}") from None
    return value if end == len(cell.text) else None


def _table_times(table: CsvTable) -> list[float]:
    name = _time_column(table)
    header = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    if unit := _OTHER_UNIT.search(header):
        raise DataError(f"the column {name!r} is in {unit[1]}; convert it to seconds and name it think_s")
    cells, units = zip(*map(_split_unit, table.columns[name]), strict=True)
    for cell in cells:
        if not is_number(cell.text):
            raise cell.error("is not a time; write seconds, as in 2.5, or delete the line")
    column_unit = "ms" if _MILLISECONDS.search(header) else "s"
    numbers = read_numbers(Column(table.columns[name].lines, [cell.text for cell in cells]), table.delimiter)
    times = []
    for cell, cell_unit, number in zip(cells, units, numbers or (), strict=True):
        times.append(number / (1000 if (cell_unit or column_unit) == "ms" else 1))
        if not 0 <= times[-1] <= MAX_THINK_S:
            raise cell.error(f"is not from 0 to {MAX_THINK_S:,.0f} s; for milliseconds, name the column think_ms")
    return times


def _split_unit(cell: CsvCell) -> tuple[CsvCell, str | None]:
    match = _TIME_WITH_UNIT.fullmatch(cell.text)
    return (CsvCell(cell.line, match[1]), match[2].lower()) if match else (cell, None)


def _time_column(table: CsvTable) -> str:
    filled = [name for name, cells in table.columns.items() if cells]
    numeric = [name for name in filled if any(is_number(_split_unit(cell)[0].text) for cell in table.columns[name])]
    evident = ([name for name in numeric if header.search(name.lower())] for header in _TIME_HEADERS)
    empty = [name for name, cells in table.columns.items() if not cells and "think" in name.lower()]
    measured = [name for name in numeric if len(table.columns) == 1 or not _counts_rows(table.columns[name])]
    candidates = next(filter(None, evident), None) or (measured if numeric else filled)
    if len(candidates) != 1 or empty:
        names = shorten(", ".join(table.columns))
        raise DataError(f"cannot tell which of the columns ({names}) has the times; put them in one named think_s")
    return candidates[0]


def _counts_rows(cells: Column) -> bool:
    return any(all(cell.text == str(number) for number, cell in enumerate(cells, first)) for first in (0, 1))


def sampled(times: str | os.PathLike[str] | Sequence[float]) -> think.ThinkTime:
    """Think times drawn from measured ones: a list of seconds, or a file of them, read where this is called.

    Example::

        wait_time = sampled("generation_times.csv")
    """
    return think.sampled(read_think_times(os.fspath(times)) if isinstance(times, str | os.PathLike) else times)
