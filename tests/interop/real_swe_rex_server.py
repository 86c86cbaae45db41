"""The real SWE-ReX server, with counts and planted faults: `real_swe_rex_server.py OPTIONS OF swerex-remote`.

It runs commands for real, so send it only harmless ones. Planted delays block the server, as its own waits do.
"""

import time

from planted import Planted
from swerex import server
from swerex.runtime.abstract import BashAction
from swerex.runtime.local import LocalRuntime

planted = Planted()


class PlantedRuntime(LocalRuntime):
    async def create_session(self, request):
        is_new = request.session not in self.sessions
        try:
            response = await super().create_session(request)
        finally:
            # A create that fails keeps its name and its shell, so it is open too.
            if is_new:
                planted.record("opened")
        time.sleep(planted.plants.setup_delay_s)
        planted.begin_setup()
        return response

    async def run_in_session(self, action):
        if isinstance(action, BashAction) and action.session in self.sessions:
            if planted.begin_call(crash=action.command == "crash", refuse=action.command == "refuse"):
                action = action.model_copy(update={"command": "false"})
            time.sleep(planted.plants.call_delay_s)
        return await super().run_in_session(action)

    async def close_session(self, request):
        response = await super().close_session(request)
        planted.record("closed")
        return response


server.runtime = PlantedRuntime()
server.main()
