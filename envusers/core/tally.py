"""Totals of calls that can be added together. A worker sends what is new, and the master adds it up."""

from dataclasses import dataclass, field
from typing import Any, Self

from envusers.core.histogram import Histogram

MAX_NAMES = 200
"""Tools, measures and values of a label beyond this many share the row OTHER."""
OTHER = "(other)"


def bounded(name: str, known: dict[str, Any] | set[str]) -> str:
    """Return `name`, or OTHER if it is new and `known` already has MAX_NAMES names."""
    return name if name in known or len(known) < MAX_NAMES else OTHER


@dataclass(slots=True)
class CallTally:
    """The totals of the calls of one kind. `ms` holds every call that ended, including those that failed."""

    ms: Histogram = field(default_factory=Histogram)
    delay_ms: Histogram = field(default_factory=Histogram)
    """What the generator added to each call, on top of `ms`."""
    failed: int = 0
    agent_errors: int = 0
    unanswered: int = 0
    """Calls that were sent and then given up, because the episode was aborted or the run stopped."""
    by_timer: int = 0
    """The number of successful calls that our own timer timed, because they had no kernel timestamp."""
    reply_bytes: int = 0
    largest_reply_bytes: int = 0
    held_back: int = 0
    """Calls whose latency includes time in which the server could not send, because the generator was not reading."""
    longest_silence_s: float = 0.0
    """The longest wait for a reply in which the server did not even send a WebSocket ping."""

    @property
    def count(self) -> int:
        return self.ms.count + self.unanswered

    def merge(self, other: "CallTally") -> None:
        self.ms.merge(other.ms)
        self.delay_ms.merge(other.delay_ms)
        for name in _SUMMED:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for name in _LARGEST:
            setattr(self, name, max(getattr(self, name), getattr(other, name)))

    def dump(self) -> dict[str, Any]:
        counts = {name: getattr(self, name) for name in (*_SUMMED, *_LARGEST)}
        return {"ms": self.ms.dump(), "delay_ms": self.delay_ms.dump(), **counts}

    @classmethod
    def load(cls, data: dict[str, Any]) -> Self:
        return cls(**{**data, "ms": Histogram.load(data["ms"]), "delay_ms": Histogram.load(data["delay_ms"])})


_SUMMED = ("failed", "agent_errors", "unanswered", "by_timer", "reply_bytes", "held_back")
_LARGEST = ("largest_reply_bytes", "longest_silence_s")


@dataclass(slots=True)
class Tally:
    """All calls of a run, or of one interval of it, totalled by operation, by tool and by host."""

    ops: dict[str, CallTally] = field(default_factory=dict)
    tools: dict[str, CallTally] = field(default_factory=dict)
    hosts: dict[str, dict[str, CallTally]] = field(default_factory=dict)
    measures: dict[str, Histogram] = field(default_factory=dict)

    def add_calls(self, op: str, tool: str | None, host: str, calls: CallTally) -> None:
        self.ops.setdefault(op, CallTally()).merge(calls)
        self.hosts.setdefault(host, {}).setdefault(op, CallTally()).merge(calls)
        if tool is not None:
            self.tools.setdefault(bounded(tool, self.tools), CallTally()).merge(calls)

    def add_measure(self, name: str, values: Histogram) -> None:
        self.measures.setdefault(bounded(name, self.measures), Histogram()).merge(values)

    def dump(self) -> dict[str, Any]:
        """The content of `histograms.json`."""
        return {
            "ops": {op: calls.dump() for op, calls in self.ops.items()},
            "tools": {tool: calls.dump() for tool, calls in self.tools.items()},
            "measures": {name: values.dump() for name, values in self.measures.items()},
        }
