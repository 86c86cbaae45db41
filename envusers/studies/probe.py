"""What the studies' probes share. A probe is a module whose `install(plan)` a run calls after its locustfile."""

from typing import Any

from locust import events
from locust.env import Environment

from envusers.harness.worker.connection import env_user_classes


def keep_env_users(most: int | None = None) -> None:
    """Leave the locustfile's other user classes out of the run, and keep at most so many classes of env users."""

    def on_init(environment: Environment, **_: Any) -> None:
        environment.user_classes[:] = env_user_classes(environment)[:most]

    events.init.add_listener(on_init)
