"""Declares `envusers sweep`."""

from pathlib import Path

from envusers.studies.base import Study
from envusers.studies.options import SHAPE_OPTIONS
from envusers.studies.sweep.drive import drive
from envusers.studies.sweep.files import RAW, TABLE
from envusers.studies.sweep.judge import SweepData, judge
from envusers.studies.sweep.options import SweepOptions
from envusers.studies.sweep.report import sections_of

STUDY = Study[SweepOptions, SweepData](
    name="sweep",
    description="Run a grid of bursts against openenv-scaling's benchmark env, with that project's flags, and write "
    f"its {RAW} and {TABLE}. A request is connect, reset, one step that waits, and close.",
    epilog="-u and -t mean what they do in openenv-scaling, not users and run time. --urls A,B uses several servers "
    "in turn. Options of `envusers run` such as --processes and --max-lag-ms are passed on. Exit codes: 0 some batch "
    "succeeded for every mode and wait, 1 otherwise, 2 could not start, 3 a run was invalid.",
    options=SweepOptions,
    controlled={
        **dict.fromkeys((*SHAPE_OPTIONS, "users", "group_size"), "each run is one burst of --requests"),
        **dict.fromkeys(
            ("min_turns", "max_turns", "think", "think_min", "think_max", "action", "verify"),
            "a request is always connect, reset, one step that waits, and close",
        ),
    },
    most_users=lambda options: max(cell.num_requests for cell in options.grid()),
    data=SweepData,
    drive=drive,
    judge=judge,
    report=sections_of,
    own_locustfile=str(Path(__file__).with_name("locustfile.py")),
)
