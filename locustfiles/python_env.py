"""Episodes on the Python env that --env names."""

from envusers import PythonEnvUser, task


class Agent(PythonEnvUser):
    @task
    def act(self) -> None:
        self.env.act()
