"""Numbers with units, as people write them in options and thresholds."""

import math
import re
from typing import Literal

Unit = Literal["ms", "s", "bytes", "ratio", "percent", "number"]

_FACTORS: dict[Unit, dict[str, float]] = {
    "ms": {"": 1, "us": 1e-3, "ms": 1, "s": 1e3, "m": 6e4, "min": 6e4, "h": 3.6e6},
    "s": {"": 1, "ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600},
    "bytes": {"": 1, "b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "tb": 1e12, "kib": 2**10, "mib": 2**20, "gib": 2**30},
    "ratio": {"": 1, "%": 0.01},
    "percent": {"": 1, "%": 1},
    "number": {"": 1},
}
_EXAMPLES: dict[Unit, str] = {
    "ms": "a time such as 500ms or 2s",
    "s": "a time such as 500ms or 2s",
    "bytes": "a size such as 512MB or 4GiB",
    "ratio": "a share such as 1% or 0.01",
    "percent": "a percentage such as 150%",
    "number": "a plain number such as 100 or 0.5",
}
_QUANTITY = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*([a-z%]*)", re.ASCII)


def parse_quantity(text: str, unit: Unit) -> float:
    """Return the value of `text` in `unit`, which a bare number already has. Raises ValueError with an example."""
    match = _QUANTITY.fullmatch(text.strip().lower())
    factor = _FACTORS[unit].get(match[2]) if match else None
    if match is None or factor is None or not math.isfinite(float(match[1]) * factor):
        raise ValueError(f"{text.strip()!r} is not {_EXAMPLES[unit]}")
    return float(match[1]) * factor
