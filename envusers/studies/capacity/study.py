"""Declares `envusers capacity`."""

from envusers.studies.base import Study
from envusers.studies.capacity.drive import CapacityData, drive
from envusers.studies.capacity.judge import judge
from envusers.studies.capacity.options import CapacityOptions
from envusers.studies.capacity.report import sections_of
from envusers.studies.capacity.runs import CLIENT_TIMEOUT_S, CONNECT_TIMEOUT_S, THINK_S, TURNS
from envusers.studies.capacity.search import COLLAPSE_FACTOR, COLLAPSE_MARGIN_MS
from envusers.studies.options import SHAPE_OPTIONS

# Each env of the bundled vector pool is a process, so that pool is kept small.
_BUNDLED_POOL_USERS = 8

STUDY = Study[CapacityOptions, CapacityData](
    name="capacity",
    description="Find the most sessions that a server holds at the same moment, and name what stops it from holding "
    "more. With no --threshold, a trial passes if no episode fails and the turns' p95 stays under "
    f"{COLLAPSE_FACTOR} times that of one session plus {COLLAPSE_MARGIN_MS} ms.",
    epilog=f"Unless given, trials have {TURNS[1]} turns, think for {THINK_S[0]} to {THINK_S[1]} s, and use "
    f"--client-timeout {CLIENT_TIMEOUT_S} and --connect-timeout {CONNECT_TIMEOUT_S}. Exit codes: 0 answered, "
    "1 the server fails whatever the number of sessions, 2 could not start, 3 cannot tell.",
    options=CapacityOptions,
    controlled={
        **dict.fromkeys(SHAPE_OPTIONS, "each trial is one step whose sessions are all held at once"),
        "users": "the search chooses it; give --max-users and --start",
    },
    most_users=lambda options: min(options.max_users, _BUNDLED_POOL_USERS),
    data=CapacityData,
    drive=drive,
    judge=judge,
    report=sections_of,
)
