"""Harbor's Agent Trajectory Interchange Format (ATIF), with the task and the reward in the trial's `result.json`."""

import os
from collections.abc import Iterator
from pathlib import Path

from envusers.inputs.rollouts.formats.calls import CallCollector, tool_call
from envusers.inputs.rollouts.formats.reader import BadRecord, Caveat, Fields, Found, Reader
from envusers.inputs.rollouts.values import as_list, as_number, as_object, find, objects_in, seconds_between

_SUBAGENTS = Caveat("The agent handed work to subagents in {}. Their calls are left out.")


class AtifReader(Reader):
    name = "atif"

    def recognizes(self, record: Fields) -> bool:
        return str(record.get("schema_version")).startswith("ATIF-")

    def read(self, record: Fields, line: int) -> Iterator[Found]:
        if not record["schema_version"].startswith("ATIF-v1.") or not isinstance(record.get("steps"), list):
            raise BadRecord("only version 1 of ATIF, with a list of `steps`, can be read; convert the log to that")
        steps, is_whole = self._steps(record)
        calls = CallCollector()
        for previous, step in zip([{}, *steps], steps, strict=False):
            if step.get("source") == "agent":
                calls.begin_turn()
                calls.think(seconds_between(previous.get("timestamp"), step.get("timestamp")))
                _add_calls(step, calls)
            elif step.get("tool_calls"):
                raise BadRecord('a step has `tool_calls`, and its `source` is not "agent"; correct the source')
        trial = self._trial_result()
        rewards = as_object(find(trial, "verifier_result.rewards"))
        episode = calls.episode(
            line,
            reset={"task_name": trial["task_name"]} if "task_name" in trial else None,
            reward=as_number(next(iter(rewards.values())) if len(rewards) == 1 else rewards.get("reward")),
            cut=not is_whole or bool(trial.get("exception_info")),
            duration_s=seconds_between(find(steps, "0.timestamp"), find(steps, "-1.timestamp")),
        )
        delegates = any(
            result.get("subagent_trajectory_ref")
            for step in steps
            if step.get("source") == "agent"
            for result in objects_in(find(step, "observation.results"))
        )
        yield Found(episode, trial | record, _SUBAGENTS if delegates else None)

    def _steps(self, part: Fields) -> tuple[list[Fields], bool]:
        """The steps of this file and of those that continue it, and whether all of those files were there."""
        steps: list[Fields] = []
        read_names = {self.path.name}
        while part:
            steps += [step for step in objects_in(part.get("steps")) if not step.get("is_copied_context")]
            if not (reference := part.get("continued_trajectory_ref")):
                return steps, True
            # A log must not make envusers read files outside its folder.
            name = os.path.basename(str(reference))
            part = {} if name in read_names else self.files.companion(self.path.parent / name)
            read_names.add(name)
        return steps, False

    def _trial_result(self) -> Fields:
        folder = self.path.parent
        if os.path.basename(os.path.abspath(folder)) == "agent":
            folder = Path(os.path.normpath(folder / ".."))
        return self.files.companion(folder / "result.json")


def _add_calls(step: Fields, calls: CallCollector) -> None:
    entries = [as_object(entry) for entry in as_list(step.get("tool_calls"))]
    for entry in entries:
        calls.add(tool_call(entry.get("function_name"), entry.get("arguments")), entry.get("tool_call_id"))
    for result in objects_in(find(step, "observation.results")):
        # A result without an id may be what the terminal showed after several calls.
        if result.get("content") is not None and (result.get("source_call_id") or len(entries) == 1):
            calls.answer(result["content"], result.get("source_call_id") or None)
