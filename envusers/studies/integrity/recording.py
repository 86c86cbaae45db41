"""Puts requests and replies into the form in which a probe may store them.

That form can be compared between sessions, and holds no value of --reset-data, --action or a replayed log.
"""

from typing import Any

from envusers.core.secrets import digested
from envusers.protocols.replies import Reply
from envusers.studies.integrity.trace import comparable, digest_of, without_text
from envusers.users.episode import RunningEpisode
from envusers.users.hooks import Call


def recorded_request(episode: RunningEpisode, call: Call) -> Any:
    if not call.arguments:
        return None
    if episode.run.settings.replay:
        return f"<as logged, {digest_of(call.arguments[-1])}>"
    return comparable(digested(call.arguments[-1], episode.run.masks([episode])))


def recorded_reply(episode: RunningEpisode, reply: Reply) -> dict[str, Any]:
    masks = episode.run.masks([episode])
    observation = {key: comparable(digested(value, masks)) for key, value in reply.observation.items()}
    shown = without_text(observation) if episode.run.settings.replay else observation
    return {"observation": shown, "reward": reply.reward, "done": reply.done}
