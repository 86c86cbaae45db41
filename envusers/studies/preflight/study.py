"""Declares `envusers preflight`."""

from envusers.studies.base import Study
from envusers.studies.options import SHAPE_OPTIONS
from envusers.studies.preflight.drive import drive
from envusers.studies.preflight.judge import judge
from envusers.studies.preflight.options import PreflightOptions
from envusers.studies.preflight.report import sections_of
from envusers.studies.preflight.results import PreflightData

STUDY = Study[PreflightOptions, PreflightData](
    name="preflight",
    description="Say whether a server is ready for a training run: go, no go or cannot tell. This plays check, soak, "
    "the idle test, capacity, a few RL steps and integrity with one workload, beside a few episodes in real time. "
    "It gives the replicas, the env's cost per step, settings for the trainer, and each finding with its remedy.",
    epilog="It usually takes under five minutes. Exit codes: 0 go, 1 no go, 2 could not start, 3 cannot tell.",
    options=PreflightOptions,
    controlled={
        **dict.fromkeys(SHAPE_OPTIONS, "each of its parts plays a shape of its own"),
        "users": "give the number of sessions as --sessions",
    },
    most_users=lambda options: options.sessions,
    data=PreflightData,
    drive=drive,
    judge=judge,
    report=sections_of,
)
