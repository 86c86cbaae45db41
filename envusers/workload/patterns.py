"""Builds text that matches a regular expression. The text is never tested, since matching can take exponential time."""

import random
import re
import string
from collections.abc import Callable
from functools import lru_cache

_ATOM = re.compile(r"\[\^?(?:\\.|[^\]\\])+\]|\\x\w\w|\\u\w{4}|\\.|.", re.DOTALL)
_GROUP = re.compile(r"\((?:\?:|\?P?<\w+>|(?!\?))")
_REPEAT = re.compile(r"(?:([*+?])|\{(\d+)(,(\d*))?\})\??")


class UnsupportedPattern(Exception):
    """The pattern uses syntax that text cannot be built for, such as a look-ahead."""


def text_matching(pattern: str, extra: int, rng: random.Random, spend: Callable[[int], None]) -> str:
    """Open-ended repeats get ``extra`` more than their minimum. ``spend`` is told the work done, and may raise."""
    return _Builder(pattern, rng, spend).group(0, extra)[0]


class _Builder:
    def __init__(self, pattern: str, rng: random.Random, spend: Callable[[int], None]) -> None:
        self._pattern = pattern
        self._rng = rng
        self._spend = spend

    def group(self, at: int, extra: int) -> tuple[str, int]:
        """Return text for the group that starts at ``at``, and where that group ends."""
        alternatives = [""]
        while at < len(self._pattern) and self._pattern[at] != ")":
            start = at
            piece, at = self._atom(start, extra)
            if self._pattern[start] == "|":
                alternatives.append("")
                continue
            count = 1
            if repeat := _REPEAT.match(self._pattern, at):
                at = repeat.end()
                fewest = int(repeat[2] or repeat[1] == "+")
                most = 1 if repeat[1] == "?" else int(repeat[4] or fewest + extra) if repeat[1] or repeat[3] else fewest
                count = self._rng.randint(0, 1) if repeat[1] == "?" else min(most, fewest + extra)
            pieces = [piece, *(self._atom(start, min(extra, 2))[0] for _ in range(count - 1))]
            alternatives[-1] += "".join(pieces[:count])
        return self._rng.choice(alternatives), at + 1

    def _atom(self, at: int, extra: int) -> tuple[str, int]:
        self._spend(1)
        if group := _GROUP.match(self._pattern, at):
            return self.group(group.end(), extra)
        atom = next(_ATOM.finditer(self._pattern, at))[0]
        self._spend(len(atom) // 8)
        if atom in ("^", "$", "|", r"\A", r"\Z", r"\z", r"\b"):
            return "", at + len(atom)
        return self._rng.choice(_characters(atom)), at + len(atom)


@lru_cache(maxsize=256)
def _characters(atom: str) -> list[str]:
    """Return characters that one atom of a regular expression matches: letters and digits where it can."""
    try:
        matches = re.compile(atom).fullmatch
    except re.error:
        raise UnsupportedPattern(f"patterns with {atom!r} in this place are not supported") from None
    for candidates in (string.ascii_letters + string.digits, string.printable + atom):
        if found := [character for character in candidates if matches(character)]:
            return found
    raise UnsupportedPattern(f"no character was found for {atom!r}")
