"""The probe of the part `long`. Each episode has the most turns, with equal gaps that add up to the longest episode."""

import time
from dataclasses import replace
from functools import partial

from envusers.harness.worker.run import EpisodeGrant
from envusers.studies.preflight.plan import ThinkingEpisodes
from envusers.studies.probe import keep_env_users
from envusers.users import hooks
from envusers.users.episode import RunningEpisode
from envusers.users.runner import EpisodeRunner
from envusers.workload.plans import Plan


class _LongHooks(hooks.EpisodeHooks):
    def __init__(self, workload: ThinkingEpisodes, runner: EpisodeRunner) -> None:
        super().__init__(runner)
        self._workload, self._began = workload, 0.0

    def plan_for(self, grant: EpisodeGrant, plan: Plan) -> Plan:
        self._began, template = time.monotonic(), self.runner.config.template
        if grant.logged is not None:
            return plan
        longest = Plan(replace(template, turns=(template.turns[1],) * 2), grant.index, grant.ordinal)
        longest.reset_data = plan.reset_data
        return longest

    def after_turn(self, episode: RunningEpisode) -> None:
        if episode.turn and episode.outcome is None:
            episode.info["answered_s"] = time.monotonic() - self._began
        if episode.turn < episode.turns and not episode.done and episode.outcome is None:
            self.runner.think(min(self._workload.longest_s / episode.turns, self._workload.longest_gap_s))


def install(workload: ThinkingEpisodes) -> None:
    hooks.install(partial(_LongHooks, workload))
    keep_env_users()
