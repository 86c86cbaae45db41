"""The trajectories of SWE-agent and mini-swe-agent. Each shell command becomes a call of the tool `bash`."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from envusers.inputs.rollouts.episodes import LoggedCall
from envusers.inputs.rollouts.formats.calls import CallCollector, tool_call
from envusers.inputs.rollouts.formats.reader import Fields, Found, Reader
from envusers.inputs.values import as_object, find, objects_in, text_of

_FENCE = "```mswea_bash_command"
_COMMAND = re.compile(rf"{_FENCE}[^\S\n]*\n((?:[^\n]++|\n(?!```))*+)\n```")
_OUTPUT = re.compile(r"<returncode>-?\d+</returncode>\s*<output>(.*)</output>\s*", re.DOTALL)


class SweAgentReader(Reader):
    name = "swe_agent"

    def recognizes(self, record: Fields) -> bool:
        steps = record.get("trajectory")
        return isinstance(steps, list) and ("history" in record or isinstance(find(steps, "0.action"), str))

    def read(self, record: Fields, line: int) -> Iterator[Found]:
        calls = CallCollector()
        # `history` repeats these steps, and adds the demonstrations from the prompt.
        for step in objects_in(record["trajectory"]):
            if step.get("action"):
                calls.begin_turn()
                calls.add(_shell_call(step["action"]))
                if step.get("observation") is not None:
                    calls.answer(step["observation"], refused=False)
        yield _found(self, record, line, calls)


class MiniSweAgentReader(Reader):
    name = "mini_swe_agent"

    def recognizes(self, record: Fields) -> bool:
        return (
            str(record.get("trajectory_format")).startswith("mini-swe-agent")
            or find(record, "info.mini_version") is not None
            or any(_commands(message) for message in objects_in(record.get("messages")))
        )

    def read(self, record: Fields, line: int) -> Iterator[Found]:
        calls = CallCollector()
        for message in objects_in(record.get("messages")):
            extra = as_object(message.get("extra"))
            commands = _commands(message)
            calls.note_time(extra.get("timestamp"), of_policy=bool(commands))
            if commands:
                calls.begin_turn()
                for command in commands:
                    calls.add(_shell_call(command, own_shell=True))
            elif extra.get("interrupt_type") == "FormatError":
                calls.count_malformed()
            elif "raw_output" in extra:
                calls.answer(extra["raw_output"], refused=False)
            elif output := _OUTPUT.fullmatch(text_of(message.get("content"))):
                calls.answer(output[1], refused=False)
        yield _found(self, record, line, calls)


def _commands(message: Fields) -> list[Any]:
    """The commands that a message of the policy ran. A message with several code fences is malformed."""
    if "actions" in (extra := as_object(message.get("extra"))):
        return [action.get("command") for action in objects_in(extra["actions"])]
    if message.get("role") != "assistant":
        return []
    commands = [command.strip() for command in _COMMAND.findall(text_of(message.get("content")))]
    return commands if len(commands) < 2 else [None]


def _shell_call(command: Any, *, own_shell: bool = False) -> LoggedCall | None:
    call = tool_call("bash", {"command": command}) if isinstance(command, str) else None
    return call and replace(call, own_shell=own_shell)


def _found(reader: Reader, record: Fields, line: int, calls: CallCollector) -> Found:
    status = find(record, "info.exit_status")
    episode = calls.episode(line, cut="info" in record and str(status).lower() != "submitted")
    # Only the file's name says which task it was.
    return Found(episode, {"instance_id": reader.path.name.partition(".traj")[0]} | record)
