"""Sends a session's keep-alive pings in the background."""

from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING

import gevent

from envusers.core.errors import EnvFailure
from envusers.protocols.client import KeepAlive

if TYPE_CHECKING:
    from envusers.users.session import Session


def ping_until_stopped(session: "Session", keep_alive: KeepAlive, fail: Callable[[EnvFailure, str], None]) -> None:
    """Ping through a session of the pings' own, until one fails or the greenlet is killed.

    Killing it waits briefly for a ping that is in flight, so that our count equals the server's.
    """
    try:
        while True:
            began = perf_counter()
            session.call("ping", None, keep_alive.ping)
            gevent.sleep(max(0.0, began + keep_alive.every_s - perf_counter()))
    except EnvFailure as failure:
        fail(failure, "ping")
    except Exception as error:
        fail(EnvFailure("user_error", f"the locustfile raised {type(error).__name__}", str(error)), "ping")
    finally:
        session.release("fin")
        session.clock.close()
