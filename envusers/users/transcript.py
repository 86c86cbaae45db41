"""Prints each request and reply of the episodes that --only-episode plays."""

import json
from typing import Any

from envusers.core.secrets import hide, secrets_in, worth_hiding
from envusers.core.text import duration, one_line
from envusers.protocols.replies import Reply
from envusers.users.episode import RunningEpisode
from envusers.users.hooks import Call, EpisodeHooks
from envusers.users.runner import EpisodeRunner

_LONGEST_LINE = 4000


class TranscriptHooks(EpisodeHooks):
    @classmethod
    def if_asked_for(cls, runner: EpisodeRunner) -> "TranscriptHooks | None":
        return cls(runner) if runner.run.settings.only_episode else None

    def on_call(self, episode: RunningEpisode, call: Call) -> None:
        assert self.runner.session is not None
        request = " ".join([call.op, *(self._shown(part) for part in call.arguments if part != call.op)])
        if call.failure is not None:
            reply = (
                f"FAILED, {call.failure.kind}: {self._shown(call.failure.reason)} {self._shown(call.failure.detail)}"
            )
        elif call.op == "list_tools":
            reply = self._shown([tool.name for tool in call.result])
        else:
            reply = "ok" if call.result is None else self._shown(_plain(call.result))
        latency = duration(self.runner.session.latency_ms)
        self.runner.run.post("say", f"turn {episode.turn} > {request}\n  {latency} < {reply.rstrip()}")

    def after_episode(self, episode: RunningEpisode) -> None:
        reward = "no reward" if episode.reward is None else f"the return {episode.reward:.7g}"
        self.runner.run.post("say", f"Episode {episode.index} ended as {episode.outcome}, with {reward}.")

    def _shown(self, value: Any) -> str:
        """Return the value on one line. Secrets are masked before JSON would escape some of their characters."""
        secrets = worth_hiding([*self.runner.run.secrets, *secrets_in(value)])
        value = hide(value, secrets)
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        return one_line(text, _LONGEST_LINE, secrets)


def _plain(result: Any) -> Any:
    """Return a reply as plain data. The result of a vector env has a reply for each env id."""
    if isinstance(result, Reply):
        return {key: value for key, value in result._asdict().items() if value is not None}
    return {key: _plain(reply) for key, reply in result.items()} if isinstance(result, dict) else result
