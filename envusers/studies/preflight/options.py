"""The options of `envusers preflight`."""

from typing import Annotated

from pydantic import Field

from envusers.core.options import REQUIRED, Size, option
from envusers.studies.capacity.options import Cores
from envusers.studies.options import Number, StudyOptions, TimeLimit, time_limit_option
from envusers.studies.preflight.plan import TIME_LIMIT_S
from envusers.studies.soak.options import TRAINING_STEPS


class PreflightOptions(StudyOptions):
    sessions: Annotated[Number, Field(ge=2)] = option(
        REQUIRED, "N", "Sessions that the training run has open at once. The load never goes beyond this."
    )
    time_limit: TimeLimit = time_limit_option(TIME_LIMIT_S)
    training_steps: Number = option(
        TRAINING_STEPS, "N", "The steps of the planned training. A leak that lasts that long is only a warning."
    )
    replica_memory: Size | None = option(None, "SIZE", "The memory of one replica (the server's own limit).")
    replica_cores: Cores | None = option(None, "N", "The cores of one replica (the server's own limit).")
    no_official_client: bool = option(False, None, "Use envusers' own deadlines and pings, not the official client's.")
