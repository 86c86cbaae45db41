from envusers import VectorEnvUser, task


class Guard(VectorEnvUser):
    @task
    def decide(self):
        self.env.step({env_id: {"action_type": "ALLOW"} for env_id in self.env.observations})
