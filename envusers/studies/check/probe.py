"""The locustfile of `envusers check`. A class's name picks the protocol and a tag the probe; findings go to `info`."""

import os
import time
from collections.abc import Iterator
from itertools import islice

import orjson

from envusers import EnvFailure, EnvUser, McpUser, OpenEnvHttpUser, OpenEnvUser, VectorEnvUser, tag, task
from envusers.core.text import one_line
from envusers.studies.check.judge import RUNGS_VARIABLE
from envusers.workload.actions import ToolPicker

_MOST_TOOLS = 100
_TOOLS_S = 10.0
_TRIES = 3


class Probe(EnvUser):
    abstract = True
    has_state = True

    @tag("episode")
    @task
    def try_everything(self) -> None:
        self.episode.info.update(listed=len(self.env.tools), tools=[])
        if self.env.tools and not self._crew.settings.action:
            self._try_tools()
        else:
            for _ in range(_TRIES):
                if not self.episode.done:
                    self.env.act()
                    self.episode.info["refusal"] = self.env.agent_error and one_line(self.env.agent_error)
        if self.has_state:
            self.env.state()

    def _try_tools(self) -> None:
        deadline = time.monotonic() + _TOOLS_S
        for toolbox in islice(self._callable_tools(), _MOST_TOOLS):
            if self.episode.done or time.monotonic() > deadline:
                return
            # A failure raises, and leaves this entry as it is.
            entry: dict[str, object] = {"name": one_line(toolbox.tools[0].name, 80), "result": "failed"}
            self.episode.info["tools"].append(entry)
            for _ in range(_TRIES):
                self.env.call_tool(*toolbox.pick(self.rng, False))
                if (refusal := self.env.agent_error) is None or self.episode.done:
                    break
            result = "accepted" if refusal is None else "refused"
            entry.update(result=result, ms=self.env.latency_ms, words=one_line(refusal or "", 200, self._crew.secrets))

    def _callable_tools(self) -> Iterator[ToolPicker]:
        """Each tool that a run with these options could pick, in a toolbox of its own."""
        for tool in self.env.tools:
            toolbox = ToolPicker([tool], self._crew.settings, self._crew.seed)
            try:
                toolbox.pick(self.rng, False)
            except EnvFailure:
                continue
            yield toolbox

    @tag("sessions")
    @task
    def only_be_admitted(self) -> None:
        """With --hold, the run's peak of sessions is the whole finding."""

    @tag("idle")
    @task
    def idle_then_act(self) -> None:
        gap_s, answers_pings = orjson.loads(os.environ[RUNGS_VARIABLE])[self.episode.index]
        before = self._episode_id()
        self.episode.info["survived"] = False
        if answers_pings:
            self._think(gap_s)
        else:
            time.sleep(gap_s)
        if (after := self._episode_id()) != before:
            raise EnvFailure("session_lost", "the episode id changed", f"from {before} to {after}")
        self.env.act()
        self.episode.info["survived"] = True

    def _episode_id(self) -> object:
        return self.env.state().get("episode_id") if self.has_state else None


class ProbeOpenEnv(Probe, OpenEnvUser):
    pass


class ProbeOpenEnvHttp(Probe, OpenEnvHttpUser):
    pass


class ProbeMcp(Probe, McpUser):
    has_state = False


class ProbeVectorEnv(VectorEnvUser):
    @tag("episode")
    @task
    def step_once(self) -> None:
        self.env.act()
