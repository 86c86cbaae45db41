"""Episodes as bars on a time axis, thinned so that a step of any size can be drawn."""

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
    """Takes episodes in the order of their ends. Keeps an even sample, the first failures and the straggler.

    The straggler is the episode whose index is `holder`, or else the longest.
    """

    def __init__(self, holder: int | None = None) -> None:
        self.count = 0
        self._holder = holder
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
        if self._holder is None:
            if (length_s := episode["end_s"] - episode["start_s"]) > self._longest_s:
                self._straggler, self._longest_s = (self.count, episode), length_s
        elif episode["index"] == self._holder:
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
            role, words = "longest" if self._holder is None else "straggler", _describe(episode)
            series.append(Series(role, [episode["end_s"] - zero_s], [place], "markers", "purple", [words]))
            notes.append(f"The {role} is {words}.")
        if len(shown) < self.count:
            notes.append(f"Of {self.count:,} episodes, one in {self._stride:,} is drawn, with the first that failed.")
        return Chart(title, x_label, "episodes, in order of ending", series, note=" ".join(notes), wide=True)


def _parts(episode: Episode) -> list[tuple[str, float, float]]:
    """Only each part's total is recorded, so all queueing is drawn first, even a wait at a later barrier."""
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
