"""A histogram whose percentiles are within 0.5% and whose merges are exact."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, Self

_GROWTH = 1.01
_PER_LOG = 1 / math.log(_GROWTH)
_SMALLEST = 1e-6
PERCENTILES = (50, 90, 95, 99)


class Histogram:
    """Counts values in buckets 1% wide. Bucket `b` holds values in (1.01**(b-1), 1.01**b].

    Values up to a millionth, negative ones too, share the lowest bucket. `min`, `max` and `sum` are exact.
    """

    __slots__ = ("buckets", "count", "max", "min", "sum")

    def __init__(self, values: Sequence[float] = ()) -> None:
        self.buckets: Counter[int] = Counter()
        self.count = 0
        self.sum = 0.0
        self.min = math.inf
        self.max = -math.inf
        self.add(values)

    def add(self, values: Sequence[float]) -> None:
        if not values:
            return
        log, ceil = math.log, math.ceil
        self.buckets.update([ceil(log(value if value > _SMALLEST else _SMALLEST) * _PER_LOG) for value in values])
        self._extend(len(values), sum(values), min(values), max(values))

    def merge(self, other: "Histogram") -> None:
        self.buckets.update(other.buckets)
        self._extend(other.count, other.sum, other.min, other.max)

    def _extend(self, count: int, total: float, least: float, most: float) -> None:
        self.count += count
        self.sum += total
        self.min = min(self.min, least)
        self.max = max(self.max, most)

    def cumulative(self) -> Iterator[tuple[float, int]]:
        """Yield the value of each bucket that is not empty, in rising order, with the count of values up to it."""
        seen = 0
        for bucket in sorted(self.buckets):
            seen += self.buckets[bucket]
            yield self._value_of(bucket), seen

    def _value_of(self, bucket: int) -> float:
        return min(max(math.pow(_GROWTH, bucket - 0.5), self.min), self.max)

    def percentile(self, percent: float) -> float | None:
        """The nearest-rank percentile, or None when there are no values."""
        rank = max(1, math.ceil(self.count * percent / 100 - 1e-9))
        buckets = sorted(self.buckets)
        place = bisect_left(list(accumulate(map(self.buckets.__getitem__, buckets))), rank)
        return self._value_of(buckets[place]) if place < len(buckets) else None

    def statistics(self) -> dict[str, float | None]:
        """Return min, p50, p90, p95, p99, max and mean. Each is None when there are no values."""
        percentiles = {f"p{percent}": self.percentile(percent) for percent in PERCENTILES}
        if not self.count:
            return {"min": None, **percentiles, "max": None, "mean": None}
        return {"min": self.min, **percentiles, "max": self.max, "mean": self.sum / self.count}

    def dump(self) -> dict[str, Any]:
        """Plain data for JSON and for Locust's messages."""
        least, most = (self.min, self.max) if self.count else (None, None)
        return {"min": least, "max": most, "sum": self.sum, "buckets": sorted(self.buckets.items())}

    @classmethod
    def load(cls, data: dict[str, Any]) -> Self:
        histogram = cls()
        if data["buckets"]:
            histogram.buckets.update(dict(data["buckets"]))
            histogram._extend(histogram.buckets.total(), data["sum"], data["min"], data["max"])
        return histogram
