"""OpenEnv's official asyncio client as a Python env. docs/python-envs.md shows this class."""

from openenv.core import GenericEnvClient


class Echo:
    def __init__(self, url="http://localhost:8000"):
        self.client = GenericEnvClient(base_url=url)

    async def reset(self, **row):
        await self.client.connect()
        return await self.client.reset(**row)

    async def step(self, text: str):
        return await self.client.step({"message": text})

    async def close(self):
        await self.client.close()
