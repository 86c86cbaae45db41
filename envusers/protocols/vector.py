"""A fixed pool of envs behind batched `/reset` and `/step` routes, addressed by env id."""

from collections.abc import Iterator, Mapping
from typing import Any

from envusers.core.errors import SetupError
from envusers.core.settings import Settings
from envusers.protocols.descriptor import ENDINGS, Protocol, Traits
from envusers.protocols.detect import Detector
from envusers.protocols.http_client import HttpClient
from envusers.protocols.openenv_replies import validation_words
from envusers.protocols.replies import Reply, read_reward
from envusers.transport.messages import decode, json_of, malformed
from envusers.transport.target import Target


class VectorClient(HttpClient):
    @classmethod
    def inspect(cls, target: Target) -> dict[str, Any]:
        settings = target.settings
        timeout_s = min(10.0, settings.client_timeout, settings.connect_timeout)
        health, info = target.get_json("/healthz", timeout_s), target.get_json("/info", timeout_s)
        envs = health.get("env_instances") if isinstance(health, dict) else None
        if not isinstance(envs, int):
            raise SetupError(f"{target.name} gave no env count at /healthz: check that it is a vector env server")
        space = info.get("action_space") if isinstance(info, dict) else None
        actions = space.get("actions") if isinstance(space, dict) else None
        facts: dict[str, Any] = {"envs": envs}
        if isinstance(actions, list) and actions and all(isinstance(action, str) for action in actions):
            properties = {"action_type": {"enum": actions}}
            facts["action_schema"] = {"type": "object", "properties": properties, "required": ["action_type"]}
        return facts

    def reset_batch(self, data: Mapping[int, Mapping[str, Any]]) -> dict[int, Reply]:
        # The server takes an empty list to mean every env, those of other users included.
        assert data
        answer = self.post("/reset", {"items": [{**item, "env_id": env_id} for env_id, item in data.items()]})
        return {env_id: Reply(item) for env_id, item in _by_env(answer.get("observations"), data).items()}

    def step_batch(self, actions: Mapping[int, Mapping[str, Any]]) -> dict[int, Reply]:
        batch = [{**action, "env_id": env_id} for env_id, action in actions.items()]
        status, body = self.exchange("POST", "/step", {"actions": batch})
        if status == 422:
            # The whole batch is validated first, so no env has moved.
            words = validation_words(decode(body).get("detail"))
            return {env_id: Reply({"error": words}, agent_error=words) for env_id in actions}
        results = _by_env(json_of(status, body).get("results"), actions)
        return {env_id: _read_result(result) for env_id, result in results.items()}


def _by_env(items: object, asked: Mapping[int, object]) -> dict[int, dict[str, Any]]:
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise malformed("the reply has no list of results", items)
    if (answered := [item.get("env_id") for item in items]) != list(asked):
        raise malformed("the reply is for other envs than were asked for", answered)
    return dict(zip(asked, items, strict=True))


def _read_result(result: dict[str, Any]) -> Reply:
    observation, reward, done = result.get("observation"), result.get("reward"), result.get("done")
    if not isinstance(observation, dict) or not isinstance(done, bool):
        raise malformed("a result lacks its observation or done flag", result)
    if isinstance(info := result.get("info"), dict) and info.get("error"):
        # A reply has no place for `info`, and the error must not be lost with it.
        observation = {**observation, "error": info["error"]}
    return Reply(observation, read_reward(reward.get("total", reward) if isinstance(reward, dict) else reward), done)


def _detect(detector: Detector) -> bool:
    """`/reset` is never tried, because an empty one resets every env, even those that are in use."""
    health = detector.get_json("/healthz")
    has_envs = isinstance(health.get("env_instances"), int)
    return has_envs and ("queue_depths" in health or bool(detector.get_json("/info")))


def _queue_depth(target: Target, timeout_s: float) -> dict[str, object]:
    match target.get_json("/healthz", timeout_s):
        case {"queue_depths": dict(depths)} if all(type(depth) is int for depth in depths.values()):
            return {"queue_depth": sum(depths.values())}
    return {}


def _refused_options(settings: Settings) -> Iterator[str]:
    refused = {
        "--shape lockstep": (settings.shape == "lockstep", "a batch of envs already steps in one call, so use -u 1"),
        "--arrival-rate": (settings.arrival_rate, "envs are reset between batches, not at arrival times"),
        "--abort-style": (settings.abort_style != "close", "an env has no connection of its own to drop"),
        "--verify": (settings.verify, "they have no tools"),
    }
    return (f"{option} does not apply to vector envs: {why}" for option, (given, why) in refused.items() if given)


VECTOR = Protocol(
    "vector",
    "the batched vector env protocol",
    VectorClient,
    "envusers.locustfiles.vector",
    _detect,
    lambda target: Traits(
        has_sessions=False,
        pool_size=target.facts["envs"],
        endings=ENDINGS[:1],
        why_no_other_endings="a vector env has no connection of its own to drop",
    ),
    user="VectorEnvUser",
    batched=True,
    bundled_server=lambda episodes: ["--env", "vector", "--num-envs", str(max(episodes, 1))],
    server_figures=_queue_depth,
    refused_options=_refused_options,
)
