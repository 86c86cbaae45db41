"""Adds episode records up into totals whose size does not grow with the run."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from envusers.analysis.drops import SessionDrops
from envusers.analysis.failure_causes import FailureCauses
from envusers.analysis.returns import ReturnHistory
from envusers.core.errors import FAILURE_KINDS
from envusers.core.findings import Finding
from envusers.core.histogram import Histogram
from envusers.core.records import OUTCOMES, EpisodeRecord
from envusers.core.results import EpisodeFigures, FailedEpisode
from envusers.core.tally import bounded

LISTED_FAILURES = 20


class EpisodeTotals:
    def __init__(self, group_size: int = 1) -> None:
        self.outcomes: Counter[str] = Counter()
        self.duration_ms = Histogram()
        """The durations of ok and failed episodes, including their time in the queue."""
        self.queue_ms = Histogram()
        self.late_ms = Histogram()
        self.returns = Histogram()
        """The returns of ok episodes. A failed episode is left out, because a failure is not a reward of zero."""
        self.turns_planned = 0
        """The number of turns that were planned for the ok episodes."""
        self.causes = FailureCauses()
        self.failed_episodes: list[FailedEpisode] = []
        self.labels: dict[str, dict[str, int]] = {}
        self.hosts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.damaged_groups: set[int] = set()
        self._group_size = group_size
        self._return_history = ReturnHistory(group_size)
        self._drops = SessionDrops()

    def add(self, records: Sequence[EpisodeRecord]) -> None:
        self.outcomes.update(record["outcome"] for record in records)
        ended = [record for record in records if record["outcome"] in ("ok", "failed")]
        self.duration_ms.add([(record["end_s"] - record["start_s"]) * 1000 for record in ended])
        self.queue_ms.add([record["queue_s"] * 1000 for record in ended])
        self.late_ms.add([record["late_s"] * 1000 for record in records if "late_s" in record])
        rewards = (record.get("reward") for record in ended if record["outcome"] == "ok")
        self.returns.add([reward for reward in rewards if reward is not None])
        self.turns_planned += sum(record.get("turns_planned", 0) for record in ended if record["outcome"] == "ok")
        for record in records:
            self._return_history.add(record)
            self._drops.add(record)
            if host := record.get("host"):
                self.hosts[host][record["outcome"]] += 1
            for name, value in record.get("labels", {}).items():
                counts = self.labels.setdefault(bounded(name, self.labels), {})
                value = bounded(value, counts)
                counts[value] = counts.get(value, 0) + 1
            if record["outcome"] == "failed":
                self._add_failure(record)

    def _add_failure(self, record: EpisodeRecord) -> None:
        failure = record["failure"]
        assert failure is not None
        self.causes.add(record, failure)
        if self._group_size > 1:
            self.damaged_groups.add(record["group"])
        if len(self.failed_episodes) < LISTED_FAILURES:
            self.failed_episodes.append(
                {"index": record["index"], "scenario": record.get("scenario"), "host": record.get("host"), **failure}
            )

    def failures_by_kind(self) -> dict[str, int]:
        """Return the number of failures of each kind, including the kinds that have not occurred."""
        failures: dict[str, int] = dict.fromkeys(FAILURE_KINDS, 0)
        for row in self.causes.rows():
            failures[row["kind"]] += row["count"]
        return failures

    def warnings(self, started: int, peak_sessions: int) -> list[Finding]:
        all_ended = self.outcomes.total() - self.outcomes["incomplete"] == started
        return [*self._return_history.warnings(all_ended=all_ended), *self._drops.warnings(peak_sessions)]

    def summarise(self, started: int, groups: int) -> EpisodeFigures:
        """The summary's keys that come from episodes. Those that have not ended count as incomplete."""
        episodes: dict[str, int] = {outcome: self.outcomes[outcome] for outcome in OUTCOMES}
        episodes["incomplete"] += started - self.outcomes.total()
        returns = self.returns.statistics()
        return {
            "episodes": {"started": started, **episodes},
            "reward": {"count": self.returns.count, **{key: returns[key] for key in ("mean", "min", "max")}},
            "failures": self.failures_by_kind(),
            "failure_rows": self.causes.rows(),
            "failed_episodes": self.failed_episodes,
            "episode": {"ms": self.duration_ms.statistics()},
            "queue": {"ms": self.queue_ms.statistics()},
            "groups": None
            if self._group_size == 1
            else {
                "size": self._group_size,
                "count": groups,
                "damaged": len(self.damaged_groups),
            },
            "groups_all_zero": None if self._group_size == 1 else self._return_history.all_zero_groups(),
            "labels": self.labels,
        }
