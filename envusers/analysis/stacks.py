"""Finds the lines of a server's code on which its calls spend their time, from samples of its Python stacks."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Annotated, Literal, NamedTuple, Self, TypedDict

from pydantic import BaseModel, Field

from envusers.core.text import one_line

FEWEST_SAMPLES = 10
"""With fewer samples of work than this, no line is named."""

_MOST_LINES = 10
_MOST_STACKS = 5000
_LEAST_SHARE = 0.01
_SHARE_OF_RUNNING = 0.1

_INSTALLED = re.compile(r".*/(?:site|dist)-packages/([^/]+)")
_STANDARD_LIBRARY = re.compile(r"<frozen |.*/lib(?:64)?/python3\.\d+t?/")
_FRAMEWORKS = {
    *("aiohttp", "anyio", "click", "fastapi", "fastmcp", "flask", "gevent", "granian", "gunicorn", "h11", "hypercorn"),
    *("mcp", "nemo_gym", "openenv", "openreward", "opentelemetry", "ors", "pydantic", "sse_starlette", "starlette"),
    *("tornado", "typer", "uvicorn", "uvloop", "verifiers", "waitress", "websockets", "werkzeug", "wsproto"),
}
_EVENT_LOOP = re.compile(r".*/(asyncio/(runners|base_events|events)|uvloop/__init__|uvicorn/(server|_compat))\.py")
# Whatever one of these functions calls is a task that the server has been given.
_TASK_RUNNERS = (
    ("concurrent/futures/thread.py", "run"),
    ("concurrent/futures/process.py", "_process_worker"),
    ("anyio/_backends/_asyncio.py", "run"),
    ("socketserver.py", "finish_request"),
    ("gevent/pywsgi.py", "run_application"),
    ("gunicorn/workers/sync.py", "handle_request"),
    ("waitress/task.py", "service"),
)

State = Literal["computing", "waiting", "blocking_loop"]
"""`blocking_loop` is waiting on the event loop's own thread, which holds up every other session."""
STATE_WORDS: dict[State, str] = {
    "computing": "computing",
    "waiting": "waiting",
    "blocking_loop": "waiting, and blocking the event loop",
}


class Frame(NamedTuple):
    file: str
    line: int
    function: str


Stack = tuple[Frame, ...]
"""The outermost frame comes first."""


class HotLine(TypedDict):
    file: str
    line: int
    function: str
    share: float
    """Its share of the time that the server's threads spent at work."""
    state: State


_Count = Annotated[int, Field(ge=0, lt=2**40)]


class _StoredStack(BaseModel, defer_build=True):
    frames: list[tuple[str, _Count, str]] = Field(min_length=1)
    samples: _Count
    running: _Count


class _StoredStacks(BaseModel, defer_build=True):
    stacks: list[_StoredStack]


@dataclass
class Stacks:
    """How often each stack was seen at work. The stacks of idle threads are left out."""

    samples: Counter[Stack] = field(default_factory=Counter)
    running: Counter[Stack] = field(default_factory=Counter)
    """How often it was seen on a core, or ready for one."""

    @classmethod
    def from_recordings(cls, everything: Mapping[Stack, int], running: Mapping[Stack, int]) -> Self:
        """Take a recording of all threads, and one of the same seconds that has only the running threads."""
        stacks = cls()
        for stack, count in running.items():
            # With only the standard library inside it, an event loop or a worker is looking for its next task.
            if any(_package(frame.file) != "" for frame in _task(stack)[0]):
                stacks.running[stack] = count
                if not _waits_in_a_task(stack):
                    stacks.samples[stack] = count
        stacks.samples.update({stack: count for stack, count in everything.items() if _waits_in_a_task(stack)})
        return stacks

    def add(self, other: "Stacks") -> None:
        """Add another recording. In a long run the rarest stacks are dropped, so that memory stays bounded."""
        self.samples = Counter(dict((self.samples + other.samples).most_common(_MOST_STACKS)))
        self.running = Counter(dict((self.running + other.running).most_common(_MOST_STACKS)))

    def dump(self) -> dict[str, list[dict[str, object]]]:
        return {
            "stacks": [
                {"frames": list(map(list, stack)), "samples": self.samples[stack], "running": self.running[stack]}
                for stack in {**self.samples, **self.running}
            ]
        }

    @classmethod
    def load(cls, text: str | bytes) -> Self:
        """Read the JSON form of `dump`. Raises ValueError if the text is something else."""
        stacks = cls()
        for stored in _StoredStacks.model_validate_json(text).stacks:
            stack = tuple(Frame(one_line(file), line, one_line(name, 100)) for file, line, name in stored.frames)
            stacks.samples[stack] += stored.samples
            stacks.running[stack] += stored.running
        return cls(+stacks.samples, +stacks.running)

    def hot_lines(self) -> list[HotLine]:
        """Credit each sample to the innermost frame of the server's own code. The largest share comes first."""
        if (total := self.samples.total()) < FEWEST_SAMPLES:
            return []
        states, counts = self.states(), _by_line(self.samples)
        return [
            HotLine(file=line.file, line=line.line, function=line.function, share=count / total, state=states[line])
            for line, count in counts.most_common(_MOST_LINES)
            if count >= _LEAST_SHARE * total
        ]

    def commonest_place(self) -> str | None:
        """Where most threads stand, with the innermost frame if that is another. One sample shows a frozen thread."""
        for line, _ in _by_line(self.samples).most_common(1):
            inner = next(stack for stack, _ in self.samples.most_common() if _credited(stack) == line)[-1]
            places = (f"{short_path(at.file)}:{at.line} in {at.function}" for at in dict.fromkeys((line, inner)))
            return ", inside ".join(places)
        return None

    def states(self) -> dict[Frame, State]:
        """Say for each credited line whether its threads compute there or wait."""
        running = _by_line(self.running)
        on_loop = _by_line({stack: count for stack, count in self.samples.items() if _task(stack)[1] == "loop"})
        # Of many threads that compute, all but one wait for the interpreter's lock. Such a line is mostly seen
        # waiting, but it also takes a good part of the time that anything runs.
        much = max(FEWEST_SAMPLES, _SHARE_OF_RUNNING * running.total())
        states: dict[Frame, State] = {}
        for line, count in _by_line(self.samples).items():
            if running[line] >= min(count / 2, much):
                states[line] = "computing"
            else:
                states[line] = "blocking_loop" if on_loop[line] > count / 2 else "waiting"
        return states

    def trimmed(self) -> Iterator[tuple[Stack, State, int]]:
        """Yield each stack without the frames that start its thread or event loop, with its state and its count."""
        states = self.states()
        for stack, count in self.samples.items():
            yield _task(stack)[0] or stack[-1:], states[_credited(stack)], count


def describe_line(line: HotLine) -> str:
    """As in "/app/env.py:30 in step (waiting)"."""
    return f"{short_path(line['file'])}:{line['line']} in {line['function']} ({STATE_WORDS[line['state']]})"


def short_path(file: str) -> str:
    """Return the path of an installed file from its package onwards, and any other path as it is."""
    return re.sub(r".*/(?:(?:site|dist)-packages|lib(?:64)?/python3\.\d+t?)/", "", file)


def _by_line(counts: Mapping[Stack, int]) -> Counter[Frame]:
    lines = Counter[Frame]()
    for stack, count in counts.items():
        lines[_credited(stack)] += count
    return lines


@lru_cache(_MOST_STACKS)
def _package(file: str) -> str | None:
    """Return the installed package that a file belongs to, "" for the standard library, or else None."""
    if "/envusers/env_host/" in file:
        return ""  # Like the standard library, the host of a Python env only runs the code that is tested.
    if installed := _INSTALLED.match(file):
        return installed[1].removesuffix(".py")
    return "" if _STANDARD_LIBRARY.match(file) else None


@lru_cache(_MOST_STACKS)
def _task(stack: Stack) -> tuple[Stack, Literal["loop", "pool"] | None]:
    """Return the frames inside the first event loop or pool of workers, and which of the two that is.

    The frames outside it only started the server. With neither, the whole stack is returned.
    """
    for depth, frame in enumerate(stack):
        if _EVENT_LOOP.fullmatch(frame.file):
            inside = stack[depth:]
            while inside and _EVENT_LOOP.fullmatch(inside[0].file):
                inside = inside[1:]
            return inside, "loop"
        # In anyio, the function that starts the event loop has the same file and name as that of a worker thread.
        starts_anyio = "/anyio/" in frame.file and depth > 0 and "/anyio/" in stack[depth - 1].file
        if not starts_anyio and any(
            frame.function.rpartition(".")[2] == function and frame.file.endswith(file)
            for file, function in _TASK_RUNNERS
        ):
            return stack[depth + 1 :], "pool"
    return stack, None


def _own_frames(frames: Stack) -> list[Frame]:
    """Return the frames of the server's own code.

    That is code that is not installed, or else the first package that is not a framework.
    """
    packages = [_package(frame.file) for frame in frames]
    own = None if None in packages else next((name for name in packages if name and name not in _FRAMEWORKS), None)
    return [frame for frame, package in zip(frames, packages, strict=True) if package == own]


def _waits_in_a_task(stack: Stack) -> bool:
    """Whether waiting here holds up a call. Elsewhere, a thread that waits is an idle worker or a background job."""
    frames, runner = _task(stack)
    # An executor may be given a function of the standard library, such as `time.sleep` or `subprocess.run`.
    in_executor = runner == "pool" and stack[-len(frames) - 1].file.endswith(_TASK_RUNNERS[0][0])
    if in_executor and all(_package(frame.file) == "" for frame in frames):
        return True
    # A framework blocks the event loop too, when it logs to a pipe that is full.
    if runner == "loop" and frames and frames[-1].file.endswith("/logging/__init__.py"):
        return True
    return runner is not None and bool(_own_frames(frames))


def _credited(stack: Stack) -> Frame:
    frames = _task(stack)[0]
    return (_own_frames(frames) or [frame for frame in frames if _package(frame.file)] or stack)[-1]
