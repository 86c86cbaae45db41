"""The options of `envusers capacity`."""

from typing import Annotated

from pydantic import Field

from envusers.core.options import REQUIRED, Size, option
from envusers.studies.options import Number, StudyOptions, TimeLimit, time_limit_option

Cores = Annotated[float, Field(ge=0.001, le=10**6)]


class CapacityOptions(StudyOptions):
    max_users: Number = option(REQUIRED, "N", "The largest trial allowed.")
    start: Number = option(16, "N", "The first trial's size.")
    target: Number | None = option(None, "N", "Sessions that you need, to be told how many replicas that takes.")
    max_memory: Size | None = option(
        None, "SIZE", "The most memory that the server may take (all but a tenth of its machine's)."
    )
    replica_memory: Size | None = option(None, "SIZE", "The memory of one replica (the server's own limit).")
    replica_cores: Cores | None = option(None, "N", "The cores of one replica (the server's own limit).")
    time_limit: TimeLimit | None = time_limit_option(1800)
