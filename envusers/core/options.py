"""Settings as command-line options."""

import argparse
from collections.abc import Iterator
from typing import Any, Literal, cast, get_args, get_origin

from envusers.core.settings import Settings, flag

WEB_OPTIONS = frozenset(
    name for name, field in Settings.model_fields.items() if cast(dict[str, Any], field.json_schema_extra)["web"]
)


def option_arguments() -> Iterator[tuple[str, dict[str, Any]]]:
    """Each setting's name with its keywords for `add_argument`.

    Values stay plain text or numbers, because Locust sends them to its workers and its web form. Settings
    validates them later, all at once.
    """
    for name, field in Settings.model_fields.items():
        keywords: dict[str, Any] = {"help": field.description}
        if field.annotation is bool:
            yield name, {**keywords, "action": "store_true"}
            continue
        choices = _choices(field.annotation)
        keywords["metavar"] = "|".join(choices) or cast(dict[str, Any], field.json_schema_extra)["metavar"]
        if field.default == []:
            keywords["action"] = "append"
        elif field.default is not None:
            shown = f"{field.default:g}" if isinstance(field.default, float) else field.default
            shown = "100MiB" if name == "max_reply_size" else shown
            keywords.update(default=str(shown), help=f"{keywords['help'].removesuffix('.')} ({shown}).")
        yield name, keywords


def add_options(parser: argparse._ActionsContainer) -> None:
    for name, keywords in option_arguments():
        parser.add_argument(flag(name), **keywords)


def _choices(annotation: Any) -> tuple[str, ...]:
    literal = next((part for part in (annotation, *get_args(annotation)) if get_origin(part) is Literal), None)
    return get_args(literal)
