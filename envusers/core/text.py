"""Text from servers and users, made safe to print and store; and figures, made easy to read."""

import re
import reprlib
from collections.abc import Sequence

from envusers.core.secrets import hide
from envusers.core.units import Unit

_UNPRINTABLE = re.compile(r"[\x00-\x20\x7f-\x9f\u2028\u2029\ud800-\udfff]+")
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 4000
_SHORT.maxdict = 12


def one_line(value: object, limit: int = 300, secrets: Sequence[str] = ()) -> str:
    """`value` as one bounded line, with no control characters and none of `secrets`."""
    if isinstance(value, bytes | bytearray):
        value = value[:20_000].decode(errors="replace")
    text = value[:20_000] if isinstance(value, str) else _SHORT.repr(value)
    text = _UNPRINTABLE.sub(" ", hide(text, secrets)).strip()
    return text if len(text) <= limit else text[: limit - 3] + "..."


def as_label(value: object, secrets: Sequence[str] = (), limit: int = 80) -> str:
    """`value` as the name of a row."""
    return as_cell(one_line(value, limit, secrets))


def as_cell(text: str) -> str:
    """`text` such that a spreadsheet shows it, and never runs it as a formula."""
    return "'" + text if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def duration(ms: float | None) -> str:
    if ms is None:
        return "-"
    if abs(ms) >= 999.5:
        return f"{ms / 1000:,.2f} s" if abs(ms) < 100_000 else f"{ms / 1000:,.0f} s"
    return f"{ms:.3g} ms" if abs(ms) >= 0.001 else "0 ms"


def size(count: float | None) -> str:
    """Bytes in decimal units."""
    if count is None:
        return "-"
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(count) >= factor * 0.9995:
            return f"{count / factor:.3g} {unit}"
    return f"{count:.0f} B"


def counted(count: int, noun: str) -> str:
    """As in "1 episode" and "2,000 episodes"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def amount(value: float | None, unit: Unit) -> str:
    """`value` with its unit, or a dash if it was not measured."""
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
    """As in "a, b and c"."""
    return f"{', '.join(words[:-1])} {joint} {words[-1]}" if len(words) > 1 else words[0]
