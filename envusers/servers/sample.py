"""One reading of a server, as the sampler and the agent send it."""

import dataclasses
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from envusers.core.server_figures import SERVER_FIGURES, ReplicaSample, WatchedProcess
from envusers.core.text import one_line

_MOST_WATCHED = 16
_MOST_REPLICAS = 1024


class MonitorError(Exception):
    """A source gave no sample. The text gives the cause, and never a token."""


@dataclass(frozen=True)
class TreeSample:
    """`core/server_figures.py` describes the figures. One is None if it could not be measured for every process."""

    rss_bytes: int | None = None
    pss_bytes: int | None = None
    cpu_percent: float | None = None
    busiest_cpu_percent: float | None = None
    cpu_s: float | None = None
    cpu_waited_s: float | None = None
    rss_risen_bytes: int | None = None
    children: int | None = None
    zombies: int | None = None
    unreaped: int | None = None
    threads: int | None = None
    descriptors: int | None = None
    descriptors_used_ratio: float | None = None
    processes: int | None = None
    system_cpu_percent: float | None = None
    system_memory_percent: float | None = None
    system_available_bytes: int | None = None
    cores: int | None = None
    memory_limit_bytes: int | None = None
    memory_spare_bytes: int | None = None
    memory_used_ratio: float | None = None
    oom_kills: int | None = None
    cpu_limit_cores: float | None = None
    cpu_throttled_ratio: float | None = None
    cpu_throttled_s: float | None = None
    tasks_used_ratio: float | None = None
    tasks_refused: int | None = None
    watched: tuple[WatchedProcess, ...] = ()
    """The processes at the top of the tree."""
    replicas: tuple[ReplicaSample, ...] = ()
    age_s: float = 0.0
    """How long ago the figures were taken, for a source that is scraped."""

    @property
    def memory_bytes(self) -> int | None:
        """PSS, or RSS where PSS cannot be read."""
        return self.pss_bytes or self.rss_bytes

    def figures(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _FIGURES}

    def to_json(self) -> str:
        """Return the sample as one line of JSON."""
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read a sample back. Raises ValueError if it is not one."""
        document = json.loads(text)
        if not isinstance(document, dict) or not document.keys() >= {*_FIGURES, "watched"}:
            raise ValueError("not a sample")
        figures: dict[str, Any] = {name: document[name] for name in _FIGURES}
        for name, value in figures.items():
            if value is not None and not (type(value) in (int, float) and 0 <= value < 2**63):
                raise ValueError(f"{name} is not a measurement")
        watched, replicas = document["watched"], document.get("replicas")
        if not (isinstance(watched, list) and isinstance(replicas, list)):
            raise ValueError("not a sample")
        return cls(
            **figures,
            watched=tuple(map(_read_watched, watched[:_MOST_WATCHED])),
            replicas=tuple(map(_read_replica, replicas[:_MOST_REPLICAS])),
        )


_FIGURES = [
    field.name for field in dataclasses.fields(TreeSample) if field.name not in ("watched", "replicas", "age_s")
]
_COMBINE = {figure.key: figure.combine for figure in SERVER_FIGURES}


def combine(samples: Iterable[TreeSample]) -> TreeSample:
    """Total the samples of replicas: amounts add up, and shares of a limit take the highest.

    If any replica lacks a figure, the total is None, because a partial total would look like a small one.
    """
    replicas = list(samples)
    figures: dict[str, Any] = {}
    for name in _FIGURES:
        values = [getattr(replica, name) for replica in replicas]
        if values and None not in values:
            figures[name] = _COMBINE[name](values)
    return TreeSample(
        **figures,
        watched=tuple(process for replica in replicas for process in replica.watched),
        replicas=tuple(each for replica in replicas for each in replica.replicas),
        age_s=max((replica.age_s for replica in replicas), default=0.0),
    )


def _read_replica(item: object) -> ReplicaSample:
    match item:
        case [str(name), int() | None as memory, float() | int() | None as started_at] if 0 <= (memory or 0) < 2**63:
            return ReplicaSample(one_line(name, 80), memory, started_at)
    raise ValueError("not a replica")


def _read_watched(item: object) -> WatchedProcess:
    match item:
        case {"name": str(name), "pid": int(pid), "proxy": bool(proxy)} if 0 <= pid < 2**32:
            return WatchedProcess(name=one_line(name, 80), pid=pid, proxy=proxy)
    raise ValueError("not a process")
