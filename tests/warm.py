"""Starts `python -P -m envusers...` as a fork of a template, which is a process that has loaded the modules already.

Loading is most of what a short run or a server costs. After `divert_starts`, every such command that `subprocess` is
given becomes a fork, and so do those that the forks start. A fork is a child of its template, not of its starter.
If NETWORK_VARIABLE is in its environment, it enters the network namespace whose path that variable holds.
Run as a program, this file is a template.
"""

import atexit
import contextlib
import ctypes
import functools
import gc
import json
import os
import posix
import runpy
import subprocess
import sys
import tempfile
import time
import warnings
from importlib import import_module
from pathlib import Path
from select import select
from socket import AF_UNIX, SOCK_DGRAM, recv_fds, send_fds, socket

# gevent patches `os`, `select` and `socket` in the template for Locust. `posix` and the names above stay as they were.

PYTHON = (sys.executable, "-P", "-m")
NETWORK_VARIABLE = "TEST_NETWORK_NAMESPACE"
_TEMPLATE_FOR = {
    "envusers run": "locust",
    "envusers.harness.main": "locust",
    "envusers.harness.warm": "locust",
    "envusers": "command",
    "envusers.server_fixture": "server",
}
_ROOM_FOR_A_COMMAND = "-" * 1000
_MADV_POPULATE_WRITE = 23


def _template_for(command):
    if isinstance(command, list) and tuple(command[:3]) == PYTHON:
        return _TEMPLATE_FOR.get(" ".join(map(str, command[3:5]))) or _TEMPLATE_FOR.get(command[3])
    return None


@functools.cache
def _socket_folder():
    """Start the templates. Each has a socket in the folder, and exits when its standard input closes."""
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    for name in set(_TEMPLATE_FOR.values()):
        with socket(AF_UNIX, SOCK_DGRAM) as requests:
            requests.bind(f"{folder.name}/{name}")
            template = subprocess.Popen(
                [sys.executable, "-uP", __file__, name, folder.name, str(requests.fileno()), _ROOM_FOR_A_COMMAND],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[requests.fileno()],
            )
        atexit.register(template.communicate)
    return folder.name


class _Fork(subprocess.Popen):
    """It always has a session of its own. Its pid and then its exit code arrive on a pipe."""

    def __init__(self, command, folder, **options):
        self._address = f"{folder}/{_template_for(command)}"
        super().__init__(command, **options)
        if self.stdout and "locust" in sys.modules:
            # Under gevent, reading a pipe must block only the greenlet.
            self.stdout = import_module("gevent.fileobject").FileObject(self.stdout, "rb")

    def _execute_child(self, command, _executable, _preexec, _close, _pass, cwd, env, _info, _flags, _shell, *rest):
        stdin, _, _, stdout, _, stderr = pipes = rest[:6]
        streams = [own if given == -1 else given for own, given in enumerate((stdin, stdout, stderr))]
        request = [command, os.path.abspath(cwd or "."), dict(os.environ if env is None else env)]
        self._news, theirs = posix.pipe()
        with socket(AF_UNIX, SOCK_DGRAM) as template:
            template.connect(self._address)
            send_fds(template, [json.dumps(request, default=str).encode()], [*streams, theirs])
        posix.close(theirs)
        self._close_pipe_fds(*pipes)
        self.pid = int(posix.read(self._news, 8))
        posix.set_blocking(self._news, False)

    def poll(self):
        with self._waitpid_lock, contextlib.suppress(BlockingIOError):
            if self.returncode is None:
                self.returncode = int(posix.read(self._news, 8))
                posix.close(self._news)
        return self.returncode

    def wait(self, timeout=None):
        began = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() > began + timeout:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.02)
        return self.returncode


def divert_starts(find_folder=_socket_folder):
    class Popen(subprocess.Popen):
        def __new__(cls, args, *_, **options):
            return _Fork(args, find_folder(), **options) if _template_for(args) else super().__new__(cls)

    subprocess.Popen = Popen


def _load_locust():
    import_module("envusers.harness.warm").load()
    assert "envusers.harness.listeners" not in sys.modules


def _load_command():
    for name in ("api.commands", "cli.main", "cli.study", "cli.suite"):
        import_module(f"envusers.{name}")
    import_module("envusers.core.settings").Settings()
    import_module("envusers.runs.page").page_template()


def _load_server():
    os.environ["SSL_CERT_FILE"] = os.devnull
    for name in ("main", "processes"):
        import_module(f"envusers.server_fixture.{name}")


def _answer_until_forked(requests):
    """Returns only in a fork, with its request and its descriptors."""
    forks = {}
    while True:
        ready = select([sys.stdin, requests, *forks], [], [])[0][0]
        if ready is sys.stdin:
            posix._exit(0)
        if ready in forks:
            pid, news = forks.pop(ready)
            with contextlib.suppress(BrokenPipeError):
                posix.write(news, b"%8d" % os.waitstatus_to_exitcode(posix.waitpid(pid, 0)[1]))
            finished = [ready, news]
        else:
            request, descriptors, *_ = recv_fds(requests, 2**17, 4)
            if not (pid := posix.fork()):
                for descriptor in (requests.detach(), *forks, *(news for _, news in forks.values())):
                    posix.close(descriptor)
                return json.loads(request), descriptors
            *finished, news = descriptors
            forks[posix.pidfd_open(pid)] = pid, news
        for descriptor in finished:
            posix.close(descriptor)


def _become(command, cwd, environment, descriptors):
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    if namespace := environment.get(NETWORK_VARIABLE):
        with open(namespace) as file:
            if ctypes.CDLL(None).setns(file.fileno(), 0):
                raise OSError(f"cannot enter {namespace}")
    _show_as(command)
    *streams, news = descriptors
    for own, given in enumerate(streams):
        posix.dup2(given, own)
    posix.write(news, b"%8d" % os.getpid())
    for descriptor in descriptors:
        posix.close(descriptor)


def _show_as(command):
    """Replace the command line in /proc, by which the monitor names a server and tells it from its parent."""
    start, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[45:47])
    # Linux reads up to the first NUL if the last byte is not one.
    title = os.fsencode(" ".join(command))[: end - start - 2] + b"\0"
    ctypes.memmove(start, title.ljust(end - start), end - start)


def _copy_shared_memory():
    """Otherwise a server's memory would grow as it writes to the template's pages, and that looks like a leak."""
    madvise = ctypes.CDLL(None).madvise
    for span, access, *_ in map(str.split, Path("/proc/self/maps").read_text().splitlines()):
        if access == "rw-p":
            start, end = (int(address, 16) for address in span.split("-"))
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_POPULATE_WRITE)


def _run(module, *arguments):
    if module == "envusers" and arguments[0] == "run":
        module, *arguments = import_module("envusers.launch.command").locust_command(list(arguments[1:]))[3:]
    sys.argv = [module, *arguments]
    if module == "envusers.server_fixture":
        _copy_shared_memory()
    if module == "envusers.harness.main":
        sys.modules[module].main(arguments)
    elif module == "envusers.harness.warm":
        sys.modules[module].serve()
    else:
        warnings.filterwarnings("ignore", ".* found in sys.modules after import", RuntimeWarning)
        runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    name, folder, descriptor, _ = sys.argv[1:]
    {"locust": _load_locust, "command": _load_command, "server": _load_server}[name]()
    divert_starts(lambda: folder)
    gc.freeze()
    request, descriptors = _answer_until_forked(socket(fileno=int(descriptor)))
    _become(*request, descriptors)
    _run(*request[0][3:])
