"""A counter on the real NeMo Gym resources server: `real_nemo_gym_server.py ours|bundled`.

`bundled` runs the library's own counter unchanged. Ours takes the same task rows and has the same two tools, but it
also takes a row with no counts, has the tools `crash` and `refuse`, and frees a session on `/verify` or
`/close_session`. Like every NeMo Gym server, it reads its address from the NEMO_GYM_CONFIG_DICT variable.
"""

import asyncio
import sys

from fastapi import HTTPException, Request
from nemo_gym.base_resources_server import (
    BaseResourcesServerConfig,
    BaseSeedSessionResponse,
    BaseVerifyRequest,
    BaseVerifyResponse,
    ResourcesCloseSessionRequest,
    ResourcesCloseSessionResponse,
    SimpleResourcesServer,
)
from nemo_gym.server_utils import SESSION_ID_KEY, is_nemo_gym_fastapi_entrypoint
from planted import Planted
from pydantic import BaseModel
from resources_servers.example_session_state_mgmt.app import StatefulCounterResourcesServer

planted = Planted()
counts = {}


class Seed(BaseModel):
    initial_count: int = 0


class Increment(BaseModel):
    count: int


class Verification(BaseVerifyRequest):
    expected_count: int | None = None
    """Without it, any count other than 0 earns the reward."""


def open_session(request, initial_count=0):
    """Return the cookie's session id. As in the library's counter, an unknown id silently starts a session."""
    session_id = request.session[SESSION_ID_KEY]
    if session_id not in counts:
        counts[session_id] = initial_count
        planted.record("opened")
    return session_id


def end_session(request):
    if (count := counts.pop(request.session[SESSION_ID_KEY], None)) is not None:
        planted.record("closed")
    return count


async def begin_call(**forced):
    refused = planted.begin_call(**forced)
    await asyncio.sleep(planted.plants.call_delay_s)
    if refused:
        raise HTTPException(409, "This call is not allowed now")


class Counter(SimpleResourcesServer):
    ray_enabled = False
    config: BaseResourcesServerConfig

    def setup_webserver(self):
        app = super().setup_webserver()
        for tool in (self.increment_counter, self.get_counter_value, self.crash, self.refuse):
            app.post(f"/{tool.__name__}")(tool)
        return app

    async def seed_session(self, request: Request, body: Seed) -> BaseSeedSessionResponse:
        await asyncio.sleep(planted.plants.setup_delay_s)
        planted.begin_setup()
        open_session(request, body.initial_count)
        return BaseSeedSessionResponse()

    async def increment_counter(self, request: Request, body: Increment):
        await begin_call()
        counts[open_session(request)] += body.count
        return {"success": True}

    async def get_counter_value(self, request: Request):
        await begin_call()
        return {"count": counts[open_session(request)]}

    async def crash(self):
        await begin_call(crash=True)

    async def refuse(self):
        await begin_call(refuse=True)

    async def verify(self, request: Request, body: Verification) -> BaseVerifyResponse:
        planted.record("verifies")
        masked = planted.is_due("verifies", planted.plants.mask_every)
        await asyncio.sleep(planted.plants.verify_delay_s)
        count = end_session(request)
        if masked:
            planted.record("masked")
            failure = {"failure_kind": "verifier_error", "failure_reason": "planted failure"}
            return BaseVerifyResponse(**body.model_dump(), reward=0.0, mask_sample=True, **failure)
        solved = bool(count) if body.expected_count is None else count == body.expected_count
        return BaseVerifyResponse(**body.model_dump(), reward=float(solved))

    async def close_resources_session(
        self, request: Request, body: ResourcesCloseSessionRequest
    ) -> ResourcesCloseSessionResponse:
        end_session(request)
        return ResourcesCloseSessionResponse(resources_session_id=body.resources_session_id)


server_class = {"ours": Counter, "bundled": StatefulCounterResourcesServer}[sys.argv[1]]
if __name__ == "__main__":
    server_class.run_webserver()
elif __name__ != "__mp_main__" and is_nemo_gym_fastapi_entrypoint(__file__):
    # With several workers, each one imports this module and serves its `app`.
    app = server_class.run_webserver()
    planted.record("workers_started")
