"""The options of `envusers drill`."""

from collections.abc import Iterator
from typing import Annotated, Literal

from envusers.core.options import ANY_CASE, Time, option
from envusers.studies.options import Number, StudyOptions, TimeLimit, time_limit_option


class DrillOptions(StudyOptions):
    disrupt: Annotated[Literal["kill", "restart", "pause"] | None, ANY_CASE] = option(
        None, None, "What happens to one replica that envusers started. After a kill it is started again."
    )
    disrupt_command: str | None = option(
        None, "CMD", "Run this in place of --disrupt, such as a rolling restart. It should end when that has."
    )
    sessions: Number = option(32, "N", "Users in an RL step.", "-u")
    pause_time: Time = option(5.0, "SECONDS", "How long --disrupt pause lasts.")
    recovery_timeout: Time = option(120.0, "SECONDS", "How long after the disruption the server may take to recover.")
    ignore: list[str] = option([], "FIELD", "Do not compare fields whose path ends with this; * works. Repeatable.")
    time_limit: TimeLimit | None = time_limit_option(1800)

    def conflicts(self) -> Iterator[str]:
        if bool(self.disrupt) == bool(self.disrupt_command):
            yield "say how to disturb the server: give either --disrupt kill, restart or pause, or --disrupt-command"
