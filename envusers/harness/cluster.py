"""Decides where a master listens, and encrypts the connections to its workers with ENVUSERS_CLUSTER_KEY.

Both sides derive the same two CURVE key pairs from the key. No public key is ever published, and the master admits
only the workers' pair.
"""

import argparse
import hashlib
import os
import socket
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple, NoReturn

import gevent
import locust
import zmq
from locust.rpc import Message, zmqrpc
from locust.runners import MasterRunner
from zmq.utils import z85

from envusers.core.errors import ExitCode, SetupError
from envusers.core.hosts import is_loopback
from envusers.core.options import flag
from envusers.core.secrets import as_stored, secrets_in
from envusers.harness.locust_internals import after_parsing, before_connecting
from envusers.servers.ports import free_port

KEY_VARIABLE = "ENVUSERS_CLUSTER_KEY"

_SET_THE_KEY = f"set {KEY_VARIABLE} to the same secret on the master and on each worker"
_SHORTEST_KEY = 16
_LOCUST_PORT = 5557
_DATA_OPTIONS = ("reset_data", "action", "replay", "env")
_HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)
# ZMTP 3 begins with these 11 bytes, and the other side then names its security mechanism in bytes 12 to 31.
_GREETING = b"\xff" + bytes(8) + b"\x7f\x03"


class _KeyPair(NamedTuple):
    public: bytes
    secret: bytes


@cache
def protect_cluster() -> None:
    """Make every master and worker of this process follow the rules above. A second call does nothing."""
    locust.events.init_command_line_parser.add_listener(_on_parser)
    before_connecting(_prepare_socket)
    zmqrpc.Server = _Server  # type: ignore[misc]


def _key() -> str:
    return os.environ.get(KEY_VARIABLE, "").strip()


def _on_parser(parser: Any) -> None:
    parser.set_defaults(master_bind_host=None, master_bind_port=None, master_port=None)
    after_parsing(parser, choose_addresses)


def choose_addresses(options: argparse.Namespace) -> None:
    """Fill in the master's address and ports where the user gave none. This runs before Locust forks any worker."""
    port = options.master_bind_port or options.master_port
    forks_its_workers = options.processes and not (options.worker or options.master)
    is_alone = forks_its_workers and not port and options.master_bind_host is None
    if options.master_bind_host is None:
        options.master_bind_host = "*" if _key() and not is_alone else "127.0.0.1"
    # With a port of its own, a run neither collides with another run nor takes its workers.
    port = free_port() if is_alone else port if forks_its_workers else None
    for name in ("master_bind_port", "master_port"):
        if getattr(options, name) is None:
            setattr(options, name, port or _LOCUST_PORT)


def _is_open(bind_host: str) -> bool:
    """Whether any machine can join a master that listens at this address."""
    return not _key() and not is_loopback(bind_host.strip("[]"))


def check_open_master(runner: object, options: Mapping[str, Any], queries: Mapping[str, str]) -> None:
    """Raises SetupError if any machine can join this master, and the run has something private to send its workers.

    Locust sends every option to every worker. `queries` are those that were taken off the hosts' URLs.
    """
    if not isinstance(runner, MasterRunner) or not _is_open(bind_host := runner.master_bind_host):
        return
    private = [
        flag(name)
        for name, value in options.items()
        if value and (name in _DATA_OPTIONS or any(secrets_in({name: value})) or _would_be_changed(value))
    ]
    if private := private or (["the query of the host"] if queries else []):
        raise SetupError(
            f"{private[0]} may hold a secret, and any machine that reaches --master-bind-host {bind_host} could join "
            f"as a worker and read it: {_SET_THE_KEY}"
        )


def _would_be_changed(value: object) -> bool:
    return isinstance(value, str | list) and as_stored(value) != value


def note_for_master(bind_host: str) -> str | None:
    """Return what the user of --master should know about who can join it."""
    if _is_open(bind_host):
        return f"Any machine that reaches {bind_host} can join this run. To stop that, {_SET_THE_KEY}."
    return None if _key() else f"Only workers on this machine can join. For other machines, {_SET_THE_KEY}."


@cache
def _key_pairs(key: str) -> tuple[_KeyPair, _KeyPair]:
    """Return the master's pair and the workers'. Scrypt slows down whoever guesses at a recorded handshake."""
    if len(key) < _SHORTEST_KEY:
        _give_up(f"{KEY_VARIABLE} needs {_SHORTEST_KEY} characters or more: make one with `openssl rand -hex 16`")
    seed = hashlib.scrypt(os.fsencode(key), salt=b"envusers cluster", n=2**14, r=8, p=1, dklen=64)
    master, worker = (_KeyPair(zmq.curve_public(secret), secret) for secret in map(z85.encode, (seed[:32], seed[32:])))
    return master, worker


def _prepare_socket(connection: Any) -> None:
    own = connection.socket
    is_master = own.type == zmq.ROUTER
    if key := _key():
        master, worker = _key_pairs(key)
        if is_master:
            own.curve_secretkey, own.curve_server = master.secret, True
            requests = own.context.socket(zmq.REP)
            requests.bind("inproc://zeromq.zap.01")
            gevent.spawn(_admit_workers, requests, z85.decode(worker.public))
        else:
            own.curve_serverkey, own.curve_publickey, own.curve_secretkey = master.public, worker.public, worker.secret
    if not is_master:
        events = own.get_monitor_socket(_HANDSHAKE_FAILED | zmq.EVENT_HANDSHAKE_SUCCEEDED)
        gevent.spawn(_explain_a_refusal, own, events)


def _admit_workers(requests: Any, public_key: bytes) -> None:
    """Answer ZeroMQ's question (ZAP) whether a peer that has proved its key pair may join."""
    while True:
        version, number, *_, offered = requests.recv_multipart()
        requests.send_multipart([version, number, b"200" if offered == public_key else b"400", b"", b"", b""])


def _explain_a_refusal(own: Any, events: Any) -> None:
    """End a worker that its master refuses. ZeroMQ gives no reason, and Locust would go on trying for five minutes."""
    failures = 0
    while True:
        event, endpoint = events.recv_multipart()
        if int.from_bytes(event[:2], sys.byteorder) == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            own.disable_monitor()
            events.close()
            return
        # A proxy in front of a master that has not started yet also ends the handshake, so the master is asked.
        address = endpoint.decode().removeprefix("tcp://")
        mechanism = _mechanism_at(address)
        failures += mechanism == b"CURVE"
        if mechanism == b"CURVE" and not _key():
            problem = f"has {KEY_VARIABLE} and this worker has none"
        elif mechanism == b"NULL" and _key():
            problem = f"has no {KEY_VARIABLE} and this worker has one"
        elif failures >= 3:
            problem = f"has another {KEY_VARIABLE} than this worker"
        else:
            continue
        own.linger = 0
        _give_up(f"the master at {address} {problem}: set it to the same secret on both")


def _mechanism_at(address: str) -> bytes:
    host, _, port = address.rpartition(":")
    with suppress(OSError), socket.create_connection((host.strip("[]"), int(port)), timeout=10) as connection:
        connection.sendall(_GREETING)
        with connection.makefile("rb") as reply:
            return reply.read(32)[12:].rstrip(b"\0")
    return b""


def _give_up(message: str) -> NoReturn:
    """Gevent passes a SystemExit from any greenlet on to the main one."""
    print(f"envusers: {message}", file=sys.stderr, flush=True)
    sys.exit(ExitCode.CANNOT_START)


class _Server(zmqrpc.Server):
    """A master that any machine can join hands out no locustfile (`-f -`) with a secret in it."""

    def __init__(self, host: str, port: int) -> None:
        super().__init__(host, port)  # type: ignore[no-untyped-call]
        self._is_open = _is_open(host)

    def send_to_client(self, msg: Message) -> None:
        if self._is_open and msg.type == "locustfile" and any(secrets_in(str(msg.data).split("\\n"))):
            msg.data = {"error": f"the locustfile holds a secret: {_SET_THE_KEY}"}
        super().send_to_client(msg)
