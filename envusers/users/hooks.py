"""How a study, or a replay, installs its changes to the way in which episodes are played."""

from collections.abc import Callable

from envusers.users.hook_points import Call as Call
from envusers.users.hook_points import HookPoints
from envusers.users.hook_points import Task as Task
from envusers.users.runner import EpisodeRunner
from envusers.users.runner import installed as installed


class EpisodeHooks(HookPoints):
    """Each user has its own instance of every installed subclass."""

    def __init__(self, runner: EpisodeRunner) -> None:
        self.runner = runner


def install(make_hooks: Callable[[EpisodeRunner], EpisodeHooks | None]) -> None:
    """Have every user that starts from now on call `make_hooks`, and use the hooks if it returns some."""
    installed.append(make_hooks)
