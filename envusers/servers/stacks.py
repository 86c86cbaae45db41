"""Samples the Python stacks of a server's processes with py-spy. No variable or command line is ever kept."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress

import psutil

from envusers.analysis.stacks import Frame, Stack, Stacks
from envusers.core.server_figures import WatchedProcess
from envusers.core.text import one_line
from envusers.servers.forked import MAX_CORE_SHARE

RECORDING_S = 2
"""The length of one recording. A run takes one after another."""
TIMEOUT_S = 30

_SAMPLES_PER_SECOND = 25
_FRAME = re.compile(r"(.+?) \((.+):(\d{1,9})\)")


class StacksUnavailable(Exception):
    """The stacks cannot be sampled. The text is a clause that gives the cause and the remedy."""


def record_stacks(watched: Sequence[WatchedProcess]) -> tuple[Stacks, float]:
    """Sample these processes and their descendants for RECORDING_S seconds. Raises StacksUnavailable.

    Also returns how many seconds to wait before the next recording, so that sampling stays cheap on a large server.
    """
    if not (pids := [process["pid"] for process in watched]):
        raise StacksUnavailable("the server's process was not found: give --server-pid")
    cpu_before_s = _children_cpu_s()
    with ExitStack() as cleanup:
        # A recording does not say which threads were running, so a second one takes only those.
        recorders = [[_start(pid, cleanup, *options) for pid in pids] for options in (["--idle"], [])]
        everything, running = (sum(map(_finish, group), Counter[Stack]()) for group in recorders)
    pause_s = max(0.0, (_children_cpu_s() - cpu_before_s) / MAX_CORE_SHARE - RECORDING_S)
    return Stacks.from_recordings(everything, running), pause_s


def read_folded(text: str) -> Counter[Stack]:
    """Read py-spy's raw format: on each line, the frames from the outermost inwards, and then a count."""
    counts = Counter[Stack]()
    for line in text.splitlines():
        # A line begins with the process's quoted command line, which may hold a secret.
        frames, _, count = line.rpartition('";')[2].rpartition(" ")
        if count.isdecimal() and (stack := tuple(_frames(frames))):
            counts[stack] += int(count)
    return counts


def _frames(text: str) -> Iterator[Frame]:
    for match in filter(None, map(_FRAME.fullmatch, text.split(";"))):
        yield Frame(one_line(match[2]), int(match[3]), one_line(match[1], 100))


def _start(pid: int, cleanup: ExitStack, *options: str) -> tuple[int, subprocess.Popen[bytes]]:
    folders = [sysconfig.get_path("scripts"), os.path.dirname(sys.executable), *os.get_exec_path()]
    if (program := shutil.which("py-spy", path=os.pathsep.join(folders))) is None:
        raise StacksUnavailable("py-spy is not installed: run `pip install py-spy`")
    command = [program, "record", f"--pid={pid}", f"--duration={RECORDING_S}", f"--rate={_SAMPLES_PER_SECOND}"]
    command += ["--nonblocking", "--subprocesses", "--full-filenames", "--format=raw", "--output=/dev/stdout", *options]
    try:
        # In a session of its own, a Ctrl-C at the terminal does not cut the recording short.
        recorder = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True
        )
    except OSError as error:
        raise StacksUnavailable(f"py-spy could not be started ({error.strerror})") from None
    cleanup.enter_context(recorder)
    cleanup.callback(recorder.kill)
    return pid, recorder


def _finish(started: tuple[int, subprocess.Popen[bytes]]) -> Counter[Stack]:
    pid, recorder = started
    try:
        output, errors = (data.decode(errors="replace") for data in recorder.communicate(timeout=TIMEOUT_S))
    except subprocess.TimeoutExpired:
        raise StacksUnavailable(f"py-spy did not finish a recording within {TIMEOUT_S} s") from None
    counts = read_folded(output)
    if not counts and (recorder.returncode or "--idle" in recorder.args):  # type: ignore[operator]
        raise StacksUnavailable(_why_nothing(pid, errors))
    return counts


def _why_nothing(pid: int, errors: str) -> str:
    try:
        if psutil.LINUX:
            # Opening this file needs the same right as sampling does. Nothing is read from it.
            open(f"/proc/{pid}/mem", "rb").close()
        root = psutil.Process(pid)
        if not any(map(_runs_python, [root, *root.children(recursive=True)])):
            return f"the server ({one_line(root.name(), 80)}, pid {pid}) is not a Python program"
    except (PermissionError, psutil.AccessDenied):
        return (
            f"this user may not read the memory of process {pid}: use sudo, or give the container the capability "
            "SYS_PTRACE"
        )
    except (OSError, psutil.Error):
        return f"the server's process {pid} had exited"
    return f"py-spy could not read process {pid} ({one_line(errors.strip() or 'it gave no reason', 200)})"


def _runs_python(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        mapped = [region.path for region in process.memory_maps()] if psutil.LINUX else []
        return any("python" in os.path.basename(path).lower() for path in [process.exe(), *mapped])
    return False


def _children_cpu_s() -> float:
    times = os.times()
    return times.children_user + times.children_system
