"""Follows the server during a run: its processes, its Python stacks, and the counts that it gives of itself."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gevent
import psutil
from gevent.event import Event
from gevent.pool import Group

from envusers.analysis.server import ServerTotals
from envusers.analysis.stacks import Stacks
from envusers.core.errors import SetupError
from envusers.core.secrets import without_credentials
from envusers.harness.master.setup import Setup
from envusers.protocols.registry import protocol_of
from envusers.servers.process import SamplerProcess
from envusers.servers.remote import MonitorError, fetch_sample, fetch_stacks
from envusers.servers.sample import TreeSample, combine
from envusers.servers.servers import find_servers, is_here, why_unseen
from envusers.servers.stacks import TIMEOUT_S, StacksUnavailable, record_stacks

_SAMPLE_INTERVAL_S = 0.5
_POLL_INTERVAL_S = 1.0
_TIMEOUT_S = 5.0
_COUNT_WAIT_S = 0.2
_OWN_COUNTS = ("sessions", "queue_depth")
_LOCAL = "local"


class ServerWatch:
    """Adds samples to `totals`. Sampling runs in other processes and polling in greenlets, so neither stalls a user.

    Raises SetupError for a wrong pid or agent.
    """

    def __init__(self, setup: Setup, totals: ServerTotals) -> None:
        self.figures: dict[str, Any] = {}
        """The latest value of each figure."""
        self.stacks = Stacks()
        self._totals = totals
        self._greenlets, self._stack_greenlets = Group(), Group()
        self._sampled, self._closing = Event(), Event()
        self._sampler: SamplerProcess | None = None
        self._trees: dict[str, TreeSample] = {}
        self._agents = setup.settings.monitor_url
        for url in self._agents:
            try:
                self._trees[url] = fetch_sample(url, _TIMEOUT_S, fresh=True)
            except MonitorError as error:
                raise SetupError(f"--monitor-url {without_credentials(url)}: {error}") from None
        pids = self._find(setup)
        for url in self._agents:
            self._greenlets.spawn(self._follow_agent, url)
        if pids or not self._agents:
            # With no pids it still samples this machine's CPU and memory.
            by_port = setup.settings.server_pid is None
            self._sampler = SamplerProcess(pids, _SAMPLE_INTERVAL_S, psutil.Process().pid, found_by_port=by_port)
            self._greenlets.spawn(self._follow_sampler, self._sampler)
            self._sampled.wait(_TIMEOUT_S)
        self._count_wanted, self._counted = Event(), Event()
        self._counter = self._greenlets.spawn(self._follow_own_counts, _count_readers(setup))
        self._update_tree()
        if setup.settings.stacks:
            self._start_stacks(bool(pids))

    @property
    def notes(self) -> list[str]:
        """Sentences on what cannot be measured."""
        return list(self._totals.notes.values())

    def _find(self, setup: Setup) -> list[int]:
        if (pid := setup.settings.server_pid) is not None:
            if not psutil.pid_exists(pid):
                raise SetupError(f"--server-pid {pid}: there is no such process on this machine")
            return [pid]
        if self._agents:
            return []
        if setup.fixture_pids:
            return sorted(setup.fixture_pids)
        pids, unseen = find_servers(setup.all_targets())
        if unseen is not None:
            cause = why_unseen(local=is_here(unseen))
            self._totals.notes["unseen"] = f"Server memory is not measured for {unseen.name}, because {cause}."
        return pids

    def _follow_sampler(self, sampler: SamplerProcess) -> None:
        for sample in sampler.samples():
            self._trees[_LOCAL] = sample
            self._update_tree()
            self._sampled.set()
        self._sampled.set()

    def _follow_agent(self, url: str) -> None:
        while True:
            gevent.sleep(_POLL_INTERVAL_S)
            self._poll_agent(url)

    def _poll_agent(self, url: str, *, fresh: bool = False) -> None:
        try:
            self._trees[url] = fetch_sample(url, _TIMEOUT_S, fresh=fresh)
        except MonitorError as error:
            self._trees[url] = TreeSample()
            self._totals.notes.setdefault(url, f"Some samples from {without_credentials(url)} are missing: {error}.")
        self._update_tree()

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
            watched = self._trees.get(_LOCAL, TreeSample()).watched
            self._stack_greenlets.spawn(self._follow_stacks, partial(record_stacks, watched))
        elif not self._agents:
            self._totals.notes["stacks"] = (
                "The server's stacks were not sampled, because its process cannot be seen: give --server-pid, or run "
                "`envusers agent --stacks` on its machine and give --monitor-url."
            )

    def _follow_stacks(self, record: Callable[[], tuple[Stacks, float]]) -> None:
        """Take one recording after another. After a first success, a failure may only be a restart of the server."""
        pause_s, succeeded = 0.0, False
        while not self._closing.wait(pause_s):
            try:
                stacks, pause_s = record()
            except (StacksUnavailable, MonitorError) as error:
                how = "Some of the server's stacks are missing" if succeeded else "The server's stacks were not sampled"
                self._totals.notes.setdefault("stacks", f"{how}, because {error}.")
                if not succeeded:
                    return
                pause_s = _TIMEOUT_S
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
            last = [self._greenlets.spawn(self._poll_agent, url, fresh=True) for url in self._agents]
            if self._sampler is not None:
                self._sampled.clear()
                self._sampler.sample_now()
                self._sampled.wait(_POLL_INTERVAL_S)
            gevent.joinall(last, _POLL_INTERVAL_S)
            self._greenlets.kill()
            self._stack_greenlets.join(_TIMEOUT_S)
        finally:
            self._greenlets.kill()
            self._stack_greenlets.kill()
            if self._sampler is not None:
                self._sampler.close()


def _record_through_agent(url: str) -> tuple[Stacks, float]:
    """The agent makes its own pauses between recordings."""
    return fetch_stacks(url, 2 * TIMEOUT_S), 0


def _count_readers(setup: Setup) -> list[Callable[[], dict[str, object]]]:
    """Return, for each server, a function that asks it for its own counts."""
    readers = {
        target.name: partial(protocol_of(user_class.client_class).server_figures, target, _TIMEOUT_S)
        for user_class in setup.user_classes
        for target in setup.targets[user_class.__name__]
    }
    return list(readers.values())


def _total(counts: Sequence[object]) -> int | None:
    """Return None unless every server gave a plausible count."""
    valid = [count for count in counts if type(count) is int and 0 <= count < 2**40]
    return sum(valid) if len(valid) == len(counts) else None
