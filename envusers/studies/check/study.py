"""Declares `envusers check`."""

from envusers.protocols.detect import REPLY_TIMEOUT_S
from envusers.studies.base import Study
from envusers.studies.check.drive import SESSIONS, drive
from envusers.studies.check.judge import judge
from envusers.studies.check.options import CheckOptions
from envusers.studies.check.report import sections_of
from envusers.studies.check.results import CheckData
from envusers.studies.options import SHAPE_OPTIONS

STUDY = Study[CheckOptions, CheckData](
    name="check",
    description="Find out whether a server works. This detects its protocol, plays one episode, calls each tool with "
    "generated arguments, opens a few sessions at once, and names the command to try next. With a locustfile, the "
    "episode plays that file's tasks.",
    epilog="The tools are really called: keep some out with --exclude-tools. Options such as --reset-data and "
    f"--action apply; --client-timeout is {REPLY_TIMEOUT_S:g} here. "
    "Exit codes: 0 it works, 1 it does not, 2 could not start, 3 cannot tell.",
    options=CheckOptions,
    controlled={
        **dict.fromkeys((*SHAPE_OPTIONS, "users", "tags", "exclude_tags"), "it plays a few episodes of its own"),
        "hosts": "check one server at a time, with --host",
    },
    most_users=lambda options: SESSIONS,
    data=CheckData,
    drive=drive,
    judge=judge,
    report=sections_of,
)
