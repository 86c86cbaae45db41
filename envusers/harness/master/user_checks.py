"""Checks, before any load, that a locustfile's user classes can play the run."""

import inspect
from collections.abc import Sequence
from typing import Any

from envusers.core.errors import SetupError
from envusers.core.failures import remedy_for
from envusers.core.settings import Settings
from envusers.core.text import counted
from envusers.protocols.client import Client
from envusers.protocols.descriptor import Protocol
from envusers.protocols.registry import protocol_of
from envusers.transport.target import Target

_HOOKS = ("on_start", "on_episode_start", "on_episode_end", "on_stop")


def check_user_class(user_class: Any, settings: Settings) -> None:
    """Raise SetupError if this class cannot play a run with these settings."""
    name = user_class.__name__
    if user_class.client_class is Client:
        raise SetupError(f"{name} speaks no protocol: subclass OpenEnvUser, or set client_class")
    if not user_class.tasks:
        hint = "did you mean 'tasks'?" if getattr(user_class, "task", None) else "add a @task method, or check --tags"
        raise SetupError(f"{name} has no tasks to play as turns: {hint}")
    if any(hasattr(task, "tasks") for task in user_class.tasks):
        raise SetupError(f"{name} has a TaskSet, which never ends its turn: make its tasks methods of the user")
    for function in (*user_class.tasks, *(getattr(user_class, hook) for hook in _HOOKS)):
        kinds = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
        if any(is_kind(function) for is_kind in kinds):
            raise SetupError(
                f"{name}.{getattr(function, '__name__', 'task')} uses `async` or `yield`, so calling it would run none "
                "of its code: make it a plain function"
            )
    for base in user_class.client_class.__mro__:
        for method in filter(_uses_asyncio, vars(base).values()):
            raise SetupError(f"{method.__qualname__} uses asyncio. {remedy_for('asyncio_in_client').removesuffix('.')}")
    for refusal in protocol_of(user_class.client_class).refused_options(settings):
        raise SetupError(refusal)


def _uses_asyncio(method: object) -> bool:
    if not inspect.isfunction(method):
        return False
    used = (method.__globals__.get(name) for name in method.__code__.co_names)
    modules = (getattr(each, "__module__", None) or getattr(each, "__name__", "") for each in used)
    return inspect.iscoroutinefunction(method) or any(str(name).partition(".")[0] == "asyncio" for name in modules)


def check_pool_sizes(protocol: Protocol, targets: Sequence[Target], users: int) -> None:
    """Raise SetupError if a server with a fixed pool of envs has too few for its share of the users."""
    for position, target in enumerate(targets):
        pool_size, each = protocol.traits(target).pool_size, target.settings.envs_per_user
        own_users = len(range(position, users, len(targets)))
        if protocol.batched and pool_size is not None and own_users * each > pool_size:
            raise SetupError(
                f"{counted(own_users, 'user')} with --envs-per-user {each} would need {own_users * each:,} envs, and "
                f"{target.name} has {pool_size:,}: lower one of them"
            )
