"""Replicas on the real OpenEnv server: `real_replica.py FOLDER_OF_PROMETHEUS_CLIENT SESSIONS PORT:DELAY_S...`.

All but the first are forks, because the imports take seconds.
"""

import os
import signal
import sys
import time

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_app

packages, sessions, *replicas = sys.argv[1:]
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
first = os.getpid()
while len(replicas) > 1 and os.fork():
    del replicas[-1]
    time.sleep(0.05)  # Their start times must differ.
if os.getpid() != first and os.fork():
    os._exit(0)  # As a child it would count as the first one's worker.
port, delay_s = replicas[-1].split(":")
sys.path.append(packages)
from prometheus_client import make_asgi_app  # noqa: E402


class Add(Action):
    amount: int


class Total(Observation):
    total: int


class Counter(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    total = 0

    def reset(self, seed=None, episode_id=None, **_):
        self.total = 0
        return Total(total=0)

    def step(self, action, timeout_s=None, **_):
        time.sleep(float(delay_s))
        self.total += 1
        return Total(total=self.total, reward=self.total)

    @property
    def state(self):
        return State(step_count=self.total)


app = create_app(Counter, Add, Total, max_concurrent_envs=int(sessions))
app.mount("/metrics", make_asgi_app())
uvicorn.run(app, host="127.0.0.1", port=int(port), log_level="critical")
