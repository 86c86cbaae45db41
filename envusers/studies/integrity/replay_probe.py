"""`envusers integrity --replay` loads this beside a locustfile, so that the log's content stays out of the output."""

from envusers.users.hooks import installed
from envusers.users.transcript import TranscriptHooks


def install(plan: None) -> None:
    installed.remove(TranscriptHooks.if_asked_for)
