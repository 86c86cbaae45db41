"""Harbor's Agent Trajectory Interchange Format (ATIF), with the task and the reward in the trial's `result.json`."""

import os
from collections.abc import Iterator
from pathlib import Path

from envusers.inputs.rollouts.formats.calls import CallCollector, tool_call
from envusers.inputs.rollouts.formats.reader import BadRecord, Caveat, Fields, Found, Reader
from envusers.inputs.values import as_list, as_number, as_object, find, objects_in, seconds_between, text_of

_SUBAGENTS = Caveat("The agent handed work to subagents in {}. Their calls are left out.")


class AtifReader(Reader):
    name = "atif"

    def recognizes(self, record: Fields) -> bool:
        return str(record.get("schema_version")).startswith("ATIF-")

    def read(self, record: Fields, line: int) -> Iterator[Found]:
        if not record["schema_version"].startswith("ATIF-v1.") or not isinstance(record.get("steps"), list):
            raise BadRecord("only version 1 of ATIF, with a list of `steps`, can be read; convert the log to that")
        trial, parts = self._trial(record)
        steps: list[Fields] = []
        is_whole = True
        for path, part in parts:
            more, has_all = self._steps(path, part)
            # An agent that resumes its conversation logs the earlier steps again.
            steps += more[len(steps) :] if more[: len(steps)] == steps else more
            is_whole &= has_all
        calls = CallCollector()
        for step in steps:
            calls.note_time(step.get("timestamp"), of_policy=step.get("source") == "agent")
            if step.get("source") == "agent":
                calls.begin_turn()
                calls.say(text_of(step.get("message")))
                _add_calls(step, calls)
            elif step.get("tool_calls"):
                raise BadRecord('a step has `tool_calls`, and its `source` is not "agent"; correct the source')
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

    def _steps(self, path: Path, part: Fields) -> tuple[list[Fields], bool]:
        """The steps of this file and of those that continue it, and whether all of those files were there."""
        steps: list[Fields] = []
        read_names = {path.name}
        while part:
            steps += [step for step in objects_in(part.get("steps")) if not step.get("is_copied_context")]
            if not (reference := part.get("continued_trajectory_ref")):
                return steps, True
            # A log must not make envusers read files outside its folder.
            name = os.path.basename(str(reference))
            part = {} if name in read_names else self.files.companion(path.parent / name)
            read_names.add(name)
        return steps, False

    def _trial(self, record: Fields) -> tuple[Fields, list[tuple[Path, Fields]]]:
        """Return the trial's result, and its trajectories in order. The steps of a multi-step trial share one env."""
        folder = Path(os.path.abspath(self.path)).parent
        folder = folder.parent if folder.name == "agent" else folder
        if folder.parent.name == "steps":
            trial = self.files.companion(folder.parent.parent / "result.json")
            names = [os.path.basename(str(step.get("step_name"))) for step in objects_in(trial.get("step_results"))]
            names = names or sorted(os.listdir(folder.parent))
            paths = [folder.parent / name / "agent" / self.path.name for name in names]
            return trial, [(path, self.files.companion(path)) for path in paths]
        return self.files.companion(folder / "result.json"), [(self.path, record)]


def _add_calls(step: Fields, calls: CallCollector) -> None:
    entries = [as_object(entry) for entry in as_list(step.get("tool_calls"))]
    for entry in entries:
        calls.add(tool_call(entry.get("function_name"), entry.get("arguments")), entry.get("tool_call_id"))
    for result in objects_in(find(step, "observation.results")):
        # A result without an id may be what the terminal showed after several calls.
        if result.get("content") is not None and (result.get("source_call_id") or len(entries) == 1):
            calls.answer(result["content"], result.get("source_call_id") or None)
