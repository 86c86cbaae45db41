"""Writes the episodes of logs in envusers' own format."""

import gzip
import os
import tempfile
from pathlib import Path

import orjson

from envusers.core.errors import SetupError
from envusers.inputs.rollouts.options import RolloutOptions
from envusers.inputs.rollouts.reading import LogReading, Paths
from envusers.inputs.rollouts.summary import LogSummary


def export_logs(paths: Paths, destination: str, options: RolloutOptions | None = None) -> LogSummary:
    """Write one episode a line, in the order of the logs. Raises SetupError, and then leaves `destination` as it was.

    Only its owner can read the file, since arguments and reset data can hold secrets.
    """
    reading = LogReading(paths, options)
    target = Path(os.path.realpath(os.path.expanduser(destination)))
    _check_target(reading, target, destination)
    try:
        with tempfile.TemporaryDirectory(prefix=".envusers-", dir=target.parent) as folder:
            draft = Path(folder, target.name)
            draft.touch(0o600)
            with gzip.open(draft, "wb") if destination.endswith(".gz") else open(draft, "wb") as file:
                for episode in reading.episodes():
                    file.write(orjson.dumps(episode.to_plain(), option=orjson.OPT_APPEND_NEWLINE))
            # The files that belong to a log become known only as it is read.
            _check_target(reading, target, destination)
            draft.replace(target)
    except OSError as error:
        raise SetupError(
            f"--export {destination!r} cannot be written ({error.strerror}); choose another path"
        ) from None
    return reading.summary


def _check_target(reading: LogReading, target: Path, destination: str) -> None:
    if reading.files.is_input(target):
        raise SetupError(f"--export {destination!r} is one of the input files; choose another path")
    if os.path.exists(target) and not os.path.isfile(target):
        raise SetupError(f"--export {destination!r} is not an ordinary file; give a path such as episodes.jsonl")
