"""Wraps and aligns text for a terminal or a log."""

import textwrap
from collections.abc import Iterator, Sequence

WIDTH = 120
LABEL_WIDTH = 11


def wrapped(text: str, start: str = "", indent: str = "  ") -> str:
    """Break `text` into lines that fit the console. The first begins with `start`, and the others with `indent`."""
    return textwrap.fill(
        text, WIDTH, initial_indent=start, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def labelled(label: str, text: str) -> str:
    """Put `text` in a column to the right of a label of one or two words."""
    return wrapped(text, label.ljust(LABEL_WIDTH - 1) + " ", " " * LABEL_WIDTH)


def table(rows: Sequence[Sequence[str]], left: int = 1) -> Iterator[str]:
    """Yield the rows as aligned lines. The first `left` columns are aligned to the left, and the rest to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (
            cell.ljust(width) if i < left else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        yield "  ".join(cells).rstrip()
