"""One session outside any run, for the commands that look at a server before they load it."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Generic, TypeVar

from envusers.core.errors import EnvFailure, SetupError
from envusers.protocols.client import Client
from envusers.transport.clock import CallClock, Expired
from envusers.transport.target import Target

T = TypeVar("T")
C = TypeVar("C", bound=Client)


class LoneSession(Generic[C]):
    """Each call has a deadline, and raises EnvFailure if it fails."""

    def __init__(self, client: C, timeout_s: float) -> None:
        self.client = client
        self._timeout_s = timeout_s

    def call(self, method: Callable[..., T], *arguments: object) -> T:
        self.client.call_clock.begin(self._timeout_s)
        try:
            return method(*arguments)
        except Expired:
            raise EnvFailure("timeout", f"no answer within {self._timeout_s:g} s") from None


@contextmanager
def lone_client(client_class: type[C], target: Target, timeout_s: float) -> Iterator[LoneSession[C]]:
    """Make a client for requests that need no session, and release its connection afterwards."""
    session = LoneSession(client_class(target, CallClock()), timeout_s)
    try:
        yield session
    finally:
        session.client.drop()
        session.client.call_clock.close()


@contextmanager
def lone_session(client_class: type[C], target: Target, timeout_s: float) -> Iterator[LoneSession[C]]:
    """Connect a session, and close it properly afterwards so that the server frees its slot."""
    with lone_client(client_class, target, timeout_s) as session:
        session.call(session.client.connect)
        try:
            yield session
        finally:
            with suppress(EnvFailure):
                session.call(session.client.close)


def find_reset_data(client_class: type[Client], target: Target) -> None:
    """If the server resets only with data that the user has not given, ask it for some and add that to its facts.

    A Python env lists no tasks, so this raises SetupError if it needs some.
    """
    if need := target.facts.get("needs_rows"):
        raise SetupError(f"--env {target.settings.env}: {need}: give rows with --reset-data")
    if not target.facts.get("needs_reset_data"):
        return
    with suppress(EnvFailure), lone_session(client_class, target, target.settings.client_timeout) as session:
        if row := session.call(session.client.example_reset_data):
            note = f"With no --reset-data, every episode plays the first task that the server lists: {json.dumps(row)}."
            target.facts |= {"reset_data": [row], "notes": [*target.facts.get("notes", ()), note]}
