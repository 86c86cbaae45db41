"""Declares `envusers integrity`."""

from envusers.studies.base import Study
from envusers.studies.integrity.drive import THINK_S, TIMEOUT_S, TURNS, IntegrityData, drive
from envusers.studies.integrity.judge import judge
from envusers.studies.integrity.options import IntegrityOptions
from envusers.studies.integrity.report import sections_of
from envusers.studies.options import SHAPE_OPTIONS

STUDY = Study[IntegrityOptions, IntegrityData](
    name="integrity",
    description="Play seeded scripts alone and then among other sessions, and compare observations, rewards and done "
    "flags. Also look for other sessions' text in replies, for silent resets and for replies that come one late.",
    epilog=f"Unless given, scripts have {TURNS[0]} to {TURNS[1]} turns, think for up to {THINK_S[1]} s, and use "
    f"--client-timeout {TIMEOUT_S}, or more under load if the env is slow. "
    "Exit codes: 0 the same, 1 a mismatch, a foreign marker or a failed episode, 2 could not start, 3 cannot tell.",
    options=IntegrityOptions,
    controlled={
        **dict.fromkeys(SHAPE_OPTIONS, "it replays scripts alone and then together; give -u, --scripts and --rounds"),
        "--empty-args": "it puts a marker of each session into the arguments",
    },
    most_users=lambda options: options.users,
    data=IntegrityData,
    drive=drive,
    judge=judge,
    report=sections_of,
)
