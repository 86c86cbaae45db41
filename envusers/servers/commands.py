"""The commands that start servers: the user's own, the host of a Python env, and the bundled server."""

import json
import math
import os
import re
import secrets
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from envusers import env_host
from envusers.core.errors import SetupError
from envusers.core.settings import Settings
from envusers.protocols.descriptor import Protocol
from envusers.protocols.python_env import PYTHON_ENV

PORT = "{port}"
DEFAULT_HOST = f"http://127.0.0.1:{PORT}"

_SHELL_WORDS = frozenset(("&&", "||", "|", ";", "&", ">", ">>", "<", "2>&1"))
_PLACEHOLDER = re.compile(r"(?<!\$)\{([A-Za-z_][\w-]*)\}")
_USABLE_FILES = 0.85
_HOST_KEY = secrets.token_hex(env_host.KEY_LENGTH // 2)


@dataclass(frozen=True)
class Command:
    """How to start one replica."""

    words: tuple[str, ...]
    """`{port}` in a word stands for the replica's port."""
    host: str | None
    """Where it will listen, perhaps with `{port}`. If None, it gets port 0 and prints `listening on URL` when ready."""
    title: str = "the server"
    remedy: str = "check --server-command"
    """What to do if it does not start."""
    variables: tuple[tuple[str, str], ...] = ()
    """These are added to its environment."""


def split_command(text: str) -> list[str]:
    """Split a command as a shell would, but refuse what only a shell can do. Raises ValueError."""
    words = shlex.split(text)
    if operators := _SHELL_WORDS.intersection(words):
        raise ValueError(f"the command runs without a shell, so {min(operators)} has no effect: use a script")
    return words


def check_program(words: Sequence[str], cwd: Path | None = None) -> None:
    """Raises ValueError unless the first word is a program that can be run."""
    if sys.platform == "win32":
        raise ValueError("this needs a POSIX system: start the server yourself, and give its host")
    if not words:
        raise ValueError("a command is needed, as in 'uvicorn app:app --port {port}'")
    program = str(cwd / words[0]) if cwd and os.sep in words[0] else words[0]
    if shutil.which(program, path=search_path()) is None:
        hint = "set variables with env NAME=VALUE" if "=" in words[0] else "give its path"
        raise ValueError(f"there is no program {words[0].partition('=')[0]!r} to run: {hint}")


def search_path() -> str:
    """PATH and our scripts' folder, so that `envusers serve` works in an environment that is not activated."""
    return os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])


def placeholders(text: str) -> set[str]:
    return set(_PLACEHOLDER.findall(text))


def filled_in(words: Sequence[str], values: Mapping[str, object]) -> list[str]:
    """Replace each `{NAME}` that has a value. A value stays within its word, whatever it holds."""
    return [_PLACEHOLDER.sub(lambda found: str(values.get(found[1], found[0])), word) for word in words]


def users_command(settings: Settings, host: str | None) -> Command:
    """Read --server-command. Raises SetupError."""
    try:
        check_program(words := split_command(settings.server_command or ""))
    except ValueError as error:
        raise SetupError(f"--server-command: {str(error)[0].lower()}{str(error)[1:]}") from None
    takes_port = any(PORT in word for word in words)
    if not host and not takes_port:
        raise SetupError(f"where will the server listen? Put {PORT} in --server-command, or give --host")
    if host and (PORT in host) != takes_port:
        raise SetupError(f"{PORT} must be in both --host and --server-command, or in neither")
    if (settings.replicas or 1) > 1 and not takes_port:
        raise SetupError(f"each of the --replicas needs a port of its own: put {PORT} in --server-command")
    return Command(tuple(words), host or DEFAULT_HOST)


def host_command(settings: Settings) -> Command:
    """The host of the Python env that --env names. Only a client that knows its key can use it. Raises SetupError."""
    python = os.path.expanduser(settings.env_python or sys.executable)
    python = os.path.join(python, "bin", "python") if os.path.isdir(python) else python
    try:
        check_program([python])
    except ValueError as error:
        raise SetupError(f"{'--env-python' if settings.env_python else '--env'}: {error}") from None
    config = env_host.Config(
        spec=settings.env or "",
        kwargs=settings.env_arguments,
        runner=settings.env_runner,
        workers=settings.env_workers,
        key=_HOST_KEY,
    )
    words = (python, str(Path(env_host.__file__).with_name("__main__.py")), PORT)
    variables = ((env_host.CONFIG_VARIABLE, json.dumps(config)),)
    return Command(words, f"{DEFAULT_HOST}?key={_HOST_KEY}", f"the host of {settings.env}", "", variables)


def bundled_command(settings: Settings, protocol: Protocol, users: int, of_class: str | None = None) -> Command:
    """The bundled server, with room for `users`. --fixture overrides the user class's options. Raises SetupError."""
    if protocol is PYTHON_ENV:
        raise SetupError("name the Python env with --env")
    if protocol.bundled_server is None and not of_class:
        raise SetupError(f"there is no bundled server for {protocol.title}: give --host")
    episodes = users * (settings.envs_per_user if protocol.batched else 1)
    words = protocol.bundled_server(episodes) if protocol.bundled_server else []
    # The kernel spreads connections unevenly over the server's workers, so each needs spare descriptors.
    connections = protocol.connections_for(users, settings)
    if (workers := math.ceil(connections / (_USABLE_FILES * _most_open_files()))) > 1:
        words += ["--workers", str(workers)]
    for text in (of_class, settings.fixture):
        try:
            words += shlex.split(text or "")
        except ValueError as error:
            raise SetupError(f"--fixture {text!r}: {str(error).lower()}") from None
    program = (sys.executable, "-P", "-m", "envusers.server_fixture", "--port", PORT)
    return Command((*program, *words), None, "the bundled server", "check --fixture" * bool(settings.fixture))


def _most_open_files() -> float:
    if sys.platform == "win32":
        return math.inf
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS reports no hard limit, but refuses a soft limit above 10,240.
    return max(soft, 10_240) if hard == resource.RLIM_INFINITY else hard
