"""The options that say how logs are read, and the join of episodes with `--reset-data`."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from envusers.core.errors import SetupError
from envusers.core.options import Options, option
from envusers.core.settings import JOIN_ON_HELP, REWARD_FIELD_HELP
from envusers.inputs.datafiles import read_rows
from envusers.inputs.rollouts.prompt_join import PromptJoin
from envusers.inputs.values import as_key, find

ROW_NUMBER = "@row"


class RolloutOptions(Options):
    reward_field: str | None = option(None, "PATH", REWARD_FIELD_HELP)
    reset_data: str | None = option(
        None, "DATA", "The tasks, in place of those in the log: JSON, or a JSON, JSONL or CSV file."
    )
    join_on: str | None = option(None, "KEY", JOIN_ON_HELP)


class ResetRows:
    """The rows of `--reset-data`, by the key that pairs them with logged episodes. Raises SetupError."""

    def __init__(self, options: RolloutOptions, note: Callable[[str], object]) -> None:
        if options.reset_data is None:
            raise SetupError("--join-on pairs episodes with rows of reset data; give those rows with --reset-data")
        self._rows = read_rows(options.reset_data, "--reset-data", note=note)
        self._by_key: dict[str | None, dict[str, Any]] = {}
        self.log_key: str | None = None
        if options.join_on is not None:
            self._join_on(options.join_on)

    def row_for(self, fields: dict[str, Any], by_prompt: bool) -> dict[str, Any] | None:
        """The row for the episode whose record has these fields.

        Without `--join-on`, a single row suits every episode, and several are paired `by_prompt` if the format allows.
        """
        if self.log_key is None:
            if len(self._rows) == 1:
                return self._rows[0]
            if not by_prompt:
                raise SetupError(
                    f"--reset-data has {len(self._rows):,} rows, and each logged episode needs the row of its own "
                    "task; name the key that pairs them with --join-on, as in --join-on task_id"
                )
            return self._prompts.row_for(fields)
        return self._by_key.get(as_key(find(fields, self.log_key)))

    @cached_property
    def _prompts(self) -> PromptJoin:
        return PromptJoin(self._rows)

    def why_none_matched(self) -> str:
        if self.log_key is None:
            return (
                "the logged episodes are of other tasks than those of --reset-data: no prompt tells which row is "
                "theirs, and the log lacks the tasks' other fields; give the log's own tasks, or a key with --join-on"
            )
        return (
            f"no logged episode has the {self.log_key!r} of a row of --reset-data; "
            "give --join-on a key that has the same values in the log's records and in the rows"
        )

    def _join_on(self, keys: str) -> None:
        self.log_key, has_two, data_key = (part.strip() for part in keys.partition("="))
        data_key = data_key if has_two else self.log_key
        if not (self.log_key and data_key):
            raise SetupError(f"--join-on {keys!r} lacks a key; write KEY or LOGKEY=DATAKEY")
        for index, row in enumerate(self._rows):
            key = as_key(index if data_key == ROW_NUMBER else find(row, data_key))
            if key is None:
                raise SetupError(
                    f"row {index + 1} of --reset-data has no {data_key!r}; give every row that key, or name the key "
                    f"of the rows as in --join-on {self.log_key}=DATAKEY ({ROW_NUMBER} is a row's number, from 0)"
                )
            if self._by_key.setdefault(key, row) != row:
                raise SetupError(
                    f"row {index + 1} of --reset-data has the same {data_key!r} as an earlier row; "
                    "give --join-on a key that tells the tasks apart"
                )
