"""Finds the point at which a sequence of yes-or-no values changes, and how likely that is by chance."""

import math
from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import NamedTuple


class ChangePoint(NamedTuple):
    position: int
    """This is the number of values before the change."""
    chance: float
    """This is the share of all orders of the same values that show a change at least as clear."""


def find_change_point(values: Sequence[bool], positions: Collection[int]) -> ChangePoint | None:
    """Return the clearest change at one of `positions`, or None if there is no position or all values are equal.

    The chance is exact, so it also holds for short sequences and for those in which one value is rare.
    """
    count, yes_count = len(values), sum(values)
    if not positions or yes_count in (0, count):
        return None
    x_log_x = [0.0, *(x * math.log(x) for x in range(1, count + 1))]

    def likelihood(position: int, yes_before: int) -> float:
        """Return the log-likelihood of the values if each side of the position has its own rate."""
        sides = ((position, yes_before), (count - position, yes_count - yes_before))
        return sum(x_log_x[yes] + x_log_x[size - yes] - x_log_x[size] for size, yes in sides)

    yes_so_far = [0, *accumulate(values)]
    clearest, best = max((likelihood(position, yes_so_far[position]), position) for position in positions)
    # This counts the orders that never show so clear a change. They are kept by their number of yes values so far.
    orders = {0: 1}
    for position in range(1, count + 1):
        possible = range(max(0, yes_count - (count - position)), min(position, yes_count) + 1)
        orders = {
            yes: orders.get(yes, 0) + orders.get(yes - 1, 0)
            for yes in possible
            if position not in positions or likelihood(position, yes) < clearest - 1e-9
        }
    return ChangePoint(best, 1 - orders.get(yes_count, 0) / math.comb(count, yes_count))
