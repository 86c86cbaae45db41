"""Declares `envusers integrity`."""

from envusers.studies.base import Study
from envusers.studies.integrity.drive import IntegrityData, drive
from envusers.studies.integrity.judge import judge
from envusers.studies.integrity.options import IntegrityOptions
from envusers.studies.integrity.report import sections_of
from envusers.studies.integrity.scripts import THINK_S, TIMEOUT_S, TURNS
from envusers.studies.options import SHAPE_OPTIONS

STUDY = Study[IntegrityOptions, IntegrityData](
    name="integrity",
    description="Play the same episodes alone, among other sessions, and alone again, and compare observations, "
    "rewards and done flags. Also look for other sessions' text in replies, for silent resets and for replies to the "
    "previous request. With --replay, the episodes are those of the log, and must earn what they earned there.",
    epilog=f"Unless given, scripts have {TURNS[0]} to {TURNS[1]} turns, think for up to {THINK_S[1]} s, and use "
    f"--client-timeout {TIMEOUT_S}, or more under load if the env is slow. "
    "Exit codes: 0 the same, 1 a wrong reply or reward, or a failed episode, 2 could not start, 3 cannot tell.",
    options=IntegrityOptions,
    controlled={
        **dict.fromkeys(SHAPE_OPTIONS, "it replays scripts alone and then together; give -u, --scripts and --rounds"),
        "empty_args": "it puts a marker of each session into the arguments",
    },
    most_users=lambda options: options.users,
    data=IntegrityData,
    drive=drive,
    judge=judge,
    report=sections_of,
)
