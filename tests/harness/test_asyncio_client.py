import asyncio
from asyncio import run as run_coroutine
from types import SimpleNamespace

import pytest

from envusers.core.errors import SetupError
from envusers.core.settings import Settings
from envusers.harness.master.user_checks import check_user_class
from envusers.protocols.client import Client


class RunsALoop(Client):
    def step(self, action):
        return asyncio.run(action)


class ImportsRun(Client):
    def step(self, action):
        return run_coroutine(action)


class Awaits(Client):
    async def step(self, action):
        pass


@pytest.mark.parametrize("client", [RunsALoop, ImportsRun, Awaits])
def test_a_client_that_uses_asyncio_is_pointed_to_python_envs(client):
    hooks = dict.fromkeys(("on_start", "on_episode_start", "on_episode_end", "on_stop"), print)
    user = SimpleNamespace(__name__="Agent", client_class=client, tasks=[print], **hooks)
    with pytest.raises(SetupError, match=rf"{client.__name__}.step uses asyncio.*--env FILE.py:NAME"):
        check_user_class(user, Settings())
