"""Prints every option that a locustfile's run accepts, as JSON. The Python functions check their keywords with it."""

import argparse
import json
import sys

from envusers.harness import main  # noqa: F401  # This loads Locust first.

# isort: split
from locust.argument_parser import get_parser, parse_locustfile_paths
from locust.main import merge_locustfiles_content

from envusers.harness import listeners  # noqa: F401  # This adds our options.


def _form(action: argparse.Action) -> str:
    if action.nargs == 0:
        return "flag"
    if isinstance(action, argparse._AppendAction):
        return "repeated"
    return "words" if action.nargs in ("*", "+") else "value"


if __name__ == "__main__":
    merge_locustfiles_content(parse_locustfile_paths(sys.argv[1].split(",")))
    actions = get_parser()._actions
    forms = {name: _form(action) for action in actions for name in action.option_strings if name.startswith("--")}
    print("\n" + json.dumps(forms))
