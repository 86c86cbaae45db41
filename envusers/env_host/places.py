"""Says where in the env's own code something happened."""

import os
import re
import signal
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

Place = tuple[str, int, str]
"""A file, a line and a function."""

HUNG = "Timeout ("
"""A crash file begins with this if a call never returned. The words are faulthandler's."""

_HOST = os.path.dirname(__file__) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/")
_DUMPED_FRAME = re.compile(r'File "(.*)", line (\d+),? in (.*)')


def is_env_code(file: str) -> bool:
    return not file.startswith((_HOST, "<")) and (not file.startswith(_STANDARD_LIBRARY) or "-packages/" in file)


def in_words(places: Iterable[Place], most: int = 3) -> str:
    """Describe a stack, given from the innermost call outward. The user's own files are preferred to installed ones."""
    known = [place for place in places if is_env_code(place[0])]
    own = [place for place in known if not _INSTALLED.match(place[0])]
    return ", called from ".join(
        f"{_INSTALLED.sub('', file).removeprefix(os.getcwd() + os.sep)}:{line} in {function}"
        for file, line, function in (own or known)[:most]
    )


def stack_of(frame: FrameType | None) -> Iterator[Place]:
    while frame is not None:
        yield frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name
        frame = frame.f_back


def stack_of_coroutine(coroutine: Any) -> Iterator[Place]:
    if (frame := getattr(coroutine, "cr_frame", None)) is not None:
        yield from stack_of_coroutine(coroutine.cr_await)
        yield next(stack_of(frame))


def definition_of(function: Any) -> str:
    code = getattr(getattr(function, "func", function), "__code__", None)
    return in_words([(code.co_filename, code.co_firstlineno, code.co_name)]) if code else ""


def _stack_in(text: str) -> list[Place]:
    return [(file, int(line), function) for file, line, function in _DUMPED_FRAME.findall(text)]


def describe_traceback(words: str, text: str) -> str:
    """An exception and its traceback on one line. The words are cut, so that long ones leave room for the place."""
    place = in_words(reversed(_stack_in(text)))
    return words[:180] + (place and f" (at {place})")


def describe_error(error: BaseException) -> str:
    words = f"{type(error).__name__}: {error}".removesuffix(": ")
    return describe_traceback(words, "".join(traceback.format_tb(error.__traceback__)))


def last_words(exit_code: int, dump: str) -> tuple[str, str]:
    """Return the failure's code and its description for a worker that has died. `dump` is faulthandler's."""
    threads = sorted(dump.split("\n\n"), key=lambda thread: "Current thread" not in thread)
    place = next((f" at {words}" for words in map(in_words, map(_stack_in, threads)) if words), "")
    if dump.startswith(HUNG):
        return "env_hung", f"a call was stuck{place}, and held its whole process"
    if exit_code >= 0:
        return "env_died", f"it exited with code {exit_code}{place}"
    name = next((each.name for each in signal.Signals if each == -exit_code), f"signal {-exit_code}")
    return "env_died", f"it was killed by {name}{place}"
