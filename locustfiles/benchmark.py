"""The benchmark env of openenv-scaling: each step asks the server to wait for --wait seconds."""

from envusers import EnvFailure, OpenEnvUser, task, uniform


class Waiter(OpenEnvUser):
    turns = 1
    wait_time = uniform(0, 0)
    lists_tools = False
    fixture = "--env benchmark"

    def on_episode_start(self) -> None:
        self.wait_s = float(getattr(self.environment.parsed_options, "wait", None) or 1.0)
        self.waited_s, self.waits = max(self.wait_s, 0.0), 0
        self.session_hash = self.env.observation.get("session_hash")

    @task
    def wait_on_the_server(self) -> None:
        observation = self.env.step({"wait_seconds": self.wait_s}).observation
        if self.env.agent_error is not None:
            return
        before, self.session_hash = self.session_hash, observation.get("session_hash")
        if before and self.session_hash != before:
            raise EnvFailure("session_lost", "the session_hash changed", f"from {before} to {self.session_hash}")
        self.waits += 1
        self.episode.measure("overhead_ms", self.env.latency_ms - self.waited_s * 1000)

    def on_episode_end(self) -> None:
        self.episode.measure("wait_s", self.waits * self.waited_s)
        observation = self.env.observation
        if "pid" in observation:
            self.episode.labels.update(pid=observation["pid"], host=observation.get("host_url"))
