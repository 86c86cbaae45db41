"""Batched steps on a vector env server. Each user owns --envs-per-user envs."""

from envusers import VectorEnvUser, task


class BatchAgent(VectorEnvUser):
    @task
    def step_all_envs(self) -> None:
        self.env.act()
