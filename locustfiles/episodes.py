"""Episodes on any OpenEnv server, with or without tools."""

from envusers import OpenEnvUser, tag, task


class Agent(OpenEnvUser):
    @tag("act")
    @task(6)
    def act(self) -> None:
        self.env.act()

    @tag("read")
    @task(3)
    def read(self) -> None:
        self.env.act(prefer_reads=True)

    @tag("state")
    @task
    def act_and_check_state(self) -> None:
        self.env.act()
        self.env.state()
