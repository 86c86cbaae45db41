"""Small envs on the real OpenEnv server: `real_openenv_server.py NAME PORT SESSIONS [CERTIFICATE]`."""

import sys
import time
from uuid import uuid4

import mistakes
import uvicorn
from fastmcp import FastMCP
from fastmcp.exceptions import ToolError
from openenv.core.env_server import Action, Environment, Observation, State, create_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Notes(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self):
        tools, notes = FastMCP("notes"), []

        @tools.tool
        def add_note(text: str, stars: int = 1) -> int:
            notes.append(text * min(stars, 3))
            return len(notes)

        @tools.tool
        def list_notes() -> list[str]:
            return notes

        @tools.tool
        def crash() -> float:
            return 1 / 0

        super().__init__(tools)

    def reset(self, seed=None, episode_id=None, **_):
        return Observation()

    def _step_impl(self, action, timeout_s=None, **_):
        return Observation()

    @property
    def state(self):
        return State()


class FaultyTools(Notes):
    def __init__(self):
        tools = FastMCP("faulty")

        @tools.tool
        def play(kind: str) -> str:
            return mistakes.play(kind, ToolError("no such order"))

        MCPEnvironment.__init__(self, tools)


class Choice(Action):
    kind: str


class FaultySteps(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, episode_id=None, **_):
        return Observation()

    def step(self, action, timeout_s=None, **_):
        mistakes.play(action.kind, ValueError("Illegal move: the square is taken"))
        return Observation()

    @property
    def state(self):
        return State()


class Stride(Action):
    length: int


class Track(Observation):
    position: int
    legal_actions: list[int]


class Race(Environment):
    """Over after 50 metres. Its legal strides are not in the schema."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    position = 0

    def reset(self, seed=None, episode_id=None, **_):
        self.position = 0
        return Track(position=0, legal_actions=[10, 20])

    def step(self, action, timeout_s=None, **_):
        if action.length not in (10, 20):
            raise ValueError(f"Invalid action: {action.length}")
        self.position += action.length
        over = self.position >= 50
        return Track(position=self.position, legal_actions=[10, 20], done=over, reward=over)

    @property
    def state(self):
        return State(step_count=self.position)


class Pause(Action):
    wait_seconds: float


class Waited(Observation):
    waited_seconds: float
    session_hash: str


class Wait(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self):
        super().__init__()
        self.session_hash = uuid4().hex

    def reset(self, seed=None, episode_id=None, **_):
        return Waited(waited_seconds=0, session_hash=self.session_hash)

    def step(self, action, timeout_s=None, **_):
        time.sleep(action.wait_seconds)
        return Waited(waited_seconds=action.wait_seconds, session_hash=self.session_hash, reward=1)

    @property
    def state(self):
        return State()


ENVS = {
    "notes": (Notes, CallToolAction, CallToolObservation),
    "faulty-tools": (FaultyTools, CallToolAction, CallToolObservation),
    "faulty-steps": (FaultySteps, Choice, Observation),
    "race": (Race, Stride, Track),
    "wait": (Wait, Pause, Waited),
}

if __name__ == "__main__":
    name, port, sessions, *certificate = sys.argv[1:]
    app = create_app(*ENVS[name], max_concurrent_envs=int(sessions))
    uvicorn.run(app, host="127.0.0.1", port=int(port), log_level="critical", ssl_certfile=next(iter(certificate), None))
