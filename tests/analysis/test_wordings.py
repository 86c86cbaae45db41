from itertools import product

from envusers.analysis.error_rows import ErrorRows
from envusers.analysis.failure_causes import FailureCauses

RARE = ["".join(letters) for letters in product("abcdefghijklmno", repeat=2)]
WORDS = [*RARE, *(f"job {n} exited with code {code}" for code, count in ((1, 7), (137, 60)) for n in range(count))]
COMMONEST = [("job 0 exited with code 137", 60), ("job 0 exited with code 1", 7)]


def test_a_cause_quotes_its_commonest_words_however_late_they_came():
    causes = FailureCauses()
    for words in WORDS:
        failure = {"phase": "step", "kind": "server_error", "code": "c", "reason": "r", "detail": words, "turn": 1}
        causes.add({"index": 0, "step": None, "end_s": 0}, failure)
    [row] = causes.rows()
    assert [(each["detail"], each["count"]) for each in row["examples"][:2]] == COMMONEST


def test_errors_keep_their_commonest_words_and_their_total():
    errors = ErrorRows()
    for words in WORDS:
        errors.add("step", None, "agent", words)
    rows = errors.summarise()
    assert [(row["words"], row["count"]) for row in rows[1:3]] == COMMONEST
    assert (len(rows), sum(row["count"] for row in rows)) == (6, len(WORDS))
