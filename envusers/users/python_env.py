"""The user of a Python env, which also seeds its episodes and records what the host has measured."""

from envusers.analysis.python_env import SPLIT_OPERATIONS
from envusers.core.records import EXPECTED_REWARD
from envusers.harness.worker.run import EpisodeGrant
from envusers.inputs.values import as_number
from envusers.protocols.python_env import PythonEnvClient
from envusers.users.base import EnvUser
from envusers.users.episode import RunningEpisode
from envusers.users.hooks import Call, EpisodeHooks, install
from envusers.users.runner import EpisodeRunner
from envusers.workload.plans import Plan, rng_for

_SEED_STREAM = 3


class PythonEnvUser(EnvUser):
    """Plays episodes on the Python env that --env names."""

    abstract = True
    client_class = PythonEnvClient


class _PythonEnvHooks(EpisodeHooks):
    @classmethod
    def if_needed(cls, runner: EpisodeRunner) -> "_PythonEnvHooks | None":
        return cls(runner) if issubclass(runner.user.client_class, PythonEnvClient) else None

    def plan_for(self, grant: EpisodeGrant, plan: Plan) -> Plan:
        """The episodes of a group get one seed. A logged episode is reset exactly as it was."""
        run = self.runner.run
        if self.runner.config.servers[0].target.facts.get("takes_seed") and grant.logged is None:
            rng = rng_for(run.seed, grant.ordinal // run.settings.group_size, _SEED_STREAM)
            plan.reset_data = {"seed": rng.getrandbits(31), **plan.reset_data}
        return plan

    def on_call(self, episode: RunningEpisode, call: Call) -> None:
        assert self.runner.session is not None
        client, recorder = self.runner.session.client, episode.run.recorder
        assert isinstance(client, PythonEnvClient)
        if client.times_s is not None and call.op in SPLIT_OPERATIONS:
            recorder.measure(f"{call.op}_in_env_ms", client.times_s[0] * 1000)
            recorder.measure(f"{call.op}_wait_ms", client.times_s[1] * 1000)
        sightings, client.sightings = client.sightings, None
        for code, place, lost_s in sightings or ():
            recorder.sightings.add(code, episode.run.quote(place, ()), 1, lost_s)

    def after_episode(self, episode: RunningEpisode) -> None:
        """Have a row's expected reward compared as a logged one is."""
        if (expected := episode.reset_data.get(EXPECTED_REWARD)) is None or episode.grant.logged is not None:
            return
        # A row that came from a locustfile or the web form has no number.
        reward, row = expected if isinstance(expected, list | tuple) else (as_number(expected), 1)
        episode.replay = {
            "file": "--reset-data",
            "line": row,
            "position": row - 1,
            "group": episode.index,
            "group_size": 1,
            "logged_reward": reward,
            "reward": episode.reward,
            "departure": None,
        }


install(_PythonEnvHooks.if_needed)
