"""Plays the same episodes before and after all the load of a larger study, to show what that load broke for good."""

import itertools
from dataclasses import dataclass, field

from envusers.core.findings import Finding
from envusers.studies.context import Context
from envusers.studies.integrity.changes import change_findings, changes_in
from envusers.studies.integrity.drive import why_not_applicable
from envusers.studies.integrity.scripts import Scripts, there_and_back
from envusers.studies.integrity.trace import Trace, traces_of

_GROUPS = 8
_LOGGED_GROUPS = 64
_LIMIT_S = 8
_CONTROL_PLAYS = 256


def last_play_s(script_s: float) -> float:
    """How long the play at the end takes, if one script takes `script_s`."""
    return min(_GROUPS * script_s, _LIMIT_S + script_s)


@dataclass
class Witness:
    """Its runs fail no study, because the parts around them judge failures."""

    plays: list[Trace] = field(default_factory=list)
    _scripts: Scripts | None = None

    def play(self, context: Context, name: str) -> None:
        """The first call is the reference for each later one. `name` is the run's folder. Raises CutShort."""
        if why_not_applicable(context):
            return
        if self._scripts is None:
            users = _LOGGED_GROUPS * context.spec.settings.group_size
            self._scripts = Scripts(context, _GROUPS, users, always_short=True)
            self._play(name, there_and_back(self._scripts.sample))
            return
        self._scripts.context = context
        self._play(name, sorted({play["group"] for play in self.plays if play["ok"]}))
        unsure = (change for change in changes_in(self.plays, ()) if not change.is_sure)
        groups = sorted({switch.first.trace["group"] for change in unsure for switch in change.switches})
        self._play(f"{name}-control", list(itertools.islice(itertools.cycle(groups), _CONTROL_PLAYS)))

    def _play(self, name: str, groups: list[int]) -> None:
        if groups and self._scripts:
            for run in self._scripts.play_alone(name, groups, _LIMIT_S, judged=False):
                self.plays += traces_of(run.episodes)

    def findings(self) -> list[Finding]:
        return list(change_findings(changes_in(self.plays, ())))
