"""Makes text from servers and users safe to print and store, and formats figures for people to read."""

import re
import reprlib
from collections.abc import Mapping, Sequence

from envusers.core.secrets import scrub
from envusers.core.units import Unit

_UNPRINTABLE = re.compile(r"[\x00-\x20\x7f-\x9f\u2028\u2029\ud800-\udfff]+")
_READ_AT_EACH_END = 20_000
_GAP = " ... "
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 4000
_SHORT.maxdict = 12


def one_line(
    value: object, limit: int = 300, secrets: Sequence[str] = (), values: Mapping[str, str] | None = None
) -> str:
    """Return `value` as one line of at most `limit` characters, without control characters or what `scrub` masks.

    A longer text loses its middle. Its last line is kept, because that is where a traceback names the exception.
    """
    text = value if isinstance(value, str | bytes | bytearray) else _SHORT.repr(value)
    pieces = [text] if len(text) <= 2 * _READ_AT_EACH_END else [text[:_READ_AT_EACH_END], text[-_READ_AT_EACH_END:]]
    text = scrub(_GAP.join(p if isinstance(p, str) else p.decode(errors="replace") for p in pieces), secrets, values)
    whole = _UNPRINTABLE.sub(" ", text).strip()
    if len(whole) <= limit:
        return whole
    last_line = _UNPRINTABLE.sub(" ", text.rstrip().rpartition("\n")[2]).strip()
    if last_line == whole:
        return _without_middle(whole, limit)
    ending = _without_middle(last_line, limit * 2 // 3)
    return whole[: limit - len(_GAP) - len(ending)] + _GAP + ending


def _without_middle(text: str, limit: int) -> str:
    half = max(1, (limit - len(_GAP)) // 2)
    return text if len(text) <= limit else text[:half] + _GAP + text[-half:]


def as_label(value: object, secrets: Sequence[str] = (), limit: int = 80) -> str:
    """Return `value` in a form that is safe as the name of a row in a table or a CSV file."""
    return as_cell(one_line(value, limit, secrets))


def as_cell(text: str) -> str:
    """Put a quote before `text` if a spreadsheet would otherwise run it as a formula."""
    return "'" + text if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def duration(ms: float | None) -> str:
    if ms is None:
        return "-"
    if abs(ms) >= 999.5:
        return f"{ms / 1000:,.2f} s" if abs(ms) < 100_000 else f"{ms / 1000:,.0f} s"
    return f"{ms:.3g} ms" if abs(ms) >= 0.001 else "0 ms"


def elapsed(seconds: float) -> str:
    """Format a long time roughly, such as "45 s", "3 min 20 s" or "2 h 5 min"."""
    if seconds < 9.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 2:
        return f"{round(seconds)} s"
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60:,} h {minutes % 60} min"


def size(count: float | None) -> str:
    """Format a number of bytes in decimal units, such as "1.5 MB"."""
    if count is None:
        return "-"
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(count) >= factor * 0.9995:
            return f"{count / factor:.3g} {unit}"
    return f"{count:.0f} B"


def counted(count: int, noun: str) -> str:
    """Format a count with its noun, such as "1 episode" or "2,000 episodes"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def amount(value: float | None, unit: Unit) -> str:
    """Format `value` with its unit. A value that was not measured is a dash."""
    if value is None:
        return "-"
    match unit:
        case "ms":
            return duration(value)
        case "s":
            return duration(value * 1000)
        case "bytes":
            return size(value)
        case "percent":
            return f"{value:.0f}%"
        case "ratio":
            return f"{value * 100:.4g}%"
    return f"{value:,}" if isinstance(value, int) else f"{value:,.6g}"


def listed(words: Sequence[str], joint: str = "and") -> str:
    """Join words into a list such as "a, b and c"."""
    return f"{', '.join(words[:-1])} {joint} {words[-1]}" if len(words) > 1 else words[0]
