"""A command's options, declared as the fields of a model. The command line and the Python functions both follow it."""

import argparse
from collections.abc import Container, Iterator, Mapping
from typing import Annotated, Any, Literal, Self, cast, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from envusers.core.errors import SetupError
from envusers.core.units import Unit, parse_quantity


def with_unit(unit: Unit) -> BeforeValidator:
    """Accept text such as 2m or 8GB. A bare number is in `unit`."""
    return BeforeValidator(lambda value: parse_quantity(value, unit) if isinstance(value, str) else value)


def _split_items(value: object) -> object:
    items = value if isinstance(value, list | tuple) else [value]
    return [part for item in items for part in split_list(str(item))]


Count = Annotated[int, Field(ge=1, le=10**12)]
Time = Annotated[float, with_unit("s"), Field(ge=0, le=86_400)]
"""Seconds, or a number with a unit, as in 2m."""
Size = Annotated[float, with_unit("bytes"), Field(gt=0)]
"""Bytes, or a number with a unit, as in 8GB."""
COMMA_SEPARATED = BeforeValidator(_split_items)
ONE_OR_MORE = BeforeValidator(lambda value: list(map(str, value if isinstance(value, list | tuple) else [value])))
ANY_CASE = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
REQUIRED: Any = ...


def option(
    default: Any,
    metavar: str | None,
    text: str,
    *spellings: str,
    web: bool = False,
    heading: str | None = None,
    usual_in: Literal["run", "all"] | None = None,
) -> Any:
    """Declare an option. One whose default is the empty list can be repeated.

    `web` puts the option in the web form. Only options that cannot name a file or a command may have it.
    `heading` begins a group in the help and in the manual, to which the options declared after it also belong.
    `usual_in` moves an option of a run to the top of the help, either of `run` alone or of the studies too.
    """
    extra: dict[str, Any] = {"metavar": metavar, "web": web, "spellings": list(spellings)}
    extra |= {"heading": heading, "usual_in": usual_in}
    return Field(default, description=text, json_schema_extra=extra)


class _Default(str):
    """The parser gives this for an option that was left out, to distinguish it from the same value typed in."""


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, extra="forbid", defer_build=True)

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Validate parsed options, and ignore those of others. Raises SetupError with every mistake at once."""
        validated = cls.each_by_itself(options)
        if conflicts := list(validated.conflicts()):
            raise SetupError("; ".join(conflicts))
        return validated

    @classmethod
    def each_by_itself(cls, options: Mapping[str, Any]) -> Self:
        """Like `from_options`, but without asking whether the options go together."""
        try:
            return cls(**cls.given_in(options))
        except ValidationError as error:
            raise SetupError("; ".join(map(_describe, error.errors()))) from None

    @classmethod
    def given_in(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return those of the parsed options that belong to this model and were not left out."""
        return {
            name: value
            for name, field in cls.model_fields.items()
            if (value := options.get(name)) not in (None, "") and not isinstance(value, _Default)
            # A flag that was left out is False.
            if value is not False or field.default
        }

    def given(self) -> dict[str, Any]:
        """Return the values that were set, as opposed to the defaults."""
        return self.model_dump(exclude_unset=True)

    def conflicts(self) -> Iterator[str]:
        """Describe each pair of options that cannot go together."""
        yield from ()

    @classmethod
    def declared(cls, name: str) -> dict[str, Any]:
        """What was given to `option`, apart from the default and the text."""
        return cast(dict[str, Any], cls.model_fields[name].json_schema_extra)

    @classmethod
    def arguments(cls) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each option's name, with its keywords for `add_argument`.

        The parser leaves values as text, because Locust sends them to its workers and its web form. The model
        validates them later, all at once.
        """
        for name, field in cls.model_fields.items():
            keywords: dict[str, Any] = {"help": (field.description or "").replace("%", "%%")}
            if field.annotation is bool:
                yield name, {**keywords, "action": "store_true"}
                continue
            keywords["metavar"] = "|".join(_choices(field.annotation)) or cls.declared(name)["metavar"]
            if field.is_required():
                keywords["required"] = True
            elif field.default == []:
                keywords["action"] = "append"
            elif field.default is not None:
                shown = f"{field.default:g}" if isinstance(field.default, float) else field.default
                shown = "100MiB" if name == "max_reply_size" else shown
                keywords.update(default=_Default(shown), help=f"{keywords['help'].removesuffix('.')} ({shown}).")
            yield name, keywords

    @classmethod
    def add_to(cls, parser: argparse._ActionsContainer, names: Container[str] | None = None) -> None:
        """Add the options, or those named, to a parser or to one of its groups."""
        for name, keywords in cls.arguments():
            if names is None or name in names:
                spellings = sorted([flag(name), *cls.declared(name)["spellings"]], key=lambda it: it.startswith("--"))
                parser.add_argument(*spellings, dest=name, **keywords)

    @classmethod
    def by_heading(cls) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        heading = ""
        for name in cls.model_fields:
            heading = cls.declared(name)["heading"] or heading
            groups.setdefault(heading, []).append(name)
        return groups


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def option_words(name: str, value: Any) -> list[str]:
    """Spell an option as it would be typed. A list repeats it."""
    if value is True:
        return [flag(name)]
    items = value if isinstance(value, list) else [value]
    texts = (str(item).removesuffix(".0") if isinstance(item, float) else str(item) for item in items)
    return [word for it in texts for word in ([f"{flag(name)}={it}"] if it.startswith("-") else [flag(name), it])]


def split_list(text: str | None) -> list[str]:
    return [part.strip() for part in (text or "").split(",") if part.strip()]


def _choices(annotation: Any) -> tuple[str, ...]:
    literal = next((part for part in (annotation, *get_args(annotation)) if get_origin(part) is Literal), None)
    return get_args(literal)


_PLAINER = {"int_parsing": "should be a whole number", "float_parsing": "should be a number"}


def _describe(mistake: Mapping[str, Any]) -> str:
    if mistake["type"] == "missing":
        return f"{flag(mistake['loc'][0])} is required"
    problem = mistake["msg"].removeprefix("Value error, ").removeprefix("Input ")
    problem = _PLAINER.get(mistake["type"], problem)
    given = mistake["input"]
    shown = ", ".join(map(repr, given)) if isinstance(given, list) and given else repr(given)
    return f"{flag(mistake['loc'][0])} {shown}: {problem}"
