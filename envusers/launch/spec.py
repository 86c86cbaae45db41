"""What one run is to play. The options are parsed and their files read before there is a spec, and never again."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from envusers.core.settings import Settings
from envusers.inputs.option_files import Files


class Probe(NamedTuple):
    """A study's change to how episodes are played. The run imports the module and calls its `install(plan)`."""

    module: str
    plan: Any = None
    """It must be picklable."""


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    settings: Settings
    files: Files
    locustfile: str | None = None
    """A path, or several with commas between. With None, the run chooses one by the protocol of the host."""
    class_names: tuple[str, ...] = ()
    """The user classes that play. With none, all of the locustfile's do."""
    host: str | None = None
    users: int | None = None
    run_time_s: int | None = None
    processes: int = 1
    """The most processes that the user's --processes stands for."""
    probe: Probe | None = None
    gated: bool = False
    """Whether the run waits for `RunHandle.release` before each RL step, and once more after the last."""
    words: tuple[str, ...] = ()
    """The user's own arguments. They carry the options of Locust and of the locustfile; the fields override them."""
    given: frozenset[str] = frozenset()
    """The names of the options that the user has set in any way, such as `run_time`."""
    configured: frozenset[str] = frozenset()
    """Those of them that come from a LOCUST_ variable or a configuration file."""

    def changed(self, **values: Any) -> Self:
        """Return a copy with other values of these fields or settings. None removes a setting. Raises SetupError."""
        settings = {name: values.pop(name) for name in values.keys() & Settings.model_fields}
        if settings:
            values["settings"] = Settings.from_options(values.get("settings", self.settings).given() | settings)
        return dataclasses.replace(self, **values)

    def thinking(self, least_s: float, most_s: float) -> Self:
        """Return a copy whose think times are uniform between these two."""
        return self.changed(think=None, think_min=least_s, think_max=most_s)

    def unless_given(self, **values: Any) -> Self:
        """Like `changed`, but an option that the user has set keeps its value."""
        return self.changed(**{name: value for name, value in values.items() if name not in self.given})


@dataclass(frozen=True)
class UserClass:
    """A locustfile's class, with the turns and think times that it plays once the options have overridden its own."""

    name: str
    protocol: str
    """Its key in the registry."""
    host: str | None
    most_turns: int
    fixture: str | None
    """The class's own options for the bundled server."""
    think_mean_s: float
    think_long_s: float
    """Of 100 think times, 99 are no longer than this."""
