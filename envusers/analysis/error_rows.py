"""Counts the errors that calls ended with, so that each distinct one is shown once."""

import re
import shlex
from collections.abc import Iterable

from envusers.analysis.blame import RULINGS
from envusers.analysis.error_words import VARYING, wording_of
from envusers.core.results import ErrorRow
from envusers.core.secrets import ANY_MASK
from envusers.core.tally import MAX_NAMES

_SPECIAL = re.compile(r"([\\.^$*+?{}\[\]|()])")
_MOST_WORDINGS = 50
_SHOWN_WORDINGS = 5
_LONGEST_PATTERN = 60
_MORE = "(errors with other words)"
AS_IN_THE_LOG = "(a refusal that the replayed log has too)"

CountedError = tuple[str, str | None, str, str, int, int]
"""The operation, the tool, the key of the ruling, the words, the count, and how many of them a log has too."""


class ErrorRows:
    """Errors whose words differ only in numbers and quoted values share a row, which quotes the first of them."""

    def __init__(self) -> None:
        self._kinds: dict[tuple[str, str | None, str], dict[str, CountedError]] = {}

    def add(self, op: str, tool: str | None, ruling: str, words: str, count: int = 1, logged: int = 0) -> None:
        if (op, tool, ruling) not in self._kinds and len(self._kinds) >= MAX_NAMES:
            tool, words = None, _MORE
        rows, key = self._kinds.setdefault((op, tool, ruling), {}), wording_of(words)
        if key not in rows and len(rows) >= _MOST_WORDINGS:
            rows = self._kinds[op, tool, ruling] = _commonest(rows, _MOST_WORDINGS // 2)
        *_, first_words, before, logged_before = rows.get(key, (op, tool, ruling, words, 0, 0))
        rows[key] = (op, tool, ruling, first_words, before + count, logged_before + logged)

    def merge(self, errors: Iterable[CountedError]) -> None:
        for error in errors:
            self.add(*error)

    def dump(self) -> list[CountedError]:
        return [error for rows in self._kinds.values() for error in rows.values()]

    def summarise(self) -> list[ErrorRow]:
        """Return the summary's `errors`, the most frequent first."""
        shown = [error for rows in self._kinds.values() for error in _commonest(rows, _SHOWN_WORDINGS).values()]
        return [
            {
                "op": op,
                "tool": tool,
                "words": words,
                "count": count,
                "refused_in_log": logged,
                "blamed": RULINGS[ruling].blamed,
                "evidence": ruling,
                "why": RULINGS[ruling].why,
                "override": "" if logged == count else _override(ruling, words),
            }
            for op, tool, ruling, words, count, logged in sorted(shown, key=lambda error: -error[4])
        ]


def _commonest(rows: dict[str, CountedError], most: int) -> dict[str, CountedError]:
    """Keep the commonest wordings, and add the counts of the others up in one row."""
    kept = dict(sorted(((key, row) for key, row in rows.items() if key != _MORE), key=lambda item: -item[1][4])[:most])
    if rest := [row for key, row in rows.items() if key not in kept]:
        kept[_MORE] = (*rest[0][:3], _MORE, sum(row[4] for row in rest), sum(row[5] for row in rest))
    return kept


def _override(ruling: str, words: str) -> str:
    """Return the option that reverses the ruling, quoted for a shell. It is empty if the user made the ruling."""
    if ruling.startswith("user_"):
        return ""
    option = "--agent-error" if RULINGS[ruling].blamed == "server" else "--server-error"
    fixed_parts = [part.strip(" :,.") for part in re.split(rf"{VARYING.pattern}|\.\.\.|{ANY_MASK}", words)]
    # The end of an error tells it from others, since frameworks put their own words first.
    part = next((part for part in reversed(fixed_parts) if len(part) >= 12), None) or words
    pattern = "REGEX" if words == _MORE else _SPECIAL.sub(r"\\\1", part[:_LONGEST_PATTERN])
    return f"{option}={shlex.quote(pattern)}" if pattern.startswith("-") else f"{option} {shlex.quote(pattern)}"
