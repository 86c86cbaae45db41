"""A locustfile that uses the members that the release documented, and passes arguments by their released names.

A failed assertion fails its episode. Each hook and client method leaves a mark in the episode's `info`.
"""

import random

from envusers import Client, EnvFailure, EnvUser, OpenEnvUser, Reply, exponential, sampled, tag, task


class ShopUser(OpenEnvUser):
    fixed_count = 1
    turns = 1
    wait_time = exponential(mean_s=0.001)
    reset_data = {"scenario": "shop", "task_idx": 4}

    def on_start(self):
        self.marks = ["on_start"]

    def on_episode_start(self):
        self.marks.append("on_episode_start")
        episode = self.episode
        assert (episode.turn, episode.reward or 0, episode.done, episode.outcome) == (0, 0, False, None)
        assert episode.index >= 0 and episode.turns >= 1
        assert episode.reset_data["task_idx"] == self.env.observation["task_idx"] == 4
        assert {tool.name: tool.input_schema for tool in self.env.tools}["get_cart"]["type"] == "object"

    @tag("every")
    @task
    def use_every_member(self):
        result = self.env.call_tool(name="search_products", arguments={"query": "lamp"})
        observation, reward, done = result
        assert (result.observation, result.reward, result.done) == (observation, reward, done)
        assert (self.env.observation, self.env.agent_error) == (observation, None)
        self.episode.measure(name="members_ms", value=self.env.latency_ms)
        assert not self.env.step(action={"tool_name": "get_cart", "arguments": {}}).done
        assert not self.env.act(prefer_reads=True).done
        assert self.env.state()["step_count"] > 0
        assert isinstance(self.rng, random.Random)
        self.wait()

    def on_episode_end(self):
        self.episode.labels["scenario"] = "shop"
        self.episode.info["marks"] = [*self.marks, "on_episode_end"]


class EchoClient(Client):
    request_type = "ECHO"
    marks = []

    def __init__(self, target, *more):
        super().__init__(target, *more)
        assert self.target is target

    def connect(self):
        assert self.host.startswith("http://127.0.0.1:")
        self.marks.append("connect")

    def reset(self, data):
        return Reply(observation=data)

    def step(self, action):
        return Reply(action, reward=0.25, done=False, agent_error=None)

    def call_tool(self, name, arguments):
        return Reply({name: arguments}, 0.5, True)

    def state(self):
        return Reply({"step_count": 7})

    def close(self):
        self.marks.append("close")

    def drop(self, reset=False):
        self.marks.append("drop")


class EchoUser(EnvUser):
    fixed_count = 1
    client_class = EchoClient
    lists_tools = False
    wait_time = sampled([0.001])
    reset_data = [{"level": 1}]

    @task
    def use_every_method(self):
        assert self.env.observation == {"level": 1}
        assert self.env.step({"move": 2}) == ({"move": 2}, 0.25, False)
        assert self.env.state() == {"step_count": 7}
        assert self.env.call_tool("finish", {"now": True}).observation == {"finish": {"now": True}}
        assert (self.episode.reward, self.episode.done) == (0.75, True)
        failure = EnvFailure(kind="protocol", reason="why", detail="words")
        assert (failure.kind, failure.reason, failure.detail) == ("protocol", "why", "words")
        self.episode.info["marks"] = EchoClient.marks
