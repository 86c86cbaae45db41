"""Declares `envusers drill`, and makes its page."""

from functools import partial

from envusers.core.text import amount
from envusers.runs.page import Chart, Link, Section, Series, Table, Tiles
from envusers.studies.base import Study
from envusers.studies.drill.drive import THINK_S, TURNS, DrillData, drive
from envusers.studies.drill.judge import DrillResult, judge
from envusers.studies.drill.options import DrillOptions
from envusers.studies.options import SHAPE_OPTIONS


def _sections(result: DrillResult) -> list[Section]:
    time = partial(amount, unit="s")
    figures = [
        ("Episodes lost", f"{result['episodes_lost'] or 0:,}", f"of {result['episodes_under_way'] or 0:,} under way"),
        ("Groups lost", f"{result['groups_lost'] or 0:,}", ""),
        ("Time to recover", time(result["recovery_s"]), ""),
        ("Delay of the step", time(result["step_delay_s"]), f"undisturbed, it takes {time(result['step_s'])}"),
    ]
    losses_s = result["losses_s"]
    so_far = Series("lost", [0, *losses_s], range(len(losses_s) + 1), color="red")
    chart = Chart("Episodes lost so far", "seconds after the disruption began", "episodes", [so_far], wide=True)
    rows = [[Link(e["run"], e["run"]), time(e["wall_s"]), e["ok"], e["failed"]] for e in result["steps"]]
    return [
        Section("", [Tiles(figures)] if result["disruption"] else []),
        Section("Losses", [chart] if losses_s else []),
        Section("RL steps", [Table(["Step", "wall time", "ok", "failed"], rows)] if rows else []),
    ]


STUDY = Study[DrillOptions, DrillData](
    name="drill",
    description="Disturb one replica in the middle of an RL step. Report the episodes and groups that are lost, the "
    "time to recover, and whether any episode goes on with lost state or a wrong reward.",
    epilog=f"Unless given, episodes have up to {TURNS[1]} turns and think for {THINK_S[0]} to {THINK_S[1]} s. "
    "--threshold judges the disturbed step. Exit codes: 0 it recovered and no episode went on wrongly, 1 otherwise, "
    "2 could not start, 3 cannot tell.",
    options=DrillOptions,
    controlled={
        **dict.fromkeys(SHAPE_OPTIONS, "it plays single RL steps"),
        "users": "give the users of an RL step as --sessions",
    },
    most_users=lambda options: options.sessions,
    data=DrillData,
    drive=drive,
    judge=judge,
    report=_sections,
)
