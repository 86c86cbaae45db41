"""Agent World Model's `trajectory.json`, with the verdict in `verify.MODE.json` beside it."""

from collections.abc import Iterator

from envusers.inputs.rollouts.formats.calls import CallCollector, tool_call
from envusers.inputs.rollouts.formats.reader import Fields, Found, Reader
from envusers.inputs.rollouts.values import as_key, as_object, decoded, find, objects_in, text_of, valid_unicode

_REWARDS: dict[str | None, float] = {"complete": 1.0, "incomplete": 0.1, "others": 0.0, "agent_error": 0.0}
"""The default reward for each verdict. A verifier that failed gives no reward."""


class AwmReader(Reader):
    name = "awm"

    def recognizes(self, record: Fields) -> bool:
        return "scenario" in record and isinstance(record.get("trajectory"), list)

    def read(self, record: Fields, line: int) -> Iterator[Found]:
        steps = objects_in(record["trajectory"])
        calls = CallCollector()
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
            final_answer=valid_unicode(text_of(steps[-1].get("content"))) or None if steps else None,
            cut=not steps or bool(steps[-1].get("tool_calls")),
        )
        yield Found(episode, verification | record)

    def _verification(self, record: Fields) -> Fields:
        """The code verifier comes first, because a replay can run it without a judge."""
        for mode in ("code", "sql"):
            found = self.files.companion(self.path.with_name(f"verify.{mode}.json"))
            if found and all(found.get(key, record.get(key)) == record.get(key) for key in ("scenario", "task_id")):
                return found
        return {}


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
