"""The options of `envusers integrity`."""

from typing import Annotated

from pydantic import Field

from envusers.core.options import option
from envusers.studies.options import Number, StudyOptions, TimeLimit, time_limit_option


class IntegrityOptions(StudyOptions):
    users: Annotated[int, Field(ge=2, le=10**7)] = option(32, "N", "Sessions at once.", "-u")
    scripts: Number = option(
        8, "N", "Different episodes, or groups, that are played alone at the start and at the end."
    )
    rounds: Number = option(2, "N", "How often the sessions play together.")
    ignore: list[str] = option([], "FIELD", "Do not compare fields whose path ends with this; * works. Repeatable.")
    time_limit: TimeLimit | None = time_limit_option(900)
