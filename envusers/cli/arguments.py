"""Types for argparse."""

import argparse
from collections.abc import Callable


def whole_number(least: int, most: int = 10**7) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least:,} to {most:,}")
        return int(text)

    return parse
