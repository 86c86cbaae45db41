"""Checks, before a load, that this machine has the open files, ports and memory for it."""

import contextlib
import math
import os
import sys
from pathlib import Path

from envusers.core.errors import SetupError
from envusers.core.text import counted, size

_OWN_FILES = 64
_LIMIT_OF_MACOS = 10_240
_PORT_RANGE = Path("/proc/sys/net/ipv4/ip_local_port_range")
_PORTS_ELSEWHERE = 16_384
_LARGE_LOAD = 1000
"""Ports and memory are checked from this many connections on."""
_BYTES_PER_CONNECTION = 20_000
"""An idle session takes slightly more, and large replies take much more. So no load that could fit is refused."""
_USERS_PER_PROCESS = 2000
_CONNECTIONS_PER_USER = 2
"""This is the most for any built-in protocol. The protocol is not yet known when the processes are chosen."""


def raise_file_limit() -> float:
    """Raise the soft limit as far as it goes, and return it."""
    if sys.platform == "win32":
        return math.inf
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (hard, max(soft, _LIMIT_OF_MACOS)):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            soft = wanted
            break
    return math.inf if soft == resource.RLIM_INFINITY else soft


def check_file_limit(connections: int, processes: int) -> None:
    """Raises SetupError unless this process can hold its share of the run's connections."""
    limit = raise_file_limit()
    needed = math.ceil(connections / processes) + _OWN_FILES
    if needed > limit:
        enough = math.ceil(connections / max(1, limit - _OWN_FILES))
        raise SetupError(
            f"one process needs {needed:,} open files for these users and the limit is {limit:,}: "
            f"raise it (ulimit -Hn) or use --processes {enough}"
        )


def check_machine(connections: int, processes: int, *, servers: int, source_addresses: int) -> None:
    """Raises a SetupError that names each lack, unless these processes of this machine can hold the connections."""
    problems = []
    try:
        check_file_limit(connections, processes)
    except SetupError as error:
        problems.append(str(error))
    if connections >= _LARGE_LOAD:
        problems += filter(None, [_lack_of_ports(connections, servers, source_addresses), _lack_of_memory(connections)])
    if problems:
        raise SetupError("; ".join(problems))


def _lack_of_ports(connections: int, servers: int, source_addresses: int) -> str | None:
    ports = _local_ports()
    if (needed := math.ceil(connections / servers / ports)) <= max(source_addresses, 1):
        return None
    return (
        f"one local address has {ports:,} ports for each server, and these users need {connections:,} connections to "
        f"{counted(servers, 'server')}: give {needed} of this machine's addresses as --source-addresses (for a server "
        "on loopback, 127.0.0.2,127.0.0.3 and so on), or widen net.ipv4.ip_local_port_range"
    )


def _local_ports() -> int:
    try:
        first, last = map(int, _PORT_RANGE.read_text().split())
    except OSError:
        return _PORTS_ELSEWHERE
    return last - first + 1


def _lack_of_memory(connections: int) -> str | None:
    if (needed := connections * _BYTES_PER_CONNECTION) <= (free := _free_bytes()):
        return None
    return (
        f"{connections:,} connections need at least {size(needed)} of memory, and {size(free)} is free here: raise "
        "the memory limit, or spread the users over several machines with --master and --worker"
    )


def _free_bytes() -> int:
    # Every run starts through this module, and most need neither of these.
    import psutil

    from envusers.servers.cgroups import Cgroup

    in_groups = [limit - used for limit, used in Cgroup(os.getpid()).memory_room()]
    return min([psutil.virtual_memory().available, *in_groups])


def automatic_processes(users: int | None) -> int:
    """Choose the number for `--processes auto`. With no number of users, it is one process for each core."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    if users is None:
        return cores
    for_files = math.ceil(users * _CONNECTIONS_PER_USER / max(1, raise_file_limit() - _OWN_FILES))
    return max(1, min(cores, math.ceil(users / _USERS_PER_PROCESS)), for_files)
