"""An env on the real OpenEnv server whose step blocks the event loop: `real_blocking_server.py PORT`."""

import sys
import time

import uvicorn
from openenv.core.env_server import create_app
from real_openenv_server import Pause, Wait, Waited


class Blocking(Wait):
    async def step_async(self, action, timeout_s=None, **_):
        time.sleep(action.wait_seconds)
        return Waited(waited_seconds=action.wait_seconds, session_hash=self.session_hash)


uvicorn.run(create_app(Blocking, Pause, Waited), host="127.0.0.1", port=int(sys.argv[1]), log_level="critical")
