"""What is kept of a logged episode, and its form as plain data."""

from dataclasses import dataclass, field, fields
from typing import Any, Self


@dataclass(slots=True)
class LoggedCall:
    """One call of the policy. It has `name` and `arguments`, or `action`, or `text`."""

    name: str | None = None
    arguments: dict[str, Any] | None = None
    action: dict[str, Any] | None = None
    text: str | None = None
    """A move that the policy made as plain text."""
    think_s: float | None = None
    """The time that the policy took before this call."""
    same_turn: bool = False
    """Whether the policy wrote this call in one reply with the call before it."""
    refused: bool = False
    """Whether the log shows that the call was answered with an error."""
    result_digest: str | None = None
    """What `digest_result` gives for the logged result. It is None if the log has no result."""
    untyped: bool = False
    """Whether every argument is still text, because the log has no schema for the tool. See `type_arguments`."""
    own_shell: bool = False
    """Whether the command ran in a new shell, so that a `cd` or an `exit` in it did not affect the next one."""

    def to_plain(self) -> dict[str, Any]:
        return _without_defaults(self, CALL_KEYS)


@dataclass(slots=True)
class LoggedEpisode:
    calls: list[LoggedCall]
    reset: dict[str, Any] | None = None
    reward: float | None = None
    group: str | None = None
    reward_is_verifiers: bool = False
    """Whether `reward` is that of the verifier alone, and not the sum of the rewards of all calls."""
    reward_is_last: bool = False
    """Whether `reward` is that of the last call that gave one, and not the sum."""
    final_answer: str | None = None
    """The policy's last message, for a verifier that reads it."""
    reasoning: str | None = None
    """What the policy thought, for a verifier that scores that too."""
    cut: bool = False
    """Whether a limit or an error stopped the episode before its own end."""
    duration_s: float | None = None
    """How long the whole episode took, in the policy and in the server."""
    malformed_calls: int = 0
    """How many calls are left out of `calls` because they cannot be read or sent."""
    unrun_calls: int = 0
    """How many calls are left out of `calls` because the log shows that they never ran."""
    file: str = field(default="", compare=False)
    line: int = field(default=0, compare=False)
    """The line on which the episode starts, counted from 1. In a Parquet file it is the row."""

    def to_plain(self) -> dict[str, Any]:
        """The episode in envusers' own format, which leaves out `file` and `line`."""
        return _without_defaults(self, EPISODE_KEYS) | {"calls": [call.to_plain() for call in self.calls]}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Self:
        """Rebuild an episode from what `to_plain` or `RolloutStore.episode_at` gave. Nothing is checked."""
        values: dict[str, Any] = plain | {"calls": [LoggedCall(**call) for call in plain["calls"]]}
        return cls(**values)


CALL_KEYS: dict[str, object] = {key.name: key.default for key in fields(LoggedCall)}
"""The keys of a call in envusers' own format, each with the value that it has when it is left out."""
EPISODE_KEYS: dict[str, object] = {key.name: key.default for key in fields(LoggedEpisode) if key.compare}


def _without_defaults(record: object, defaults: dict[str, object]) -> dict[str, Any]:
    return {key: value for key, default in defaults.items() if (value := getattr(record, key)) != default}
