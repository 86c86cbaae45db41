"""The order in which evidence decides whose fault an error is."""

import re
import shlex

import pytest

from envusers.analysis.blame import RULINGS, ErrorEvidence, UserRules, decide
from envusers.analysis.error_rows import ErrorRows
from envusers.analysis.error_words import framework_mark
from envusers.protocols.replies import read_tools
from envusers.workload.tools import Tool
from envusers.workload.validity import check_action, check_arguments

FASTMCP = {"additionalProperties": False, "properties": {"k": {"type": "integer"}}, "type": "object"}
BY_HAND = {"type": "object", "properties": {"k": {"type": "integer"}}, "additionalProperties": False}


@pytest.mark.parametrize(
    ("words", "mark", "validity", "expected"),
    [
        ("", None, "unknown", None),
        ("the process is gone", "server", "breaks_schema", "server"),
        ("no", "agent", "valid", "agent"),
        ("KeyError: 'k'", "crash", "unlisted_tool", "unlisted_tool"),
        ("KeyError: 'k'", "crash", "breaks_schema", "breaks_schema"),
        ("list index out of range", "none", "illegal_move", "illegal_move"),
        ("HTTP 429 Too Many Requests", "refusal", "valid", "rate_limited"),
        ("Rate limit exceeded", "none", "valid", "rate_limited"),
        ("Client error '408 Request Timeout' for url", "crash", "valid", "upstream_timeout"),
        ("408 Client Error: Request Timeout for url", "crash", "valid", "upstream_timeout"),
        ("Upstream request timed out, please retry", "refusal", "valid", "upstream_timeout"),
        ("Error code: 429 - no quota is left", "error_field", "valid", "rate_limited"),
        ("502 Server Error: Bad Gateway for url", "error_field", "valid", "exception"),
        ("503, message='Busy', url='http://models.test'", "error_field", "valid", "exception"),
        ("'NoneType' object has no attribute 'x'", "error_field", "valid", "exception"),
        ("OperationalError: database is locked", "refusal", "valid", "refused_with_exception"),
        ("Traceback (most recent call last):", "error_text", "valid", "error_text"),
        ("Error: HTTP/1.1 429", "error_text", "valid", "rate_limited"),
        ("order 429 is unknown", "refusal", "valid", "refusal"),
        ("k is too large", "bad_call", "valid", "bad_call"),
        ("Illegal move", "crash", "valid", "crash"),
        ("Illegal move e2e5", "none", "valid", "called_illegal"),
        ("the action 'fly' is not allowed", "error_field", "unknown", "called_illegal"),
        ("Illegal move e2e4", "none", "legal_move", "valid_call"),
        ("invalid column name in the scores table", "none", "valid", "valid_call"),
        ("model file not found", "suspects_call", "valid", "valid_call"),
        ("no such tool", "suspects_call", "unknown", "suspected"),
        ("[Errno 22] Invalid argument", "suspects_call", "unknown", "unexplained"),
        ("KeyError: 'board'", "error_field", "valid", "exception"),
        ("Traceback (most recent call last):", "error_field", "unknown", "exception"),
        ("CUDA out of memory", "error_field", "valid", "exception"),
        ("database is locked", "error_field", "valid", "error_field"),
        ('"success": false', "no_success", "valid", "no_success"),
        ("database is locked", "none", "unknown", "unexplained"),
    ],
)
def test_evidence_is_taken_in_order(words, mark, validity, expected):
    assert decide(ErrorEvidence(words, mark, validity), UserRules()) == expected


def test_the_users_patterns_outrank_all_evidence_and_the_servers_pattern_wins_a_tie():
    sold, out = re.compile("sold"), re.compile("sold out")
    assert decide(ErrorEvidence("sold\n out", "crash", "valid"), UserRules(agent=[out])) == "user_agent"
    assert decide(ErrorEvidence("sold out", "refusal", "unlisted_tool"), UserRules([sold], [out])) == "user_server"
    assert decide(ErrorEvidence("", None, reply_texts=['{"note": "sold"}']), UserRules(server=[sold])) == "user_server"
    assert decide(ErrorEvidence("other", "crash"), UserRules([sold], [out])) == "crash"


def test_a_log_excuses_an_unexplained_error_but_not_a_crash():
    assert decide(ErrorEvidence("no", "none", "valid", refused_in_log=True), UserRules()) == "logged"
    assert decide(ErrorEvidence("no", "crash", "valid", refused_in_log=True), UserRules()) == "crash"


@pytest.mark.parametrize(
    ("words", "schema", "hides_crashes", "expected"),
    [
        ("Error calling tool 'boom': model file not found", FASTMCP, False, "crash"),
        ("Error calling tool 'boom': Client error '404 Not Found'", FASTMCP, False, "crash"),
        ("1 validation error for call[boom]\nk", FASTMCP, False, "bad_call"),
        ("1 validation error for call[inner]\nk", FASTMCP, False, "crash"),
        ("2 validation errors for Score\nk", FASTMCP, False, "crash"),
        ("no such order", FASTMCP, False, "refusal"),
        ("no such order", BY_HAND, False, None),
        ("", FASTMCP, False, None),
        ("Unknown tool: 'boom'", FASTMCP, False, "suspects_call"),
        ("Error executing tool boom", BY_HAND, True, "crash"),
        ("Error executing tool boom: no such order", BY_HAND, True, "refusal"),
        ("Error executing tool boom: no such order", BY_HAND, False, None),
        ("Error executing tool boom: 1 validation error for boomArguments\nk", BY_HAND, False, "bad_call"),
        ("Error calling boom. Status code: 404. Response: no order 7", BY_HAND, False, "refusal"),
        ("Error calling boom. Status code: 500. Response: not found", BY_HAND, False, "crash"),
        ("Output validation error: 3 is not a string", FASTMCP, False, "crash"),
    ],
)
def test_the_frameworks_own_prefixes_are_read(words, schema, hides_crashes, expected):
    assert framework_mark(words, Tool("boom", schema), hides_crashes=hides_crashes) == expected


def test_fastmcp_is_recognised_by_its_mark_whatever_the_schema_looks_like():
    [tool] = read_tools([{"name": "boom", "inputSchema": BY_HAND, "_meta": {"fastmcp": {"tags": []}}}])
    assert framework_mark("no such order", tool, hides_crashes=True) == "refusal"


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        (BY_HAND, "valid"),
        ({"properties": {"k": {"maximum": 2}}}, "breaks_schema"),
        ({"$ref": "#/$defs/k", "$defs": {"k": {"required": ["other"]}}}, "breaks_schema"),
        ({"type": "no such type"}, "unknown"),
        ({"$ref": "file:///no/such/schema.json"}, "unknown"),
        (None, "unknown"),
    ],
)
def test_arguments_are_checked_only_against_a_usable_schema(schema, expected):
    assert check_arguments({"k": 3}, schema) == expected


@pytest.mark.parametrize(
    ("observation", "expected"),
    [
        ({"legal_actions": [3, 4]}, "legal_move"),
        ({"legal_actions": [4]}, "illegal_move"),
        ({"legal_moves": [{"k": 3}]}, "legal_move"),
        ({"legal_moves": [{"k": 4}]}, "illegal_move"),
        ({"legal_moves": ["up", "down"]}, "valid"),
        ({"legal_actions": []}, "valid"),
    ],
)
def test_a_move_is_compared_with_the_legal_ones_of_its_type(observation, expected):
    assert check_action({"k": 3}, BY_HAND, observation) == expected


def test_errors_that_differ_in_an_id_share_a_row_and_no_count_is_lost():
    worker, master = ErrorRows(), ErrorRows()
    for number in range(30):
        worker.add("tool_call", "pay", "refusal", f"no order {number} for 'user{number}'")
        worker.add("tool_call", "pay", "crash", "broken " + "x" * number)
    master.merge(worker.dump())
    master.merge(worker.dump())
    rows = master.summarise()
    assert (rows[0]["words"], rows[0]["count"], rows[0]["blamed"]) == ("no order 0 for 'user0'", 60, "agent")
    assert (len(rows), sum(row["count"] for row in rows)) == (7, 120)


@pytest.mark.parametrize(
    "words",
    ["Error calling tool 'pay': KeyError: 'cart'", "it's $(broken) [twice]", '"success": false', "-1", "row 7 of 9"],
)
@pytest.mark.parametrize("ruling", ["crash", "refusal"])
def test_the_printed_override_reverses_the_ruling(words, ruling):
    rows = ErrorRows()
    rows.add("step", None, ruling, words)
    option, pattern = re.split("[=\0]", "\0".join(shlex.split(rows.summarise()[0]["override"])), maxsplit=1)
    rules = UserRules(**{option[2:].removesuffix("-error"): [re.compile(pattern)]})
    assert {RULINGS[ruling].blamed, RULINGS[decide(ErrorEvidence(words, ruling), rules)].blamed} == {"agent", "server"}
