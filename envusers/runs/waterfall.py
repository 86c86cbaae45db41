"""Draws episodes as bars on a time axis. Of a large step, only a sample is drawn."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from envusers.core.text import counted, duration
from envusers.runs.page import Chart, Color, Series

_MOST_BARS = 240
_MOST_FAILED_BARS = 60
_COLORS: dict[str, Color] = {
    "queued": "grey",
    "connect and reset": "orange",
    "ok": "blue",
    "aborted": "teal",
    "incomplete": "olive",
    "failed": "red",
}

Episode = Mapping[str, Any]


class Waterfall:
    """Keeps an evenly spaced sample of the episodes, the first failures and the straggler.

    Add episodes in the order in which they ended. The straggler is the episode that the step waited for. Its index is
    `straggler`, and if that is None the longest episode is marked.
    """

    def __init__(self, straggler: int | None = None) -> None:
        self.count = 0
        self._straggler_index = straggler
        self._stride = 1
        self._sample: list[tuple[int, Episode]] = []
        self._failed: list[tuple[int, Episode]] = []
        self._straggler: tuple[int, Episode] | None = None
        self._longest_s = -1.0

    def add(self, episode: Episode) -> None:
        self.count += 1
        if self.count % self._stride == 0:
            self._sample.append((self.count, episode))
            if len(self._sample) > _MOST_BARS:
                self._sample, self._stride = self._sample[1::2], self._stride * 2
        if episode["outcome"] == "failed" and len(self._failed) < _MOST_FAILED_BARS:
            self._failed.append((self.count, episode))
        if self._straggler_index is None:
            if (length_s := episode["end_s"] - episode["start_s"]) > self._longest_s:
                self._straggler, self._longest_s = (self.count, episode), length_s
        elif episode["index"] == self._straggler_index:
            self._straggler = (self.count, episode)

    def chart(self, title: str, x_label: str, zero_s: float | None = None) -> Chart:
        """Times count from `zero_s`, or else from the earliest start shown."""
        shown = dict([*self._sample, *self._failed, *filter(None, [self._straggler])])
        if zero_s is None:
            zero_s = min((episode["start_s"] for episode in shown.values()), default=0.0)
        bars: defaultdict[str, list[tuple[tuple[float, float], int, str]]] = defaultdict(list)
        for place, episode in shown.items():
            words = _describe(episode)
            for part, begin_s, end_s in _parts(episode):
                bars[part].append(((round(begin_s - zero_s, 4), round(end_s - zero_s, 4)), place, words))
        series = []
        for part, color in _COLORS.items():
            if part in bars:
                spans, places, hover = zip(*bars[part], strict=True)
                series.append(Series(part, spans, places, "spans", color, hover))
        notes = []
        if self._straggler:
            place, episode = self._straggler
            role, words = "longest" if self._straggler_index is None else "straggler", _describe(episode)
            series.append(Series(role, [episode["end_s"] - zero_s], [place], "markers", "purple", [words]))
            notes.append(f"{'The longest is' if self._straggler_index is None else 'The step waited for'} {words}.")
        if len(shown) < self.count:
            notes.append(f"One in {self._stride:,} of the {self.count:,} episodes is drawn, and the first failures.")
        return Chart(title, x_label, "episodes, in order of ending", series, note=" ".join(notes), wide=True)


def _parts(episode: Episode) -> list[tuple[str, float, float]]:
    """Split an episode into bars. Only its total wait is recorded, so all of that is drawn at the start."""
    start_s, end_s, op_s = episode["start_s"], episode["end_s"], episode.get("op_s", {})
    admitted_s = min(end_s, start_s + episode["queue_s"])
    opened_s = min(end_s, admitted_s + op_s.get("connect", 0.0) + op_s.get("reset", 0.0))
    if episode["outcome"] == "failed" and not episode.get("turns"):
        opened_s = admitted_s
    waits = [("queued", start_s, admitted_s), ("connect and reset", admitted_s, opened_s)]
    return [*(wait for wait in waits if wait[2] > wait[1]), (episode["outcome"], opened_s, end_s)]


def _describe(episode: Episode) -> str:
    scenario = f" ({episode['scenario']})" if episode.get("scenario") else ""
    words = f"episode {episode['index']}{scenario}: {episode['outcome']}"
    words += f" after {duration((episode['end_s'] - episode['start_s']) * 1000)}"
    if "turns" in episode:
        words += f" and {counted(episode['turns'], 'turn')}"
    if failure := episode.get("failure"):
        return f"{words}, {failure['kind']} in {failure['phase']}"
    if call := episode.get("slowest"):
        return f"{words}, slowest call {call['tool'] or call['op']} at {duration(call['ms'])}"
    return words
