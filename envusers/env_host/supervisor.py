"""Accepts connections and hands each to a worker process, in which the env runs.

It keeps a copy of each connection, so that it can tell the sessions of a worker how that worker died.
"""

import contextlib
import hmac
import json
import os
import resource
import selectors
import signal
import socket
import sys
import tempfile
import traceback
from collections import deque
from functools import partial

from . import CONFIG_VARIABLE, KEY_LENGTH, Config, worker
from .places import last_words

_REAP_EVERY_S = 0.1


class _Worker:
    def __init__(self, control: socket.socket) -> None:
        self.pid = 0
        self.control = control
        """Sessions go out on this socket, and their numbers come back when they have ended."""
        self.crash_file = tempfile.TemporaryFile()  # noqa: SIM115
        self.sessions: dict[int, socket.socket] = {}
        self.unsent: deque[int] = deque()


class _Supervisor:
    def __init__(self, config: Config, port: int) -> None:
        self._config = config
        # Processes are forked after the import, as in Gymnasium. The other runners import after the fork, so that the
        # threads which an import starts are still there.
        self._loaded = worker.load(config) if config["runner"] == "processes" else None
        self._most_workers = (config["workers"] or sys.maxsize) if self._loaded else 1
        self._workers: dict[int, _Worker] = {}
        self._listener = socket.create_server(("127.0.0.1", port), backlog=2**16 - 1)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ, self._accept)

    def serve(self) -> None:
        while True:
            ready = self._selector.select(_REAP_EVERY_S)
            # Workers come first, so that one which has just become free or died is known before it is chosen.
            for key, _ in sorted(ready, key=lambda each: not isinstance(each[0].data, _Worker)):
                if isinstance(key.data, _Worker):
                    self._exchange(key.data)
                else:
                    key.data()
            # The end of its control socket does not show a worker's death if the env has forked.
            while self._workers and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in self._workers:
                    self._bury(*ended)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            connection, _ = self._listener.accept()
            self._selector.register(connection, selectors.EVENT_READ, partial(self._admit, connection))

    def _admit(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)
        key, greeting = self._config["key"].encode(), b""
        with contextlib.suppress(OSError):
            greeting = connection.recv(KEY_LENGTH)
            greeting += b"" if hmac.compare_digest(greeting, key) else connection.recv(2**12, socket.MSG_DONTWAIT)
        if not hmac.compare_digest(greeting, key):
            sessions = sum(len(each.sessions) for each in self._workers.values())
            head = b"HTTP/1.0 200 OK\r\n\r\n" if key in greeting else b"HTTP/1.0 403 Forbidden\r\n\r\n"
            _say_and_close(connection, {"total_sessions": sessions} if key in greeting else {}, head)
        else:
            chosen = min(self._workers.values(), key=lambda each: len(each.sessions), default=None)
            if chosen is None or (chosen.sessions and len(self._workers) < self._most_workers):
                try:
                    chosen = self._fork(connection)
                except OSError as error:
                    return _say_and_close(connection, {"failure": "env_no_process", "words": str(error)})
            chosen.sessions[connection.fileno()] = connection
            chosen.unsent.append(connection.fileno())
            self._send_sessions(chosen)

    def _fork(self, admitted: socket.socket) -> _Worker:
        ours, theirs = socket.socketpair()
        new = _Worker(ours)
        sys.stdout.flush()
        new.pid = os.fork()
        if not new.pid:
            try:
                inherited = [admitted, ours, *(key.fileobj for key in self._selector.get_map().values())]
                for other in self._workers.values():
                    inherited += [other.crash_file, *other.sessions.values()]
                for each in (*inherited, self._selector):
                    each.close()  # type: ignore[union-attr]
                worker.main(self._config, self._loaded, theirs, new.crash_file.fileno())
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        theirs.close()
        ours.setblocking(False)
        self._workers[new.pid] = new
        self._selector.register(ours, selectors.EVENT_READ, new)
        return new

    def _send_sessions(self, to: _Worker) -> None:
        """A worker whose env holds its main thread reads nothing, so this must never wait for it."""
        with contextlib.suppress(OSError):
            while to.unsent:
                socket.send_fds(to.control, [to.unsent[0].to_bytes(worker.NUMBER_BYTES, "big")], [to.unsent[0]])
                to.unsent.popleft()
        self._selector.modify(to.control, selectors.EVENT_READ | (selectors.EVENT_WRITE if to.unsent else 0), to)

    def _exchange(self, with_worker: _Worker) -> None:
        try:
            while number := with_worker.control.recv(worker.NUMBER_BYTES):
                with_worker.sessions.pop(int.from_bytes(number, "big")).close()
        except BlockingIOError:
            return self._send_sessions(with_worker)
        except OSError:
            pass
        os.kill(with_worker.pid, signal.SIGKILL)
        self._bury(*os.waitpid(with_worker.pid, 0))

    def _bury(self, pid: int, status: int) -> None:
        dead = self._workers.pop(pid)
        self._selector.unregister(dead.control)
        with dead.control, dead.crash_file as file:
            file.seek(0)
            dump = file.read().decode(errors="replace")
        failure, words = last_words(os.waitstatus_to_exitcode(status), dump)
        print(f"envusers: process {pid} ended: {words}\n{dump}", file=sys.stderr, flush=True)
        for connection in dead.sessions.values():
            _say_and_close(connection, {"failure": failure, "words": words})


def _say_and_close(connection: socket.socket, message: dict[str, object], head: bytes = b"") -> None:
    with connection, contextlib.suppress(OSError):
        connection.setblocking(False)
        connection.send(head + json.dumps(message).encode() + b"\n")
        # Unread bytes would turn the close into a reset, which may overtake the message.
        connection.recv(2**20)


def main(port: int) -> None:
    config: Config = json.loads(os.environ.pop(CONFIG_VARIABLE))
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 2**20),) * 2)
    _Supervisor(config, port).serve()
