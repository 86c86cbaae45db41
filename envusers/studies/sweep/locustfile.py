"""The locustfile of `envusers sweep`: connect, reset, one step that waits, close. A class's name picks the mode."""

from typing import cast

from envusers import EnvUser, OpenEnvHttpUser, OpenEnvUser, task, uniform
from envusers.core.failures import known_failure
from envusers.studies.sweep.rows import OBSERVED
from envusers.users.episode import RunningEpisode


class Request(EnvUser):
    abstract = True
    turns = 1
    wait_time = uniform(0, 0)
    lists_tools = False
    fixture = "--env benchmark"

    @task
    def wait_on_the_server(self) -> None:
        run = cast(RunningEpisode, self.episode).run
        observation = self.env.step({"wait_seconds": run.settings.wait}).observation
        if "waited_seconds" not in observation:
            raise known_failure("not_a_benchmark", self.env.agent_error or "the reply has no waited_seconds")
        for name, missing in OBSERVED.items():
            value = observation.get(name, missing)
            if isinstance(missing, str):
                self.episode.info[name] = run.quote(value or "", [self.episode], 200)
            elif isinstance(value, int | float) and abs(value) < 2**53:
                self.episode.info[name] = value


class WsRequest(Request, OpenEnvUser):
    pass


class HttpRequest(Request, OpenEnvHttpUser):
    pass
