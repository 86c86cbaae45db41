"""Reads the files that the options of a run name."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from envusers.core.errors import SetupError
from envusers.core.options import flag
from envusers.core.records import EXPECTED_REWARD
from envusers.core.settings import Settings
from envusers.inputs.datafiles import read_rows, read_think_times
from envusers.inputs.rollouts.options import RolloutOptions
from envusers.inputs.rollouts.store import RolloutStore
from envusers.inputs.values import as_number
from envusers.workload.plans import Inputs
from envusers.workload.think import parse_think

_SAMPLED_EPISODES = 1000


@dataclasses.dataclass(frozen=True)
class Files:
    """What the options' files held when the process started. They are never read again."""

    inputs: Inputs
    ca_pem: str | None
    named_by: Settings
    notes: dict[str, list[str]]
    """Notes on a file's content, by the setting that named the file."""
    rollouts: RolloutStore | None = None

    def sent(self) -> list[object]:
        """The data that the server is sent, in which a secret may stand. Of a long log, this is a sample."""
        logs = self.rollouts
        positions = range(0, len(logs), 1 + len(logs) // _SAMPLED_EPISODES) if logs else ()
        logged = [logs.episode_at(position).get("reset") for position in positions] if logs else []
        return [self.inputs.reset_rows, self.inputs.action_rows, logged]


def read_files(settings: Settings, pause: Callable[[], object] | None = None) -> Files:
    """`pause` is called regularly while rollout logs are read, so that the caller can let other work run."""
    rollouts = None
    if settings.replay:
        rollouts = RolloutStore(settings.replay, RolloutOptions.from_options(vars(settings)), pause)
    think_file = settings.think if settings.think and parse_think(settings.think) is None else None
    notes: dict[str, list[str]] = {"reset_data": [], "action": []}
    reset_rows, action_rows = (
        read_rows(text, flag(name), note=notes[name].append)
        if (text := getattr(settings, name)) and not rollouts
        else None
        for name in notes
    )
    if settings.env and reset_rows:
        _number_expected_rewards(reset_rows)
    inputs = Inputs(reset_rows, action_rows, read_think_times(think_file) if think_file else None)
    try:
        ca_pem = Path(settings.ca_file).expanduser().read_text("ascii", "ignore") if settings.ca_file else None
    except (OSError, ValueError) as error:
        raise SetupError(
            f"--ca-file {settings.ca_file!r} cannot be read ({getattr(error, 'strerror', error)})"
        ) from None
    if ca_pem is not None and "BEGIN" not in ca_pem:
        raise SetupError(f"--ca-file {settings.ca_file!r} holds no certificate: give a PEM file")
    return Files(inputs, ca_pem, settings, notes, rollouts)


def _number_expected_rewards(rows: list[dict[str, Any]]) -> None:
    """Replace each row's expected reward with that reward and the row's number, which a mismatch must name."""
    for number, row in enumerate(rows, 1):
        if (given := row.pop(EXPECTED_REWARD, None)) not in (None, ""):
            if (reward := as_number(given)) is None:
                raise SetupError(f"--reset-data: the {EXPECTED_REWARD} of row {number} must be a number")
            row[EXPECTED_REWARD] = [reward, number]


def inputs_for(settings: Settings, files: Files) -> Inputs:
    """An option that has changed since the start came from the web form, so it may not name a file."""

    def rows(name: str, option: str, known: list[dict[str, Any]] | None) -> list[dict[str, Any]] | None:
        text = getattr(settings, name)
        if text == getattr(files.named_by, name):
            return known
        return read_rows(text, option, allow_file=False) if text else None

    same_think = settings.think == files.named_by.think
    if not same_think and settings.think and parse_think(settings.think) is None:
        raise SetupError("--think must be like lognormal:4,15 here: a file can be named only on the command line")
    return Inputs(
        rows("reset_data", "--reset-data", files.inputs.reset_rows),
        rows("action", "--action", files.inputs.action_rows),
        files.inputs.think_times_s if same_think else None,
    )
