"""The options of `envusers capacity`."""

from envusers.core.options import REQUIRED, Size, option
from envusers.studies.options import Number, StudyOptions, time_limit_option


class CapacityOptions(StudyOptions):
    max_users: Number = option(REQUIRED, "N", "The largest trial allowed.")
    start: Number = option(16, "N", "The first trial's size.")
    target: Number | None = option(None, "N", "Sessions that you need, to be told how many replicas that takes.")
    max_memory: Size | None = option(
        None, "SIZE", "The most memory that the server may take (all but a tenth of its machine's)."
    )
    time_limit: Number | None = time_limit_option(1800)
