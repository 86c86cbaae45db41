"""The options of `envusers check`."""

from typing import Annotated

from pydantic import Field

from envusers.core.options import Time, option
from envusers.studies.options import StudyOptions

_IDLE_MAX_S = 60.0


class CheckOptions(StudyOptions):
    idle: bool = option(
        False, None, "Also find how long a session can be idle, and when the server closes an idle HTTP connection."
    )
    idle_max: Annotated[Time, Field(ge=0.1)] | None = option(
        None, "TIME", f"The longest gap to try ({_IDLE_MAX_S:g} s). Implies --idle."
    )

    @property
    def longest_idle_s(self) -> float | None:
        """This is None if no idle test was asked for."""
        return self.idle_max or (_IDLE_MAX_S if self.idle else None)
