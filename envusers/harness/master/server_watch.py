"""Follows the server during a run: its process tree, and what it says about itself."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import gevent
import psutil
from gevent.event import Event
from gevent.pool import Group

from envusers.core.errors import SetupError
from envusers.core.secrets import without_credentials
from envusers.harness.master.setup import Setup
from envusers.monitor.process import SamplerProcess
from envusers.monitor.remote import MonitorError, fetch_sample
from envusers.monitor.servers import find_servers, is_here, why_unseen
from envusers.monitor.tree import TreeSample, combine
from envusers.transport.target import Target

_SAMPLE_INTERVAL_S = 0.5
_POLL_INTERVAL_S = 1.0
_POLL_TIMEOUT_S = 5.0
_FIRST_SAMPLE_TIMEOUT_S = 5.0


class ServerWatch:
    """Sampling happens in another process and polling in greenlets, so that neither stalls a user.

    `on_sample` gets the figures whenever some change. Raises SetupError for a wrong pid or agent.
    """

    def __init__(self, setup: Setup, on_sample: Callable[[dict[str, Any]], None]) -> None:
        self.figures: dict[str, Any] = {}
        self.notes: list[str] = []
        self._on_sample = on_sample
        self._greenlets = Group()
        self._sampled = Event()
        self._sampler: SamplerProcess | None = None
        self._trees: dict[str, TreeSample] = {}
        settings, targets = setup.settings, setup.all_targets()
        for url in settings.monitor_url:
            try:
                self._trees[url] = fetch_sample(url, _POLL_TIMEOUT_S)
            except MonitorError as error:
                raise SetupError(f"--monitor-url {without_credentials(url)}: {error}") from None
        pids = self._find(setup, targets)
        for url in settings.monitor_url:
            self._greenlets.spawn(self._follow_agent, url)
        if pids or not settings.monitor_url:
            # With no pids it still samples this machine's CPU and memory.
            self._sampler = SamplerProcess(pids, _SAMPLE_INTERVAL_S, psutil.Process().pid)
            self._greenlets.spawn(self._follow_sampler, self._sampler)
            self._sampled.wait(_FIRST_SAMPLE_TIMEOUT_S)
        self._greenlets.spawn(self._follow_routes, targets)
        self._update_tree()

    def _find(self, setup: Setup, targets: Sequence[Target]) -> list[int]:
        if (pid := setup.settings.server_pid) is not None:
            if not psutil.pid_exists(pid):
                raise SetupError(f"--server-pid {pid}: there is no such process on this machine")
            return [pid]
        if setup.settings.monitor_url:
            return []
        if setup.fixture_pids:
            return sorted(setup.fixture_pids)
        pids, unseen = find_servers(targets)
        if unseen is not None:
            cause = why_unseen(local=is_here(unseen))
            self.notes.append(f"Server memory is not measured for {unseen.name}, because {cause}.")
        return pids

    def _follow_sampler(self, sampler: SamplerProcess) -> None:
        for sample in sampler.samples():
            self._trees["local"] = sample
            self._update_tree()
            self._sampled.set()
        self._sampled.set()

    def _follow_agent(self, url: str) -> None:
        while True:
            gevent.sleep(_POLL_INTERVAL_S)
            try:
                self._trees[url] = fetch_sample(url, _POLL_TIMEOUT_S)
            except MonitorError as error:
                self._trees[url] = TreeSample()
                if not any(note.startswith("Some samples") for note in self.notes):
                    self.notes.append(f"Some samples from {without_credentials(url)} are missing: {error}.")
            self._update_tree()

    def _update_tree(self) -> None:
        self._update(dataclasses.asdict(combine(self._trees.values())))

    def _update(self, figures: dict[str, Any]) -> None:
        self.figures.update(figures)
        self._on_sample(figures)

    def _follow_routes(self, targets: Sequence[Target]) -> None:
        """Poll `/stats`, or a vector pool's `/healthz`. A server that does not have it is asked only once."""
        answered = False
        while True:
            polls = Group()
            try:
                answers = polls.map(_ask, targets)
            finally:
                polls.kill(block=False)
            figures = {name: [answer.get(name) for answer in answers] for name in ("sessions", "queue_depth")}
            totals = {name: None if None in values else sum(filter(None, values)) for name, values in figures.items()}
            answered = answered or any(total is not None for total in totals.values())
            if not answered:
                return
            self._update(totals)
            gevent.sleep(_POLL_INTERVAL_S)

    def close(self) -> None:
        self._greenlets.kill()
        if self._sampler is not None:
            self._sampler.close()


def _ask(target: Target) -> dict[str, int]:
    if "envs" in target.facts:
        health = target.get_json("/healthz", _POLL_TIMEOUT_S)
        depths = health.get("queue_depths") if isinstance(health, dict) else None
        if isinstance(depths, dict) and all(map(_is_count, depths.values())):
            return {"queue_depth": sum(depths.values())}
        return {}
    stats = target.get_json("/stats", _POLL_TIMEOUT_S)
    return (
        {"sessions": stats["total_sessions"]}
        if isinstance(stats, dict) and _is_count(stats.get("total_sessions"))
        else {}
    )


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**40
