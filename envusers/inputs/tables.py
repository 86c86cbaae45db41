"""Turns CSV text, as editors and spreadsheets save it, into named columns of typed values.

What can be read in two ways is refused with a DataError that names the line, the value and the fix.
"""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import dropwhile, filterfalse, islice
from typing import NamedTuple

from envusers.core.secrets import WITHHELD, may_hold_a_secret

MAX_ROWS = 1_000_000

_HEAD_ROWS = 50  # The delimiter and the header are chosen from this many filled rows.
_BATCH_ROWS = 200  # A batch of rows in which every cell is filled is added to the columns in one step.
_DELIMITERS = "\t;,|"
_NO_DELIMITER = "\x1f"
_SEP_LINE = re.compile(r'\A"?sep=(.)"?[,;\t ]*(?=[\r\n])', re.IGNORECASE)
_NAME = re.compile(r"(?![\d+-]*[\d{\[])(?=.*[^\W\d_])[^,;\t|\r\n]{0,79}[^,;\t|\r\n:]")
_PLAIN_KEY = re.compile(r"[a-z_][\w.-]*")
_PADDED_ID = re.compile(r"0[0-9]+")
_ORNAMENTS = re.compile(r"[$%\u00a3\u00a5\u20ac\u20b9\s]")
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?|average:?|mean:?", re.IGNORECASE)
_NOT_A_NUMBER = re.compile(r"[+-]?(nan|inf|infinity)|n/?a|null|none|-|#[a-z/0]+[!?]?", re.IGNORECASE)


def _number_syntax(mark: str, grouping: str) -> re.Pattern[str]:
    # A leading zero marks an id, a plus before many digits a phone number, and four groups an IP address.
    whole = rf"0|[1-9]\d*|[1-9]\d?\d?(?:[{grouping}'\u2019 \u00a0\u202f]\d\d\d){{1,2}}"
    return re.compile(
        rf"(?P<sign>[-\u2212]|\+(?![\d ]{{7}}))?(?=[{mark}]?\d)(?P<whole>{whole})?"
        rf"(?P<rest>(?:[{mark}]\d+)?(?:[eE][+-]?\d+)?)",
        re.ASCII,
    )


_POINT_NUMBER, _COMMA_NUMBER = _number_syntax(".", ","), _number_syntax(",", ".")
_ANY_NUMBER = re.compile(re.sub(r"\?P<\w+>", "?:", f"{_POINT_NUMBER.pattern}|{_COMMA_NUMBER.pattern}"), re.ASCII)
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,14}")
_PLAIN_DECIMAL = re.compile(r"-?(?:0|[1-9][0-9]{0,14})\.[0-9]+")


class DataError(Exception):
    """A mistake in a file's content. The code that catches it adds the file's name to the message."""


class CsvCell(NamedTuple):
    """A filled cell, without padding, and the line on which its row starts."""

    line: int
    text: str

    def error(self, problem: str) -> DataError:
        """Return the error to raise about this cell."""
        return DataError(f"line {self.line}: {shorten(self.text)!r} {problem}")


@dataclass
class Column:
    """The filled cells of a column. A file can have millions, so each `CsvCell` is made only when it is asked for."""

    lines: list[int] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.texts)

    def __iter__(self) -> Iterator[CsvCell]:
        return map(CsvCell, self.lines, self.texts)

    def __getitem__(self, index: int) -> CsvCell:
        return CsvCell(self.lines[index], self.texts[index])

    def append(self, line: int, text: str) -> None:
        self.lines.append(line)
        self.texts.append(text)


@dataclass(frozen=True)
class CsvTable:
    """The filled cells of each column. A single column of numbers may lack a header, and is then named ""."""

    columns: dict[str, Column]
    delimiter: str


class _Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return list(filter(None, self.cells))

    @property
    def could_be_header(self) -> bool:
        return all(_NAME.fullmatch(cell) for cell in self.filled)


def shorten(text: str) -> str:
    """Cut ``text`` to a length that suits a one-line message. Text that may hold a secret is not quoted at all."""
    if may_hold_a_secret(text[:1000]):
        return WITHHELD
    return text if len(text) <= 60 else f"{text[:57]}..."


def read_table(text: str) -> CsvTable:
    """Find the delimiter and the header, and return the columns. Names become keys: ``Task Idx`` is ``task_idx``."""
    declared = _SEP_LINE.match(text)
    text = text[declared.end() :] if declared else text
    delimiter = declared[1] if declared else _choose_delimiter(text)
    head = list(islice(_rows(text, delimiter), _HEAD_ROWS))
    if not head:
        raise DataError("it is empty; add at least one row")
    header = _find_header(head)
    names = [_key(cell) for cell in header.cells]
    columns: dict[str, Column] = {}
    for cell, name in zip(header.cells, names, strict=True):
        if name in columns:
            raise CsvCell(header.line, cell).error(f"is a second column named {name!r}; rename or delete one")
        if name:
            columns[name] = Column()

    rows, count = dropwhile(lambda row: row.line <= header.line, _rows(text, delimiter)), 0
    while batch := list(islice(rows, _BATCH_ROWS)):
        if (count := count + len(batch)) > MAX_ROWS:
            raise DataError(f"it has more than {MAX_ROWS:,} rows; keep a sample of them")
        lines, cells = zip(*batch, strict=True)
        is_regular = set(map(len, cells)) == {len(columns)} == {len(names)} and all(map(all, cells))
        if is_regular and header.cells not in cells:
            for column, texts in zip(columns.values(), zip(*cells, strict=True), strict=True):
                column.lines += lines
                column.texts += texts
            continue
        for row in batch:
            # Files that are joined end to end repeat their header.
            if row.filled != header.filled or len(columns) < 2:
                _add_row(row, names, columns, delimiter)
    if not any(columns.values()):
        raise DataError(f"line {header.line} was read as the header, and no rows follow it; add at least one")
    _refuse_total_row(columns)
    return CsvTable(columns, delimiter)


def _add_row(row: _Row, names: list[str], columns: dict[str, Column], delimiter: str) -> None:
    if len(row.cells) == 1 < len(columns):
        raise CsvCell(row.line, row.cells[0]).error(
            f"is one value, but there are {len(columns)} columns; delete the line, or separate with {delimiter!r}"
        )
    for index, cell in enumerate(row.cells):
        if not cell:
            continue
        if index < len(names) and names[index]:
            columns[names[index]].append(row.line, cell)
        elif columns.keys() <= {""} and len(row.filled) == 1:
            columns.setdefault("", Column()).append(row.line, cell)
        else:
            raise CsvCell(row.line, cell).error(
                f"is in column {index + 1}, which has no name; "
                f"name it in the header, or put quotes around a value that contains {delimiter!r}"
            )


def _refuse_total_row(columns: dict[str, Column]) -> None:
    """Raise if the last row is a spreadsheet's summary: a label such as Total, then nothing but numbers."""
    last_line = max(cells[-1].line for cells in columns.values() if cells)
    label, *figures = (cells[-1] for cells in columns.values() if cells and cells[-1].line == last_line)
    # In lower case it is more likely a value, such as the name of an operation.
    summary = _TOTAL.fullmatch(label.text) and not label.text.islower()
    if summary and figures and all(is_number(cell.text) for cell in figures):
        raise label.error("looks like a row of totals; delete it, or move it up if it is data")


def _rows(text: str, delimiter: str) -> Iterator[_Row]:
    """Yield the rows that are neither empty nor comments."""
    line = 1
    try:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
        for cells in reader:
            row = _Row(line, list(map(str.strip, cells)))
            if any(row.cells) and not row.cells[0].startswith("# "):
                yield row
            line = reader.line_num + 1
    except (csv.Error, ValueError) as error:
        raise DataError(
            f"line {line} is not valid CSV ({error}); close every quote, and double the quotes inside a quoted value"
        ) from None


def _choose_delimiter(text: str) -> str:
    """Return the delimiter under which the most rows line up with a header."""
    start = text[: 2**20]
    scores = {}
    padding = _NO_DELIMITER
    for delimiter in _DELIMITERS:
        head: list[_Row] = []
        with suppress(DataError):
            head.extend(islice(_rows(start, delimiter), _HEAD_ROWS))
        for index, row in enumerate(head):
            if len(row.filled) > 1 and row.could_be_header:
                below = head[index + 1 :]
                lined_up = sum(len(other.cells) > 1 for other in below)
                if lined_up * 2 >= len(below) and (below or index == 0):
                    scores[delimiter] = (lined_up, len(row.filled))
                    break
        if any(len(row.cells) > 1 for row in head) and all(len(row.filled) == 1 for row in head):
            padding = delimiter
    # With one column, a comma is part of the value, unless it only stands between empty cells.
    return max(scores, key=scores.__getitem__, default=padding)


def _find_header(head: list[_Row]) -> _Row:
    """Return the header, below any title. For a bare list of numbers, that is an empty row before the first."""
    width = min(2, max(len(row.filled) for row in head))
    for index, row in enumerate(head):
        below = head[index + 1 :]
        if width == 1 and _starts_like_number(row.filled[0]):
            return _Row(row.line - 1, [])
        if len(row.filled) < width or not row.could_be_header or _is_title(row, below):
            continue
        for above in head[:index]:
            adjacent = above.line == row.line - 1
            could_be_header = len(above.filled) >= len(row.filled) > 1 or all(map(_PLAIN_KEY.fullmatch, above.filled))
            if adjacent and could_be_header and not _heads_numbers(row, below):
                raise CsvCell(above.line, " ".join(above.filled)).error(
                    "may be a title or the header; delete a title, or give every column a plain name"
                )
        return row
    raise CsvCell(head[0].line, " ".join(head[0].filled)).error(
        "is not a header; start with a line of column names, as in scenario,task_idx"
    )


def _is_title(row: _Row, below: list[_Row]) -> bool:
    """Whether this row is a title, because a row below it looks more like the header."""
    if all(map(_PLAIN_KEY.fullmatch, row.filled)):
        return False
    for index, other in enumerate(below[:5]):
        if not other.could_be_header or len(other.filled) < len(row.filled):
            continue
        rest = below[index + 1 :]
        set_apart = other.line - row.line > index + 1 and bool(rest) and rest[0].line == other.line + 1
        prose = any(" " in cell for cell in row.filled) and not any(" " in cell for cell in other.filled)
        if not _heads_numbers(other, rest):
            return set_apart and prose and index == 0
        if set_apart or len(row.filled) == 1 or len(row.filled) < len(other.filled):
            return True
        raise CsvCell(other.line, " ".join(other.filled)).error(
            "looks like a second header; delete any title above it, or put numbers in its columns of numbers"
        )
    return False


def _heads_numbers(row: _Row, below: list[_Row]) -> bool:
    """Whether some cell of ``row`` has numbers below it, and nothing else."""
    for index, name in enumerate(row.cells):
        column = [other.cells[index] for other in below if index < len(other.cells) and other.cells[index]]
        if name and column and not _NOT_A_NUMBER.fullmatch(name) and all(map(is_number, column)):
            return True
    return False


def _starts_like_number(text: str) -> bool:
    return re.fullmatch(r"[+-]?[\d.,]+\s*\w{0,3}", text) is not None or is_number(text)


def _key(name: str) -> str:
    """Spell a column's name as a server expects it. One word that starts in lower case is taken as deliberate."""
    if not name or _PLAIN_KEY.fullmatch(name):
        return name
    return "_".join(re.findall(r"[\w.]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def is_number(text: str) -> bool:
    """Whether ``text`` is a number with either decimal mark. An id such as ``007`` is not."""
    return _ANY_NUMBER.fullmatch(text) is not None


def first_non_number(cells: Column) -> CsvCell | None:
    """The first cell that keeps a column from being numbers, if it was perhaps meant as numbers."""
    # No cell holds a NUL, and one pass over the joined column is much quicker than one for each cell.
    bare = _ORNAMENTS.sub("", unicodedata.normalize("NFKC", "\0".join(cells.texts))).split("\0")
    if not any(map(_ANY_NUMBER.fullmatch, bare)) or any(map(_PADDED_ID.fullmatch, cells.texts)):
        return None
    return next((cell for cell in cells if not is_number(cell.text)), None)


def read_numbers(cells: Column, delimiter: str) -> list[int | float] | None:
    """Return a column as numbers, or None if it holds text. The column as a whole settles its decimal mark."""
    if all(map(_PLAIN_INTEGER.fullmatch, cells.texts)):
        return list(map(int, cells.texts))
    if others := list(filterfalse(_ANY_NUMBER.fullmatch, cells.texts)):
        # Without this check, one typo would silently turn the whole column into text.
        gaps = len(others) < len(cells) and all(map(_NOT_A_NUMBER.fullmatch, others))
        typos = len(others) * 4 <= len(cells) and not any(map(_PADDED_ID.fullmatch, others))
        if gaps or typos:
            raise cells[cells.texts.index(others[0])].error(
                "is in a column of numbers; write a number or leave the cell empty, or use JSON to mix in text"
            )
        return None
    with_point = _numbers(cells, _POINT_NUMBER)
    # Commas and semicolons are the signs of a locale that writes 1,5 and 1.000.
    if delimiter == ";" or None in with_point or any("," in text for text in cells.texts):
        with_comma = _numbers(cells, _COMMA_NUMBER)
        if None in with_point and None in with_comma:
            odd = cells[max(with_point.index(None), with_comma.index(None))]
            raise odd.error("has another decimal mark than the numbers above it; use the same one throughout")
        if None in with_point:
            with_point = with_comma
        elif None not in with_comma:
            for cell, one, other in zip(cells, with_point, with_comma, strict=True):
                if one is not None and other is not None and one != other:
                    small, large = sorted((one, other))
                    raise cell.error(f"may mean {small} or {large}; write it as {small:.4f} or as {large}")
    numbers = [number for number in with_point if number is not None]
    # Spreadsheets and pandas write an index as 3.0, which a server cannot use as one.
    if all(number % 1 == 0 and abs(number) < 2**53 for number in numbers):
        return [int(number) for number in numbers]
    return numbers


def _numbers(cells: Column, syntax: re.Pattern[str]) -> list[int | float | None]:
    if syntax is _POINT_NUMBER and all(map(_PLAIN_DECIMAL.fullmatch, cells.texts)):
        return list(map(float, cells.texts))
    return [_number(cell, syntax) for cell in cells]


def _number(cell: CsvCell, syntax: re.Pattern[str]) -> int | float | None:
    match = syntax.fullmatch(cell.text)
    if not match:
        return None
    digits = re.sub(r"\D", "", match["whole"] or "0") + match["rest"].replace(",", ".")
    if float(digits) >= (float("inf") if match["rest"] else 2**64):
        raise cell.error("is too large a number; if it is an id, give it as a string in a JSON file")
    number = float(digits) if match["rest"] else int(digits)
    return -number if match["sign"] in ("-", "\u2212") else number
