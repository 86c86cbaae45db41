"""The words of the start form: the labels of its fields, their help, and messages that name fields and not options."""

import re

from envusers.core.options import flag
from envusers.core.settings import WEB_OPTIONS
from envusers.core.text import listed

HELP = {
    "think": "lognormal:MEDIAN,P90 or exponential:MEAN",
    "reset_data": "Reset arguments as JSON. The rows of a list are cycled by episode",
    "action": "Actions as JSON, in place of generated ones. The rows of a list are cycled by turn",
    "reward_field": "The dotted path of the reward in the rollout log",
    "join_on": "The key that pairs the rollout log with the task file",
}
"""This replaces the help of options that speak of files or of other options."""

_LABELS = {
    **{flag(name): name.replace("_", " ").title() for name in WEB_OPTIONS},
    **dict.fromkeys(("-u", "--users", "user_count"), "Number of users"),
    **dict.fromkeys(("-t", "--run-time", "run_time"), "Run time"),
    **dict.fromkeys(("-r", "--spawn-rate", "spawn_rate"), "Ramp up"),
    **dict.fromkeys(("-H", "--host"), "Host"),
    "--replay": "Rollout log",
}
_OPTION = re.compile(r"(?<![\w'-])(?:--?[a-zA-Z][a-z-]*|user_count|run_time|spawn_rate)(?![\w'])")


def in_the_forms_words(message: str) -> str:
    """Replace each option that has a field by the field's label, and say where the other options are given."""
    # Only a shell needs a threshold in quotes.
    message = _OPTION.sub(_labelled, message.replace(", in quotes,", ","))
    others = [*dict.fromkeys(word for word in _OPTION.findall(message) if word.startswith("--"))]
    if not others or "command line" in message:
        return message
    return f"{message} (The form has no field for {listed(others, 'or')}: use the command line.)"


def _labelled(found: re.Match[str]) -> str:
    return f'"{label}"' if (label := _LABELS.get(found[0])) else found[0]
