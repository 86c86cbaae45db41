"""Takes a rollout log or a task file that is posted with the start form. A visitor never names a path."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import gevent
from werkzeug.datastructures import FileStorage
from werkzeug.utils import secure_filename

from envusers.core.errors import SetupError
from envusers.core.settings import Settings
from envusers.core.text import one_line
from envusers.inputs.datafiles import read_rows
from envusers.inputs.option_files import Files, read_files

MOST_BYTES = 2**30
"""The most that one POST may hold."""

_OPTIONS = ("replay", "reset_data")
_READ_TOGETHER = (*_OPTIONS, "reward_field", "join_on")
_PAUSE_S = 0.001


def with_uploads(given: Files, settings: Settings, uploads: Mapping[str, FileStorage]) -> Files:
    """Return the files of the command line, with the uploads in place of their options. Raises SetupError.

    An upload is read at once and then deleted. In `named_by`, its option has the file's own name.
    """
    if others := uploads.keys() - _OPTIONS:
        raise SetupError(f"only {' and '.join(_OPTIONS)} can be uploaded, and not {one_line(min(others), 40)!r}")
    options = {name: getattr(settings, name) for name in _READ_TOGETHER} | {"replay": given.named_by.replay}
    if not uploads and (not given.rollouts or all(getattr(given.named_by, name) == options[name] for name in options)):
        return given
    if settings.reset_data and settings.reset_data != given.named_by.reset_data and "reset_data" not in uploads:
        read_rows(settings.reset_data, "--reset-data", allow_file=False)
    with TemporaryDirectory(prefix="envusers-") as root:
        # Some formats look for files beside the log and in the folders above it. These hold nothing else.
        folders = {name: Path(root, name, "a", "b", "c") for name in uploads}
        names = {name: secure_filename(upload.filename or "")[-100:] or name for name, upload in uploads.items()}
        paths = {name: str(folders[name] / names[name]) for name in uploads}
        try:
            for name, upload in uploads.items():
                folders[name].mkdir(parents=True)
                upload.save(paths[name])
            read = read_files(Settings.from_options(options | paths), partial(gevent.sleep, _PAUSE_S))
        except OSError as error:
            raise SetupError(f"the upload cannot be saved: {error.strerror}") from None
        except SetupError as error:
            message = str(error)
            for folder in folders.values():
                message = message.replace(f"{folder}/", "")
            raise SetupError(message) from None
    shown = Settings.from_options(options | names)
    return dataclasses.replace(
        given,
        inputs=dataclasses.replace(given.inputs, reset_rows=read.inputs.reset_rows),
        named_by=given.named_by.model_copy(update={name: getattr(shown, name) for name in _READ_TOGETHER}),
        notes=given.notes | {"reset_data": read.notes["reset_data"]},
        rollouts=read.rollouts,
    )
