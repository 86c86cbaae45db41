"""The locustfile of the stored run `pool`. It fills the measures, labels and info of the result files."""

from envusers import OpenEnvUser, task


class Buyer(OpenEnvUser):
    def on_episode_start(self):
        self.episode.labels["customer"] = self.episode.reset_data["customer"]
        self.episode.info["reset_data"] = self.episode.reset_data

    @task
    def view_cart(self):
        self.env.call_tool("get_cart")
        self.episode.measure("cart_ms", self.env.latency_ms)
