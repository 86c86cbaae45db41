"""The words of the start form: the labels of its fields, their help, and messages that name fields and not options."""

import re

from envusers.core.options import flag
from envusers.core.settings import WEB_OPTIONS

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

    def labelled(found: re.Match[str]) -> str:
        if label := _LABELS.get(found[0]):
            return f'"{label}"'
        is_said = "command line" in message or not found[0].startswith("--")
        return found[0] if is_said else f"{found[0]} (on the command line)"

    # Only a shell needs a threshold in quotes.
    return _OPTION.sub(labelled, message.replace(", in quotes,", ","))
