"""Says what the server did with the sessions of clients that went silent or left during a call."""

from collections.abc import Sequence
from statistics import median, median_low
from typing import TypedDict

from envusers.core.text import counted
from envusers.studies.soak.leaks import Room, WaveStep

_USUAL_PING_TIMEOUT_S = 40
LEAST_SILENCE_S = _USUAL_PING_TIMEOUT_S + 2
"""A healthy server may keep a silent session for this long, so a shorter wait shows nothing."""


class SilentClients(TypedDict):
    """This is `silence` in `soak.json`."""

    sessions: int
    waited_s: float
    ended: bool
    """Whether the server had ended the silent sessions by then."""
    admitted: int | None
    """If it had not, this is how many sessions of another full batch it admitted beside them, if there was time."""


def describe_silence(
    silence: SilentClients, batch: int, training_batch: int | None = None, slots: Room | None = None
) -> str:
    """`training_batch` is the size of the user's own steps, if that is known and may differ from the soak's `batch`."""
    waited_s, admitted = silence["waited_s"], silence["admitted"]
    if silence["ended"]:
        return f"Silent sessions were tried once, and the server ended them within about {waited_s + 1:.0f} s."
    sentences = [
        f"The server still held {counted(silence['sessions'], 'session')} {waited_s:.0f} s after their clients had "
        "gone silent, as happens when a trainer's machine dies."
    ]
    if admitted is not None and admitted < batch:
        sentences.append(f"It then admitted {admitted:,} of {batch:,} new sessions, so a restarted trainer would fail.")
    elif training_batch and slots and slots.spare < 2 * training_batch:
        sentences.append(f"With {training_batch:,} held like that, a restarted trainer would exceed {slots.limit}.")
    elif admitted is not None:
        sentences.append(f"It still admitted {counted(batch, 'new session')} beside them.")
    if waited_s < LEAST_SILENCE_S:
        sentences.append(
            f"Cannot tell whether silent sessions leak, because pings usually time out after {_USUAL_PING_TIMEOUT_S} "
            "s. Raise --silent-wait to find out."
        )
    return " ".join(sentences)


def describe_kept_calls(steps: Sequence[WaveStep]) -> str | None:
    """Return a message if sessions that were left during a call were freed later than those that ended otherwise."""
    cancelled = [step for step in steps if step.ending == "mid_call" and step.episodes]
    others = [step for step in steps if step.ending not in ("mid_call", "silent") and step.episodes]
    if not cancelled or not _most_were_freed_late(cancelled) or (others and _most_were_freed_late(others)):
        return None
    return (
        "A session that is cancelled during a call keeps its slot or its worker until the call ends, here for about "
        f"{median(step.cleanup_s for step in cancelled):.1f} s. A trainer that aborts rollouts and starts new ones at "
        "once can hold twice its batch on the server."
    )


def _most_were_freed_late(steps: Sequence[WaveStep]) -> bool:
    return median_low(step.freed_late / step.episodes for step in steps) >= 0.5
