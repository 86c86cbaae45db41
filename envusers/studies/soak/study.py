"""Declares `envusers soak`."""

from envusers.studies.base import Study
from envusers.studies.options import SHAPE_OPTIONS
from envusers.studies.soak.drive import CLIENT_TIMEOUT_S, THINK_S, TURNS, SoakData, drive
from envusers.studies.soak.judge import judge
from envusers.studies.soak.options import SoakOptions
from envusers.studies.soak.report import sections_of

STUDY = Study[SoakOptions, SoakData](
    name="soak",
    description="Play equal waves of episodes, read the server when it is quiet, and report what grows, by which way "
    "of ending a session, and when it will run out. A wave has one step of -u episodes for each ending.",
    epilog=f"Unless given, episodes have {TURNS[0]} or {TURNS[1]} turns, think for up to {THINK_S[1]} s, and use "
    f"--client-timeout {CLIENT_TIMEOUT_S}. "
    "Exit codes: 0 no leak, 1 a leak or a failed episode, 2 could not start, 3 cannot tell.",
    options=SoakOptions,
    controlled=dict.fromkeys(SHAPE_OPTIONS, "it plays equal waves; give --waves, -u and --endings"),
    most_users=lambda options: options.users,
    data=SoakData,
    drive=drive,
    judge=judge,
    report=sections_of,
)
