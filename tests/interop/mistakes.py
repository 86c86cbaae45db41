"""The crashes that the real servers of `test_blame.py` plant. Their words look like those of a bad call."""

import os

import pydantic


class Score(pydantic.BaseModel):
    kind: int


def _raise(error):
    raise error


CRASHES = {
    "int": lambda: int("n/a"),
    "missing-argument": lambda: _raise(),
    "unknown-keyword": lambda: _raise(colour=1),
    "inner-model": lambda: Score(kind="many"),
    "errno": lambda: _raise(OSError(22, "Invalid argument")),
    "file": lambda: _raise(FileNotFoundError("model file not found")),
    "cuda": lambda: _raise(RuntimeError("CUDA error: invalid device ordinal")),
    "float": lambda: float(None),
    "upstream-404": lambda: _raise(RuntimeError("Client error '404 Not Found' for url 'http://models.test/a'")),
    "key": lambda: {}["board"],
    "locked": lambda: _raise(RuntimeError("database is locked")),
    "column": lambda: _raise(ValueError("invalid column name in the scores table")),
}
LOAD = {
    "upstream-408": lambda: _raise(RuntimeError("Client error '408 Request Timeout' for url 'http://models.test/a'")),
    "upstream-429": lambda: _raise(RuntimeError("HTTP 429 Too Many Requests")),
}


def play(kind, refusal):
    """Record the call in the server's own count. Then crash, raise `refusal`, or return normally."""
    event = "crash" if kind in CRASHES or kind in LOAD else "refusal" if kind == "refuse" else "ok"
    with open(os.environ["ENVUSERS_EVENTS"], "a") as events:
        events.write(event + "\n")
    if event == "refusal":
        raise refusal
    if event == "crash":
        (CRASHES | LOAD)[kind]()
    return kind
