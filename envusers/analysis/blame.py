"""Decides whose fault an error is, from the evidence. `docs/verdicts.md` explains the order."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from envusers.analysis.error_words import calls_it_illegal, is_exception_text, load_in
from envusers.core.errors import ErrorMark
from envusers.workload.validity import Validity

Blamed = Literal["agent", "server", "unclear"]


class ErrorEvidence(NamedTuple):
    words: str
    mark: ErrorMark | None
    """This is None for a reply that reports no error."""
    validity: Validity = "unknown"
    reply_texts: Sequence[str] = ()
    """The whole reply as text. The user's patterns are searched in it too."""
    refused_in_log: bool = False


class UserRules(NamedTuple):
    """The patterns of --agent-error and --server-error."""

    agent: Sequence[re.Pattern[str]] = ()
    server: Sequence[re.Pattern[str]] = ()


class Ruling(NamedTuple):
    blamed: Blamed
    why: str
    failure_code: str | None = None
    """The failure to record in place of the one that the client proposed."""
    is_doubtful: bool = False
    """Whether the ruling raises the warning `blame_unclear`."""
    is_success: bool = False
    """Whether the call still counts as a successful one."""


RULINGS = {
    "user_server": Ruling("server", "It matches --server-error.", "declared_error"),
    "user_agent": Ruling("agent", "It matches --agent-error."),
    "server": Ruling("server", "No mistake in a call can cause it."),
    "agent": Ruling("agent", "The protocol's client reports it as a refusal."),
    "unlisted_tool": Ruling("agent", "The server does not list this tool."),
    "breaks_schema": Ruling("agent", "The call does not meet the server's schema."),
    "illegal_move": Ruling("agent", "The move was not among the legal ones that the env gave."),
    "rate_limited": Ruling("server", "It reports a rate limit, which load causes.", "rate_limited"),
    "upstream_timeout": Ruling("server", "It reports a timeout, which load causes.", "upstream_timeout"),
    "bad_call": Ruling("agent", "The server's framework rejected the arguments before the env ran."),
    "refusal": Ruling("agent", "The server's framework marks it as a deliberate refusal."),
    "crash": Ruling("server", "The server's framework marks it as a crash."),
    "exception": Ruling("server", "The reply holds the text of an exception, and nothing was wrong with the call."),
    "logged": Ruling("agent", "The same call was refused in the replayed log."),
    "called_illegal": Ruling("agent", "The env says that the move is illegal, and we cannot check that.", None, True),
    "suspected": Ruling("agent", "The server says that the call is wrong, and we cannot check that.", None, True),
    "error_field": Ruling("unclear", "An ordinary reply has an error in it, and nothing says whose fault.", None, True),
    "no_success": Ruling("unclear", "An ordinary reply says that it failed, and nothing says why.", None, True, True),
    "error_text": Ruling("unclear", "A result begins like an error, but is not marked as one.", None, True, True),
    "exit_code": Ruling("agent", "The code that the call ran exited with an error.", None, False, True),
    "refused_with_exception": Ruling("agent", "It is marked as a refusal, but has an exception's text.", None, True),
    "valid_call": Ruling("server", "The call was valid, and nothing marks the error as a deliberate refusal."),
    "unexplained": Ruling("server", "Nothing shows that the call was wrong, or that the refusal was deliberate."),
}
OWN_MISTAKES = frozenset(("user_agent", "unlisted_tool", "breaks_schema", "illegal_move", "bad_call"))
"""The rulings on calls that are known to be wrong, whatever state the server is in."""


def decide(evidence: ErrorEvidence, rules: UserRules) -> str | None:
    """Return the key of the ruling in RULINGS, or None if the reply is not an error."""
    words, mark, validity = evidence.words, evidence.mark, evidence.validity
    texts = (words, " ".join(words.split()), *evidence.reply_texts)

    # 1. What the user has declared.
    for key, patterns in (("user_server", rules.server), ("user_agent", rules.agent)):
        if any(pattern.search(text) for pattern in patterns for text in texts if text):
            return key
    if mark in (None, "server", "agent", "exit_code"):
        return mark

    # 2. What the client knows about the call.
    if validity in ("unlisted_tool", "breaks_schema", "illegal_move"):
        return validity

    # 3. Statuses that load causes, and what the framework says.
    if load := load_in(words):
        return load
    if mark == "refusal" and is_exception_text(words) and not evidence.refused_in_log:
        # A tool may catch every exception and raise it again as a refusal.
        return "refused_with_exception"
    if mark in ("bad_call", "refusal", "crash"):
        return mark

    # 4. The rest is the server's fault, unless the reply is an ordinary one or calls the move illegal.
    if evidence.refused_in_log:
        return "logged"
    if validity != "legal_move" and calls_it_illegal(words):
        return "called_illegal"
    if mark == "error_text":
        # A tool that runs the agent's code returns tracebacks too, so the text of an exception proves nothing here.
        return mark
    if mark in ("error_field", "no_success"):
        return "exception" if is_exception_text(words) else mark
    if validity == "unknown":
        return "suspected" if mark == "suspects_call" and not is_exception_text(words) else "unexplained"
    return "valid_call"
