"""Follows the server during a run: its processes, its Python stacks, and the counts that it gives of itself."""

import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gevent
from gevent.event import Event
from gevent.pool import Group

from envusers.analysis.replicas import ReplicaTotals
from envusers.analysis.server import ServerTotals
from envusers.analysis.stacks import Stacks
from envusers.core.server_figures import ReplicaSample
from envusers.harness.master.prepared_run import PreparedRun
from envusers.protocols.registry import protocol_of
from envusers.servers.forked import ForkedSampler, pause_s
from envusers.servers.remote import fetch_stacks
from envusers.servers.sample import MonitorError, TreeSample, combine
from envusers.servers.sources import Source, Sources
from envusers.servers.stacks import TIMEOUT_S, StacksUnavailable, record_stacks

_SAMPLE_INTERVAL_S = 0.5
_POLL_INTERVAL_S = 1.0
_TIMEOUT_S = 5.0
_COUNT_WAIT_S = 0.2
_OWN_COUNTS = ("sessions", "queue_depth")
_MISSES_OF_A_LOSS = 2
_LOCAL = "this machine"


class ServerWatch:
    """Adds samples to `totals`. Sampling runs in other processes and polling in greenlets, so neither stalls a user.

    Raises SetupError for a wrong pid or source.
    """

    def __init__(self, prepared: PreparedRun, totals: ServerTotals, replicas: ReplicaTotals) -> None:
        self.figures: dict[str, Any] = {}
        """The latest value of each figure."""
        self.stacks = Stacks()
        self._totals, self._replicas = totals, replicas
        self._greenlets, self._stack_greenlets = Group(), Group()
        self._closing = Event()
        self._agents = prepared.settings.monitor_url
        owned = [pid for server in prepared.all_servers() for pid in server.pids]
        sources = Sources(prepared.settings, prepared.all_targets(), owned, prepared.ca_pem)
        self._sources, self._began_s = sources, time.monotonic()
        if prepared.settings.server_metrics:
            totals.notes["pss"] = "The figures of --server-metrics leave out the replicas' child processes."
        if sources.unseen:
            totals.notes["unseen"] = "Server memory is not measured for {}, because {}.".format(*sources.unseen)
        self._trees: dict[str, TreeSample] = {}
        self._known: dict[str, list[str]] = {}
        self._scraped = False
        self._misses: Counter[str] = Counter()
        for name, sample in sources.first.items():
            self._keep(name, sample)
        self._fork: ForkedSampler | None = None
        self._followers = [
            self._greenlets.spawn(self._follow, option, read, _POLL_INTERVAL_S)
            for option, read in sources.remote.items()
        ]
        if sources.local is not None:
            self._fork = ForkedSampler(sources.local.sample) if hasattr(os, "fork") else None
            sampler = self._fork or sources.local
            self._poll(_LOCAL, lambda _: sampler.sample())
            self._followers.append(
                self._greenlets.spawn(self._follow, _LOCAL, lambda _: sampler.sample(), _SAMPLE_INTERVAL_S)
            )
        self._count_wanted, self._counted = Event(), Event()
        self._counter = self._greenlets.spawn(self._follow_own_counts, _count_readers(prepared))
        # Among the first connections, this request would take one of their turns in a round-robin load balancer.
        self._counter.link(lambda _: self._counted.set())
        self._counted.wait(_COUNT_WAIT_S)
        self._greenlets.spawn(lambda: replicas.addresses.update(sources.addresses()))
        self._update_tree()
        if prepared.settings.stacks:
            self._start_stacks(bool(sources.local and sources.local.replicas))

    @property
    def notes(self) -> list[str]:
        """Sentences on what cannot be measured."""
        return list(self._totals.notes.values())

    def _follow(self, name: str, read: Source, interval_s: float) -> None:
        """Poll a source until the run closes, and then once more."""
        wait_s, last = interval_s, False
        while not last:
            last, began_s = self._closing.wait(wait_s), time.monotonic()
            self._poll(name, read, fresh=last and not self._sources.finds_all)
            cpu_s = self._fork.cpu_s if self._fork and name == _LOCAL else 0
            wait_s = pause_s(interval_s, time.monotonic() - began_s, cpu_s)

    def _poll(self, name: str, read: Source, *, fresh: bool = False) -> None:
        try:
            self._keep(name, read(fresh))
        except MonitorError as error:
            self._trees[name] = TreeSample()
            self._totals.notes.setdefault(name, f"Some samples from {name} are missing: {error}.")
            self._misses[name] += 1
            # A Prometheus server that does not answer says nothing about the replicas.
            if self._misses[name] >= _MISSES_OF_A_LOSS and not name.startswith(("--prometheus", _LOCAL)):
                down = [ReplicaSample(each, None, None) for each in self._known[name]]
                self._replicas.add_samples(down, f"{name} stopped answering")
        self._update_tree()

    def _keep(self, name: str, sample: TreeSample) -> None:
        self._known[name], self._misses[name] = [each.name for each in sample.replicas], 0
        if sample.age_s > time.monotonic() - self._began_s:
            # Figures from before the run are not its figures.
            sample = TreeSample(replicas=tuple(each._replace(memory_bytes=None) for each in sample.replicas))
        else:
            self._scraped |= bool(sample.age_s)
        self._trees[name] = sample
        self._replicas.add_samples(sample.replicas)

    def _update_tree(self) -> None:
        sample = combine(self._trees.values())
        self._totals.watched = list(sample.watched) or self._totals.watched
        if self._closing.is_set():
            self._totals.add(sample.figures())  # The figures that are shown as the latest stay those of the load.
        else:
            self._update(sample.figures())

    def _update(self, figures: dict[str, Any]) -> None:
        self.figures.update(figures)
        self._totals.add(figures)

    def _follow_own_counts(self, readers: Sequence[Callable[[], dict[str, object]]]) -> None:
        """Poll the counts that the protocol offers. A server that gives none is asked only once."""
        answered = False
        while True:
            polls = Group()
            try:
                answers = polls.map(lambda read: read(), readers)
            finally:
                polls.kill(block=False)
            totals = {name: _total([answer.get(name) for answer in answers]) for name in _OWN_COUNTS}
            answered = answered or any(total is not None for total in totals.values())
            if not answered:
                return
            self._update(totals)
            self._count_wanted.clear()
            self._counted.set()
            self._count_wanted.wait()

    def count_now(self) -> None:
        """Ask the server for its own counts, so that they are from the same moment as the next row's other figures.

        An answer that takes longer than a moment is used in the following row.
        """
        self._counted.clear()
        self._count_wanted.set()
        if not self._counter.dead:
            self._counted.wait(_COUNT_WAIT_S)

    def _start_stacks(self, local: bool) -> None:
        for url in self._agents:
            self._stack_greenlets.spawn(self._follow_stacks, partial(_record_through_agent, url))
        if local:
            self._stack_greenlets.spawn(self._follow_stacks, lambda: record_stacks(self._trees[_LOCAL].watched))
        elif not self._agents:
            self._totals.notes["stacks"] = (
                "The server's stacks were not sampled, because its process cannot be seen: give --server-pid, or run "
                "`envusers agent --stacks` on its machine and give --monitor-url."
            )

    def _follow_stacks(self, record: Callable[[], tuple[Stacks, float]]) -> None:
        """Take one recording after another. After a first success, a failure may only be a restart of the server."""
        wait_s, succeeded = 0.0, False
        while not self._closing.wait(wait_s):
            try:
                stacks, wait_s = record()
            except (StacksUnavailable, MonitorError) as error:
                how = "Some of the server's stacks are missing" if succeeded else "The server's stacks were not sampled"
                self._totals.notes.setdefault("stacks", f"{how}, because {error}.")
                if not succeeded:
                    return
                wait_s = _TIMEOUT_S
            else:
                succeeded = True
                self.stacks.add(stacks)
                self._totals.hot_lines = self.stacks.hot_lines()

    def close(self) -> None:
        """Take a last sample, so that the totals include the run's last moments, and stop."""
        if self._closing.is_set():
            return
        self._closing.set()
        try:
            gevent.joinall(self._followers, 2 * _POLL_INTERVAL_S)
            if self._sources.finds_all:
                so = "a shorter peak may be missing" if self._scraped else "this run has none: make it longer"
                every = f"{self._sources.interval_s:.3g} s"
                self._totals.notes["scrape"] = f"Prometheus gets the server's figures every {every}, so {so}."
            self._greenlets.kill()
            self._stack_greenlets.join(_TIMEOUT_S)
        finally:
            self._greenlets.kill()
            self._stack_greenlets.kill()
            if self._fork is not None:
                self._fork.close()


def _record_through_agent(url: str) -> tuple[Stacks, float]:
    """The agent makes its own pauses between recordings."""
    return fetch_stacks(url, 2 * TIMEOUT_S), 0


def _count_readers(prepared: PreparedRun) -> list[Callable[[], dict[str, object]]]:
    """Return, for each server, a function that asks it for its own counts."""
    if (prepared.settings.replicas or 0) > len(prepared.all_targets()):
        return []  # Behind a load balancer, the counts would be those of just one replica.
    readers = {
        target.name: partial(protocol_of(user_class.client_class).server_figures, target, _TIMEOUT_S)
        for user_class in prepared.user_classes
        for target in prepared.targets[user_class.__name__]
    }
    return list(readers.values())


def _total(counts: Sequence[object]) -> int | None:
    """Return None unless every server gave a plausible count."""
    valid = [count for count in counts if type(count) is int and 0 <= count < 2**40]
    return sum(valid) if valid and len(valid) == len(counts) else None
