"""A real OpenEnv server with one slow line: `real_slow_openenv_server.py lock|blocking|hot|stuck PORT`."""

import sys
import threading
import time

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_app

DATABASE_LOCK = threading.Lock()


class Move(Action):
    length: int = 1


class Base(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, episode_id=None, **_):
        return Observation()

    def step(self, action, timeout_s=None, **_):
        return Observation()

    @property
    def state(self):
        return State()


class Locked(Base):
    def step(self, action, timeout_s=None, **_):
        password = "never-recorded"
        with DATABASE_LOCK:  # planted: lock
            time.sleep(0.05)
        return Observation(reward=len(password))


class Blocking(Base):
    async def step_async(self, action, timeout_s=None, **_):
        time.sleep(0.05)  # planted: blocking
        return Observation()


class Stuck(Base):
    steps = 0

    async def step_async(self, action, timeout_s=None, **_):
        Stuck.steps += 1
        if Stuck.steps >= 40:
            DATABASE_LOCK.acquire()  # planted: stuck
        return Observation()


class Hot(Base):
    def step(self, action, timeout_s=None, **_):
        total = 0
        for number in range(300_000): total += number * number  # planted: hot  # fmt: skip  # noqa: E701
        return Observation(reward=total % 2)


if __name__ == "__main__":
    env = {"lock": Locked, "blocking": Blocking, "hot": Hot, "stuck": Stuck}[sys.argv[1]]
    app = create_app(env, Move, Observation, max_concurrent_envs=256)
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[2]), log_level="critical")
