"""Agent World Model's `trajectory.json`, as its own agent writes it and as its OpenEnv server does."""

from collections.abc import Iterator

from envusers.inputs.rollouts.episodes import LoggedEpisode
from envusers.inputs.rollouts.formats.calls import CallCollector, tool_call
from envusers.inputs.rollouts.formats.reader import Fields, Found, Reader
from envusers.inputs.values import as_key, as_number, as_object, decoded, find, objects_in, text_of

_REWARDS: dict[str | None, float] = {"complete": 1.0, "incomplete": 0.1, "others": 0.0, "agent_error": 0.0}
"""The default reward for each verdict. A verifier that failed gives no reward."""


class AwmReader(Reader):
    name = "awm"

    def recognizes(self, record: Fields) -> bool:
        return "scenario" in record and isinstance(record.get("trajectory"), list)

    def read(self, record: Fields, line: int) -> Iterator[Found]:
        steps = objects_in(record["trajectory"])
        if "task_idx" in record:
            yield Found(_episode_of_server(record, steps, line), record)
            return
        calls = CallCollector()
        calls.say(text_of(find(steps, "-1.content")))
        for step in steps:
            calls.begin_turn()
            for entry in objects_in(step.get("tool_calls")):
                # Listing the tools is part of every episode's start, and not a call of a tool.
                if entry.get("name") != "list_tools":
                    _add_call(entry, text_of(find(step, "tool_response.content")), calls)
        verification = self._verification(record)
        verdict = find(verification, "llm_judge.classification") or verification.get("reward_type")
        task = {"scenario": record["scenario"], "task_idx": record.get("task_id")}
        episode = calls.episode(
            line,
            reset=None if None in task.values() else task,
            reward=_REWARDS.get(as_key(verdict)),
            reward_is_verifiers=True,
            cut=not steps or bool(steps[-1].get("tool_calls")),
        )
        yield Found(episode, verification | record)

    def _verification(self, record: Fields) -> Fields:
        """Read `verify.MODE.json`. The code verifier comes first, because a replay can run it without a judge."""
        for mode in ("code", "sql"):
            found = self.files.companion(self.path.with_name(f"verify.{mode}.json"))
            if found and all(found.get(key, record.get(key)) == record.get(key) for key in ("scenario", "task_id")):
                return found
        return {}


def _episode_of_server(record: Fields, steps: list[Fields], line: int) -> LoggedEpisode:
    """The server logs what it was asked to do, verification included."""
    calls, reward = CallCollector(), None
    for step in steps:
        calls.begin_turn()
        if step.get("action") == "call_tool":
            calls.add(tool_call(step.get("tool_name"), step.get("arguments")))
            calls.answer(step.get("error") or step.get("result"), refused=not step.get("success"))
        elif step.get("action") == "verify":
            calls.add(tool_call("verify", step.get("arguments")))
            reward = as_number(step.get("reward"))
    task = {key: record[key] for key in ("scenario", "task_idx") if record[key] is not None}
    return calls.episode(line, reset=task, reward=reward, reward_is_verifiers=True)


def _add_call(entry: Fields, result: str, calls: CallCollector) -> None:
    name, arguments = entry.get("name"), entry.get("arguments")
    if name == "call_tool":
        wrapper = as_object(decoded(arguments))
        name, arguments = wrapper.get("tool_name"), wrapper.get("arguments")
    elif not str(name).startswith("mcp_tool_"):
        name = None  # The agent answered that it has no such function, without asking the server.
    calls.add(tool_call(name.removeprefix("mcp_tool_") if isinstance(name, str) else None, arguments))
    if result:
        calls.answer(result.removeprefix("Error: "), refused=result.startswith("Error: "))
