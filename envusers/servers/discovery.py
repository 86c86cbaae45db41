"""Finds the processes of a server on this machine from the port that it listens on."""

import os
import re
import socket
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import TypeAlias

import psutil

from envusers.core.server_figures import WatchedProcess
from envusers.core.text import one_line

_Address: TypeAlias = IPv4Address | IPv6Address

# A shell or an init process can inherit a listening socket, or pass one on, without being the server.
_NOT_SERVERS = {
    *("sh", "ash", "bash", "csh", "dash", "fish", "ksh", "tcsh", "zsh", "cmd", "powershell", "pwsh"),
    *("init", "launchd", "systemd"),
}
# These relay connections to a server that runs elsewhere.
_PROXIES = {
    *("com.docker.backend", "docker-proxy", "kubectl", "rootlesskit", "rootlessport", "socat", "ssh", "sshd"),
    *("apache2", "cache-main", "caddy", "cloudflared", "envoy", "haproxy", "httpd", "lighttpd", "linkerd2-proxy"),
    *("nginx", "openresty", "pasta", "slirp4netns", "squid", "stunnel", "stunnel4", "toxiproxy-server", "traefik"),
    "varnishd",
}
_SCRIPT = re.compile(r"(?:^|/)([\w.-]+\.(?:py|[cm]?js))$")
_TCP_LISTEN = "0A"
_MOST_SEARCHED = 16


def is_local(hostname: str) -> bool:
    """Whether ``hostname`` is loopback or one of this machine's addresses. False if it does not resolve."""
    addresses = _resolve(hostname)
    return any(address.is_loopback for address in addresses) or not _own_addresses().isdisjoint(addresses)


def find_listeners(hostname: str | None, port: int) -> list[int]:
    """Return the root pids of the server at ``hostname`` and ``port``; a hostname of None means any local address.

    These are all of its workers, and their supervisor if that is the same program. The list is empty if the server is
    remote, not running, or not ours to inspect. It never holds the calling process.
    """
    if hostname is not None and not is_local(hostname):
        return []
    holders = _holders_from_proc(port) if psutil.LINUX else _holders_from_psutil(port)
    pids = set[int]().union(*holders.values()) if hostname is None else _holders_reached(holders, _resolve(hostname))
    workers = []
    for pid in pids - {os.getpid()}:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if _program(process) not in _NOT_SERVERS:
                workers.append(process)
    return sorted({worker.pid for worker in workers} | _supervisors(workers))


def listening_at(pid: int) -> list[tuple[str, int]]:
    """The addresses and ports at which a process listens, or else those of the first descendant that does."""
    with suppress(psutil.Error):
        for process in _tree_from(psutil.Process(pid)):
            with suppress(psutil.Error):
                bound = [each.laddr for each in process.net_connections("tcp") if each.status == psutil.CONN_LISTEN]
                if found := sorted((str(_resolve(each[0])[0]), each[1]) for each in bound if each):
                    return found
    return []


def _tree_from(root: psutil.Process) -> Iterator[psutil.Process]:
    yield root
    yield from root.children(recursive=True)[:_MOST_SEARCHED]


def describe_processes(roots: Iterable[psutil.Process]) -> list[WatchedProcess]:
    """Name those of ``roots`` that are not children of another. Of a command line, only the script's name is used."""
    by_pid = {root.pid: root for root in roots}
    described = []
    for pid, root in sorted(by_pid.items()):
        with suppress(psutil.Error):
            if root.ppid() not in by_pid:
                name = one_line(f"{root.name()} {_script(root)}", 80)
                described.append(WatchedProcess(name=name, pid=pid, proxy=_program(root) in _PROXIES))
    return described


def _program(process: psutil.Process) -> str:
    return process.name().lower().removesuffix(".exe")


def _script(process: psutil.Process) -> str:
    with suppress(psutil.Error):
        match [word for word in process.cmdline()[1:] if word not in ("-u", "-P", "-B", "-O")]:
            case ["-m", module, *_] if _program(process).startswith("python"):
                return f"-m {module}"
            case [first, *_] if script := _SCRIPT.search(first):
                return script[1]
    return ""


def _resolve(hostname: str) -> list[_Address]:
    """Return the addresses that a client would try, in its order."""
    try:
        # An address needs no resolver. That matters in a fork, where gevent's resolver cannot run.
        addresses = [_parse_address(hostname.strip("[]"))]
    except ValueError:
        try:
            found = socket.getaddrinfo(hostname, None, type=socket.SOCK_STREAM)
        except (OSError, ValueError):
            return []
        addresses = [_parse_address(str(entry[4][0])) for entry in found]
    # Connecting to the wildcard address reaches loopback.
    return [ip_address("::1" if a.version == 6 else "127.0.0.1") if a.is_unspecified else a for a in addresses]


def _parse_address(text: str | bytes) -> _Address:
    address = ip_address(text.partition("%")[0] if isinstance(text, str) else text)
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


def _own_addresses() -> set[_Address]:
    entries = [entry for interface in psutil.net_if_addrs().values() for entry in interface]
    return {_parse_address(entry.address) for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)}


def _holders_reached(holders: dict[_Address, set[int]], targets: list[_Address]) -> set[int]:
    """Choose as the kernel does: the exact address, then its family's wildcard, then a dual-stack wildcard."""
    for target in targets:
        for bound in (target, type(target)(0), IPv6Address(0)):
            if bound in holders:
                return holders[bound]
    return set()


def _holders_from_proc(port: int) -> dict[_Address, set[int]]:
    """Map each address listened on to the pids that hold its socket.

    psutil names only one holder of a shared socket, and decodes every connection of the machine to do so.
    """
    addresses = dict(_listening_sockets(port))
    holders: dict[_Address, set[int]] = {address: set() for address in addresses.values()}
    for pid in psutil.pids() if addresses else ():
        with suppress(OSError):
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                with suppress(FileNotFoundError):
                    if (link := os.readlink(f"/proc/{pid}/fd/{descriptor}")) in addresses:
                        holders[addresses[link]].add(pid)
    return holders


def _listening_sockets(port: int) -> Iterator[tuple[str, _Address]]:
    """Yield each socket that listens on ``port``: its name in /proc/PID/fd, and its address."""
    port_suffix = f":{port:04X}"
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with suppress(OSError), open(table, encoding="ascii") as lines:
            for fields in (line.split() for line in lines if port_suffix in line):
                if fields[3] == _TCP_LISTEN and fields[1].endswith(port_suffix):
                    # The address is printed as 32-bit words in the machine's byte order.
                    words = struct.iter_unpack(">I", bytes.fromhex(fields[1].removesuffix(port_suffix)))
                    yield f"socket:[{fields[9]}]", _parse_address(b"".join(struct.pack("=I", *word) for word in words))


def _holders_from_psutil(port: int) -> dict[_Address, set[int]]:
    holders = defaultdict(set)
    # Process by process, because macOS shows the machine's whole table only to root.
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            for connection in process.net_connections("tcp"):
                if connection.status == psutil.CONN_LISTEN and connection.laddr and connection.laddr.port == port:
                    holders[_parse_address(connection.laddr.ip)].add(process.pid)
    return holders


def _supervisors(workers: list[psutil.Process]) -> set[int]:
    """Return the parents that belong to the server although they hold no listening socket."""
    ours = {os.getpid()}
    with suppress(psutil.Error):
        ours.update(ancestor.pid for ancestor in psutil.Process().parents())
    by_parent = defaultdict(list)
    for worker in workers:
        with suppress(psutil.Error):
            by_parent[worker.ppid()].append(worker)
    found = set()
    for pid, siblings in by_parent.items():
        with suppress(psutil.Error):
            if pid not in ours and _supervises(psutil.Process(pid), siblings):
                found.add(pid)
    return found


def _supervises(parent: psutil.Process, workers: list[psutil.Process]) -> bool:
    # The same executable is not enough: any Python script that starts a Python server has that.
    command = workers[0].cmdline()
    return parent.exe() == workers[0].exe() and (
        len(workers) > 1 or parent.cmdline() == command or "--multiprocessing-fork" in command
    )
