"""Types for argparse that several commands share."""

import argparse
from collections.abc import Callable
from contextlib import suppress

from envusers.core.units import parse_quantity

_DAY_S = 86_400


def whole_number(least: int, most: int = 10**7) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least:,} to {most:,}")
        return int(text)

    return parse


def seconds(least_s: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with suppress(ValueError):
            if least_s <= (value := parse_quantity(text, "s")) <= _DAY_S:
                return value
        raise argparse.ArgumentTypeError(f"{text!r} is not a time from {least_s:g} s to 24 h, as in 0.5 or 2m")

    return parse
