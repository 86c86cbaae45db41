"""What a policy would write for a task: the answer that the task's row holds, or else a generated one.

A verifier that cannot find an answer in the text returns before its costly part, so the answer is put into the form
that the task asks for.
"""

import random
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import orjson

GENERATED_ANSWERS = (
    "The tasks hold no answer, so generated ones were verified, which may cost less work than real ones. "
    """Give real ones with --replay, or with --action '{"text": "..."}'."""
)
_WHOLE_REPLY_KEYS = ("response", "completion")
_ANSWER_KEY = re.compile(
    r"(?:(?:expected|gold|gt|reference|correct|canonical)_(?:answer|result|output|solution|sql|action|judge?ment)s?"
    r"|answer|ground_truth|solution|target|gold|reference|label|translation)$"
)
_CODE_KEY = re.compile("sql|canonical")
_TEXT_KEYS = ("output", "content", "text")
_TAGGED = re.compile(r"<(\w+)>[^<>\n\\]{1,40}</\1>")
_CODE_FENCE = re.compile(r"```(python|cpp|sql|lean4?|bash|json)\b|\b(python|sql)\b", re.I)
_PROGRAMS = {"sql": "SELECT {};", "cpp": "int main() {{ return {} * 0; }}", "bash": "echo {}", "python": "print({})"}


class Answer(NamedTuple):
    text: str
    is_generated: bool


def answer_for(task: Mapping[str, Any], observation: Mapping[str, Any], rng: random.Random) -> Answer:
    """The policy's last message. `observation` is that of the reset, which may hold the prompt."""
    if reply := next(filter(None, (_text_in(task.get(key)) for key in _WHOLE_REPLY_KEYS)), None):
        return Answer(reply, False)
    key, known = next(_known_answers(task), ("", None))
    text, prompt = known or str(rng.randint(1, 99)), _as_text([task, observation])
    if _CODE_KEY.search(key) and "```" not in text:
        text = f"```{'sql' if 'sql' in key else 'python'}\n{text}\n```"
    elif "boxed" in prompt:
        text = text if "\\boxed" in text else f"The answer is \\boxed{{{text}}}"
    elif "<answer>" in prompt:
        text = text if "<answer>" in text else f"<answer>{text}</answer>"
    elif known is None and (fence := _CODE_FENCE.search(prompt)):
        language = (fence[1] or fence[2]).lower()
        text = f"```{language}\n{_PROGRAMS.get(language, '{}').format(text)}\n```"
    elif "####" in prompt:
        text = text if "####" in text else f"#### {text}"
    elif "Answer:" in prompt:
        text = f"Answer: {text}"
    return Answer(text, known is None)


def move_for(task: Mapping[str, Any], observation: Mapping[str, Any], rng: random.Random) -> Answer:
    """One of the moves that the text offers, as in `<action>hit</action> or <action>stand</action>`, or an answer."""
    for source in (observation, task):
        by_tag: dict[str, set[str]] = {}
        for found in _TAGGED.finditer(_as_text(source)):
            by_tag.setdefault(found[1], set()).add(found[0])
        # A single example is only a placeholder.
        if len(moves := max(by_tag.values(), key=len, default=())) > 1:
            return Answer(rng.choice(sorted(moves)), False)
    return answer_for(task, observation, rng)


def expected_calls(task: Mapping[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """The tool calls that the task's row holds as its right answer."""
    fields = (field for part in _parts(task) for field in part.items())
    return list(_calls_in([value for key, value in fields if str(key).startswith("expected")]))


def _parts(task: Mapping[str, Any], levels: int = 2) -> Iterator[Mapping[str, Any]]:
    """Yield the row, and then the objects in it, such as `reward_model` or `task_input`."""
    yield task
    for value in task.values() if levels else ():
        if isinstance(value, dict):
            yield from _parts(value, levels - 1)


def _calls_in(values: list[Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    for value in values:
        match value:
            case {"name": str(name), "arguments": arguments}:
                with suppress(ValueError):
                    if isinstance(parsed := orjson.loads(arguments) if type(arguments) is str else arguments, dict):
                        yield name, parsed
            case {"calls": list(inner)} | list(inner):
                yield from _calls_in(inner)


def _known_answers(task: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield each answer with its key."""
    for fields in _parts(task):
        # A key such as `expected_answer` is surer than one such as `label`, and an answer is shorter than a solution.
        for key in sorted(filter(_ANSWER_KEY.match, map(str, fields)), key=lambda key: "answer" not in key):
            if (value := fields.get(key)) not in (None, "", [], {}):
                is_choice = isinstance(value, list) and isinstance(value[0], str)
                yield key, value[0] if is_choice else _text_in(value) or _as_text(value)


def _text_in(value: Any) -> str:
    """The text of a message, or of the last of several, in the forms of the OpenAI APIs."""
    for _ in range(8):
        if isinstance(value, list) and value:
            value = value[-1]
        elif isinstance(value, dict):
            value = next((value[key] for key in _TEXT_KEYS if key in value), None)
    return value if isinstance(value, str) else ""


def _as_text(value: object) -> str:
    try:
        return orjson.dumps(value, default=str, option=orjson.OPT_NON_STR_KEYS).decode()
    except TypeError:
        return ""
