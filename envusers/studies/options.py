"""The options that every study has."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field

from envusers.core.errors import SetupError
from envusers.core.options import COMMA_SEPARATED, Options, option, with_unit

Number = Annotated[int, Field(ge=1, le=10**7)]
TimeLimit = Annotated[float, with_unit("s"), Field(gt=0, le=10**7)]

SHAPE_OPTIONS = (
    *("shape", "rl_steps", "train_time", "hold", "keep", "abort_style", "episodes", "arrival_rate"),
    *("run_time", "stop_after_turns", "reuse_sessions", "linger", "only_episode"),
)
"""The options that decide when episodes start and end. A study sets these itself."""

_OF_RUNS = {"host", "fixture", "out", "strict", "waive"}


def time_limit_option(default: int | None) -> Any:
    return option(default, "SECONDS", "Stop and report after this long, as in 90 or 15m.")


class StudyOptions(Options):
    """The first five are options of `envusers run`, repeated here for the help. A study reads them from its spec."""

    host: str | None = option(None, "URL", "The server. With none, the bundled one is started.", "-H")
    fixture: str | None = option(None, "ARGS", "Options for the bundled server; see `envusers serve -h`.")
    out: str | None = option(None, "DIR", "Where the results go (runs/<time>-<command>).")
    strict: bool = option(False, None, "Fail if there is any warning.")
    waive: Annotated[list[str], COMMA_SEPARATED] = option(
        [], "CODE", "List the findings with this code, but do not let them decide the verdict. Repeatable."
    )
    time_limit: TimeLimit | None = time_limit_option(None)

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        if isinstance(host := options.get("host"), str) and not host.strip():
            raise SetupError("--host is empty: give it a value, or leave it out to test the bundled server")
        return super().from_options(options)

    @classmethod
    def own_names(cls) -> set[str]:
        return cls.model_fields.keys() - _OF_RUNS

    def for_runs(self) -> dict[str, Any]:
        return self.model_dump(include=_OF_RUNS, exclude_unset=True)

    def directory(self, out: str | None) -> str | None:
        """Where the results go. None stands for a new folder in `runs`."""
        return out
