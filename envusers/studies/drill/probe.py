"""Has each episode of `envusers drill` record its replies, so that they can be compared with those of another run."""

import time
from functools import partial

from envusers.harness.worker.run import EpisodeGrant
from envusers.protocols.descriptor import Traits
from envusers.protocols.replies import Reply
from envusers.studies.drill.replies import KEY, Answered
from envusers.studies.integrity.recording import recorded_reply, recorded_request
from envusers.users import hooks
from envusers.users.episode import RunningEpisode
from envusers.users.hooks import Call, EpisodeHooks
from envusers.users.runner import EpisodeRunner
from envusers.workload.plans import Plan


class _Recording(EpisodeHooks):
    def __init__(self, traits: Traits, runner: EpisodeRunner) -> None:
        super().__init__(runner)
        self._traits = traits

    def plan_for(self, grant: EpisodeGrant, plan: Plan) -> Plan:
        if self._traits.takes_seed and not self.runner.run.settings.replay:
            plan.reset_data = {"seed": grant.index, **plan.reset_data}
        return plan

    def on_call(self, episode: RunningEpisode, call: Call) -> None:
        if isinstance(reply := call.result, Reply):
            answered: Answered = {
                "op": call.tool or call.op,
                "turn": episode.turn,
                "at": time.time(),
                "request": recorded_request(episode, call),
                "reply": recorded_reply(episode, reply),
            }
            episode.info.setdefault(KEY, []).append(answered)

    def after_turn(self, episode: RunningEpisode) -> None:
        """A step count that starts again shows lost state even if no action's reply does."""
        if self._traits.has_state and self._traits.has_sessions and episode.outcome is None and not episode.done:
            self.runner.user.env.state()


def install(traits: Traits) -> None:
    hooks.install(partial(_Recording, traits))
