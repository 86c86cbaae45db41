"""Declares `envusers integrity`."""

from dataclasses import dataclass

from envusers.studies.base import Study
from envusers.studies.context import Context
from envusers.studies.integrity.drive import THINK_S, TIMEOUT_S, TURNS, IntegrityData, drive
from envusers.studies.integrity.judge import judge
from envusers.studies.integrity.options import IntegrityOptions
from envusers.studies.integrity.replay_compare import ReplayRuns
from envusers.studies.integrity.replay_drive import drive_replay
from envusers.studies.integrity.replay_judge import judge_replay, replay_sections
from envusers.studies.integrity.report import sections_of
from envusers.studies.options import SHAPE_OPTIONS


@dataclass
class _Data(IntegrityData):
    replay: ReplayRuns | None = None
    """With --replay, logged episodes take the place of the scripts, and only this field is filled."""


def _drive(context: Context, options: IntegrityOptions, data: _Data) -> None:
    if context.spec.settings.replay:
        data.replay = ReplayRuns()
        drive_replay(context, options, data.replay)
    else:
        drive(context, options, data)


STUDY = Study[IntegrityOptions, _Data](
    name="integrity",
    description="Play seeded scripts alone and then among other sessions, and compare observations, rewards and done "
    "flags. Also look for other sessions' text in replies, for silent resets and for replies to the previous request. "
    "With --replay, play logged episodes under load, and then alone those that differ from the log.",
    epilog=f"Unless given, scripts have {TURNS[0]} to {TURNS[1]} turns, think for up to {THINK_S[1]} s, and use "
    f"--client-timeout {TIMEOUT_S}, or more under load if the env is slow. "
    "Exit codes: 0 the same, 1 a mismatch, a foreign marker or a failed episode, 2 could not start, 3 cannot tell.",
    options=IntegrityOptions,
    controlled={
        **dict.fromkeys(SHAPE_OPTIONS, "it replays scripts alone and then together; give -u, --scripts and --rounds"),
        "empty_args": "it puts a marker of each session into the arguments",
    },
    most_users=lambda options: options.users,
    data=_Data,
    drive=_drive,
    judge=lambda options, data: judge_replay(data.replay, data.cut_short) if data.replay else judge(options, data),
    report=lambda result: replay_sections(result) if "replay" in result else sections_of(result),
)
