"""The options of `envusers soak`."""

from typing import Annotated

from pydantic import Field, field_validator

from envusers.core.errors import did_you_mean
from envusers.core.options import COMMA_SEPARATED, Time, option
from envusers.studies.options import Number, StudyOptions, time_limit_option
from envusers.studies.soak.leaks import ENDINGS

TRAINING_STEPS = 2000


class SoakOptions(StudyOptions):
    waves: Annotated[int, Field(ge=2, le=2000)] = option(8, "N", "Waves to measure, after a warm-up.")
    users: Number = option(32, "N", "Episodes at once.", "-u")
    endings: Annotated[list[str], COMMA_SEPARATED] = option(
        [], "A,B,...", f"Some of {', '.join(ENDINGS)} (all that apply)."
    )
    settle: Time = option(2.0, "SECONDS", "Longest wait for the server to clean up after a step.")
    silent_wait: Time = option(60.0, "SECONDS", "Longest wait for the server to end sessions that have gone silent.")
    cache_life: Time = option(
        65.0, "SECONDS", "Growth is a leak only if it goes on for longer than this. With 0, the waves alone decide."
    )
    training_steps: Number = option(
        TRAINING_STEPS, "N", "The steps of the planned training. If given, a leak that lasts that long only warns."
    )
    time_limit: Number | None = time_limit_option(3600)

    @field_validator("endings")
    @classmethod
    def _known_endings(cls, given: list[str]) -> list[str]:
        endings = [ending.lower() for ending in given]
        for ending in endings:
            if ending not in ENDINGS:
                hint = did_you_mean(ending, ENDINGS) or f"; choose from {', '.join(ENDINGS)}"
                raise ValueError(f"there is no ending {ending!r}{hint}")
        if set(endings) == {"silent"}:
            raise ValueError("the waves need an ending other than silent, as in normal,silent")
        return endings
