from envusers import EnvFailure, OpenEnvUser, lognormal, task


class Shopper(OpenEnvUser):
    turns = (3, 20)
    wait_time = lognormal(median_s=4, p90_s=15)
    reset_data = [{"scenario": "shop", "task_idx": i} for i in range(10)]

    def on_episode_start(self):
        if self.env.observation["task_idx"] != self.episode.reset_data["task_idx"]:
            raise EnvFailure("session_lost", "got another episode's task", self.env.observation)

    @task(3)
    def search(self):
        self.env.call_tool("search_products", {"query": self.rng.choice(["lamp", "desk"])})
        self.episode.measure("search_ms", self.env.latency_ms)

    @task
    def anything(self):
        self.env.act()
