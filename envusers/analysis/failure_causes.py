"""Groups failed episodes by their cause."""

from dataclasses import dataclass, field

from envusers.analysis.error_words import wording_of
from envusers.core.errors import FailureKind
from envusers.core.records import EpisodeRecord, FailureRecord
from envusers.core.results import FailureExample, FailureRow
from envusers.core.tally import MAX_NAMES, OTHER

_MOST_EXAMPLES = 3
_MOST_STEPS = 20
_MOST_WORDINGS = 50


@dataclass
class _Cause:
    first_s: float
    last_s: float
    count: int = 0
    steps: set[int] = field(default_factory=set)
    examples: dict[str, FailureExample] = field(default_factory=dict)


class FailureCauses:
    """Two failures have the same cause if their phase, kind, code and reason are the same."""

    def __init__(self) -> None:
        self._causes: dict[tuple[str, FailureKind, str, str], _Cause] = {}

    def add(self, episode: EpisodeRecord, failure: FailureRecord) -> None:
        key = (failure["phase"], failure["kind"], failure["code"], failure["reason"])
        if key not in self._causes and len(self._causes) >= MAX_NAMES:
            key = (*key[:3], OTHER)
        end_s = episode["end_s"]
        cause = self._causes.setdefault(key, _Cause(end_s, end_s))
        cause.count += 1
        cause.first_s, cause.last_s = min(cause.first_s, end_s), max(cause.last_s, end_s)
        if episode["step"] is not None:
            cause.steps.add(episode["step"])
        wording = wording_of(failure["detail"])
        if wording in cause.examples:
            cause.examples[wording]["count"] += 1
        else:
            if len(cause.examples) >= _MOST_WORDINGS:
                del cause.examples[min(cause.examples, key=lambda each: cause.examples[each]["count"])]
            cause.examples[wording] = {
                "detail": failure["detail"],
                "count": 1,
                "index": episode["index"],
                "turn": failure["turn"],
                "scenario": episode.get("scenario"),
                "host": episode.get("host"),
            }

    def rows(self) -> list[FailureRow]:
        """One row for each cause, the most common first."""
        return [
            {
                "phase": phase,
                "kind": kind,
                "code": code,
                "reason": reason,
                "count": cause.count,
                "first_s": cause.first_s,
                "last_s": cause.last_s,
                "rl_steps": sorted(cause.steps)[:_MOST_STEPS],
                "rl_step_count": len(cause.steps),
                "examples": sorted(cause.examples.values(), key=lambda example: -example["count"])[:_MOST_EXAMPLES],
            }
            for (phase, kind, code, reason), cause in sorted(self._causes.items(), key=lambda item: -item[1].count)
        ]
