"""One pass over rollout logs, which yields their episodes and sums them up."""

import hashlib
import os
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import orjson

from envusers.core.errors import SetupError
from envusers.core.text import counted, one_line
from envusers.inputs.rollouts.database import DiskMap, explaining_a_full_disk
from envusers.inputs.rollouts.episodes import LoggedEpisode
from envusers.inputs.rollouts.files import LogFile, LogFiles
from envusers.inputs.rollouts.formats import READERS
from envusers.inputs.rollouts.formats.own import OwnReader
from envusers.inputs.rollouts.formats.reader import BadRecord, Caveat, Found, Reader
from envusers.inputs.rollouts.options import ResetRows, RolloutOptions
from envusers.inputs.rollouts.records import Unreadable
from envusers.inputs.rollouts.summary import LogSummary
from envusers.inputs.values import as_number, as_object, can_be_sent, find, valid_unicode

Paths = Sequence[str | os.PathLike[str]]

_PAUSE_EVERY_S = 0.05
_TRIED_RECORDS = 1000
"""A file is given up if this many records at its start are all of no use."""
_UNKNOWN_LAYOUT = (
    "this is not the layout of a rollout log that envusers knows; "
    'convert the log to lines such as {"calls": [{"name": "add", "arguments": {"n": 2}}]}'
)
_UNSENDABLE_RESET = (
    "The task of {} holds a value that cannot be sent, such as NaN or an integer over 64 bits, and is left out."
)


class _UnknownLayout(Unreadable):
    """A record that is valid JSON and that no reader recognizes."""


class _Completed(NamedTuple):
    format: str
    episode: LoggedEpisode
    caveat: str | None


class LogReading:
    """Reads logs once, as a stream. `summary` is complete when `episodes()` has ended.

    `pause` is called every 50 ms or so, so that the caller can let other work run. One record is
    always parsed in one piece.
    """

    def __init__(
        self, paths: Paths, options: RolloutOptions | None = None, pause: Callable[[], object] | None = None
    ) -> None:
        self.summary = LogSummary()
        self._options = options = options or RolloutOptions()
        self._pause, self._next_pause_s = pause, 0.0
        self._paths = paths
        self.files = LogFiles(paths, self.pause_if_due)
        self._reset_rows = None
        if options.reset_data is not None or options.join_on is not None:
            self._reset_rows = ResetRows(options, self.summary.notes.append)
            self.files.remember(Path(os.path.expanduser(options.reset_data or "")))
        self._other_files: list[str] = []
        self._hash = hashlib.blake2b(digest_size=16)
        self.first_of_group = DiskMap()
        """The number of each group's first episode, counted from 0. It is closed when `episodes()` has ended."""

    def pause_if_due(self) -> None:
        if self._pause is not None and time.monotonic() >= self._next_pause_s:
            self._pause()
            self._next_pause_s = time.monotonic() + _PAUSE_EVERY_S

    def episodes(self) -> Iterator[LoggedEpisode]:
        """Yield the episodes in the order of the logs.

        A record that cannot be read is left out and named in the summary. Raises SetupError if a file that the user
        named has no episode, if there is none at all, or if an option fits none of them.
        """
        with explaining_a_full_disk(), closing(self.first_of_group):
            for file in self.files.logs:
                for reader_name, episode, caveat in _without_stray_replies(self._episodes_in(file)):
                    self.pause_if_due()
                    if episode.group is not None:
                        self.first_of_group.add(episode.group, self.summary.episodes)
                    self._hash.update(orjson.dumps(episode.to_plain(), option=orjson.OPT_SORT_KEYS))
                    self.summary.add_episode(episode, reader_name, caveat)
                    yield episode
        for path, unreadable in self.files.problems:
            self.summary.add_problem(_message(path, unreadable))
        self.summary.groups, self.summary.digest = len(self.first_of_group), self._hash.hexdigest()
        self._check_outcome()

    def _episodes_in(self, file: LogFile) -> Iterator[_Completed]:
        # Problems are held back until an episode has shown that the file is a log.
        problems: list[Unreadable] = []
        is_log = False
        for found in _read_file(file.path, self.files):
            if isinstance(found, Unreadable):
                problems.append(found)
            else:
                self.summary.files += not is_log
                is_log = True
                yield self._completed(*found)
            if is_log:
                for problem in problems:
                    self.summary.add_problem(_message(file.path, problem))
                problems.clear()
            elif len(problems) == _TRIED_RECORDS:
                break
        if is_log:
            return
        first = problems[0] if problems else Unreadable(1, "the file holds no episode; give a log that has one")
        if file.was_named:
            raise SetupError(_message(file.path, first))
        if isinstance(first, _UnknownLayout):
            self._other_files.append(f"{_shown(file.path)}, line {first.line}")
        else:
            self.summary.add_problem(_message(file.path, first))

    def _completed(self, reader: Reader, found: Found) -> _Completed:
        """Apply the options to an episode."""
        episode, fields, caveat = found
        episode.file = valid_unicode(str(reader.path))
        supplied = set()
        if self._options.reward_field is not None:
            episode.reward = as_number(find(fields, self._options.reward_field))
            episode.reward_is_verifiers = episode.reward_is_last = False
            supplied.add("reward")
        if episode.reset is not None and not can_be_sent(episode.reset):
            episode.reset, caveat = None, Caveat(_UNSENDABLE_RESET, "reset")
        if self._reset_rows is not None:
            if (row := self._reset_rows.row_for(fields, reader.joins_on_prompt)) is None:
                self.summary.unmatched_episodes += 1
            else:
                episode.reset = row
                supplied.add("reset")
        if episode.group is not None and not reader.groups_span_files and self.summary.files > 1:
            episode.group += f" in file {self.summary.files}"
        return _Completed(reader.name, episode, caveat.sentence if caveat and caveat.about not in supplied else None)

    def _check_outcome(self) -> None:
        summary, options = self.summary, self._options
        if not summary.episodes:
            causes = summary.problems + [f"{place}: {_UNKNOWN_LAYOUT}" for place in self._other_files]
            where = ", ".join(_shown(path) for path in self._paths)
            raise SetupError(
                f"no rollout log was found in {where}: {causes[0]}"
                if causes
                else f"no rollout log was found in {where}; give a JSON, JSONL or Parquet log, or a folder with one"
            )
        if options.reward_field is not None and not summary.has_rewards:
            raise SetupError(
                f"--reward-field {options.reward_field!r} is not a number in any logged episode; "
                "give the path of a number in the log's records, as in metrics.env_reward"
            )
        if self._reset_rows is not None and summary.unmatched_episodes == summary.episodes:
            raise SetupError(self._reset_rows.why_none_matched())
        if self._other_files:
            summary.notes.append(
                f"Skipped {counted(len(self._other_files), 'file')} without the layout of a rollout log: "
                f"{'; '.join(self._other_files[:3])}{' and others' * (len(self._other_files) > 3)}."
            )


def summarize_logs(paths: Paths, options: RolloutOptions | None = None) -> LogSummary:
    """Raises SetupError."""
    reading = LogReading(paths, options)
    for _ in reading.episodes():
        pass
    return reading.summary


def _without_stray_replies(found: Iterator[_Completed]) -> Iterator[_Completed]:
    """Drop the text moves of a file that has a tool call. Its episodes without a call just gave an answer.

    From the first text move on, the episodes wait on disk until a tool call or the end of the file settles that.
    """
    has_tool_calls = False
    with closing(DiskMap()) as waiting:
        for each in found:
            has_tool_calls = any(call.name for call in each.episode.calls)
            if waiting or (not has_tool_calls and each.format != OwnReader.name and each.episode.calls):
                waiting.add(str(len(waiting)), pickle.dumps(each))
            else:
                yield each
            if has_tool_calls:
                break
        for each in chain((pickle.loads(waiting.get(str(number))) for number in range(len(waiting))), found):
            if has_tool_calls and each.format != OwnReader.name:
                each.episode.calls = [call for call in each.episode.calls if call.text is None]
            yield each


def _read_file(path: Path, files: LogFiles) -> Iterator[tuple[Reader, Found] | Unreadable]:
    """Give each record to the first reader that recognizes it."""
    readers = [reader_class(path, files) for reader_class in READERS]
    with ExitStack() as stack:
        for reader in readers:
            stack.callback(reader.close)
        for record in files.records(path):
            if isinstance(record, Unreadable):
                yield record
                continue
            fields = as_object(record.value)
            chosen = next((reader for reader in readers if reader.recognizes(fields)), None)
            if chosen is None:
                yield _UnknownLayout(record.line, _UNKNOWN_LAYOUT)
                continue
            try:
                for found in chosen.read(fields, record.line):
                    yield chosen, found
            except BadRecord as error:
                yield Unreadable(record.line, str(error))
        for reader in readers:
            for found in reader.finish():
                yield reader, found


def _message(path: Path, unreadable: Unreadable) -> str:
    return f"{_shown(path)}, line {unreadable.line}: {unreadable.problem}"


def _shown(path: str | os.PathLike[str]) -> str:
    return one_line(os.fspath(path), 4096)
