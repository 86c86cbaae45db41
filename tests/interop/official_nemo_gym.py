"""Play the shop with NeMo Gym's own HTTP client and models, in the order of its simple agent, and print the results.

NEMO_GYM_CONFIG_DICT gives the address of the server `counter`.
"""

import asyncio
import json

from nemo_gym.base_resources_server import (
    BaseVerifyRequest,
    BaseVerifyResponse,
    ResourcesCloseSessionRequest,
    ResourcesCloseSessionResponse,
    ResourcesSeedSessionRequest,
    ResourcesSeedSessionResponse,
)
from nemo_gym.server_utils import ServerClient, get_response_json, raise_for_status

ROW = {"responses_create_params": {"input": [{"role": "user", "content": "Put a product in the cart."}]}}
IDS = {"resources_session_id": "s1", "episode_id": {"rollout_id": "r1", "attempt": 0}}
RESPONSE = {"id": "r", "created_at": 0, "model": "m", "object": "response"}
RESPONSE |= {"parallel_tool_calls": False, "tool_choice": "auto", "tools": []}


async def play(client, seed, calls):
    seeded = await client.post("counter", "/seed_session", json=seed)
    await raise_for_status(seeded)
    cookies, output = seeded.cookies, []
    for name, arguments in calls:
        reply = await client.post("counter", f"/{name}", json=arguments, cookies=cookies)
        output.append({"type": "function_call", "call_id": "c", "name": name, "arguments": json.dumps(arguments)})
        output.append({"type": "function_call_output", "call_id": "c", "output": (await reply.read()).decode()})
    request = BaseVerifyRequest.model_validate(ROW | {"response": RESPONSE | {"output": output}})
    verified = await client.post("counter", "/verify", json=request.model_dump(), cookies=cookies)
    await raise_for_status(verified)
    reward = BaseVerifyResponse.model_validate(await get_response_json(verified)).reward
    if seed is not ROW:
        ResourcesSeedSessionResponse.model_validate(await get_response_json(seeded))
        closed = await client.post(
            "counter", "/close_session", json=ResourcesCloseSessionRequest(**IDS), cookies=cookies
        )
        ResourcesCloseSessionResponse.model_validate(await get_response_json(closed))
    return reward


async def main():
    client = ServerClient.load_from_global_config()
    newer_seed = ResourcesSeedSessionRequest(**IDS, task_id={"taskset": "t", "task_id": "1"}, task_data={})
    solution = [("nope", {}), ("add_to_cart", {"product_id": 1})]
    episodes = [(ROW, solution), (ROW, [("get_cart", {})]), (newer_seed, solution)]
    return [await play(client, *episode) for episode in episodes]


print(json.dumps(asyncio.run(main())))
