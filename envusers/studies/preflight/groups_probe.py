"""The probe of the part `groups`. The first episode closes its session before its first turn."""

from envusers.harness.worker.run import EpisodeGrant
from envusers.studies.probe import keep_env_users
from envusers.users import hooks
from envusers.users.episode import RunningEpisode
from envusers.workload.plans import Plan


class _CancelHooks(hooks.EpisodeHooks):
    def plan_for(self, grant: EpisodeGrant, plan: Plan) -> Plan:
        plan.turns = plan.turns if grant.index else 0
        return plan

    def ending_for(self, episode: RunningEpisode) -> str | None:
        return None if episode.index else "close"


def install(plan: None) -> None:
    hooks.install(_CancelHooks)
    keep_env_users(most=1)
