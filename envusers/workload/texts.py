"""Ordinary texts for generated calls, by a string's format or by what its name and description ask for."""

import random
import re
import uuid
from collections.abc import Callable

WORDS = "lamp report order garden window coffee invoice river yellow market ticket summer table review".split()  # noqa: SIM905
FORMATS: dict[str, Callable[[random.Random], str]] = {
    "date": lambda rng: f"2025-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}",
    "time": lambda rng: f"{rng.randint(0, 23):02}:{rng.randint(0, 59):02}:00Z",
    "date-time": lambda rng: f"{FORMATS['date'](rng)}T{FORMATS['time'](rng)}",
    "duration": lambda rng: f"PT{rng.randint(1, 59)}M",
    "email": lambda rng: f"{rng.choice(WORDS)}@example.com",
    # These names and addresses are reserved, because a tool may try to reach what it is given.
    **dict.fromkeys(("uri", "url", "uri-reference"), lambda rng: f"https://example.invalid/{rng.choice(WORDS)}"),
    "hostname": lambda rng: f"{rng.choice(WORDS)}.invalid",
    "ipv4": lambda rng: f"192.0.2.{rng.randint(1, 254)}",
    "ipv6": lambda rng: f"2001:db8::{rng.randint(1, 254):x}",
    **dict.fromkeys(("uuid", "uuid4"), lambda rng: str(uuid.UUID(int=rng.getrandbits(128), version=4))),
}
_LONGEST_DESCRIPTION = 300
_BY_MEANING: dict[str, Callable[[random.Random], str]] = {
    r"YYYY-MM-DD[ T]HH": lambda rng: f"{FORMATS['date'](rng)} {rng.randint(9, 17):02}:00:00",
    r"YYYY-MM-DD|^(\w+_)?date:": FORMATS["date"],
    r"^(\w+_)?email(_address)?:": FORMATS["email"],
    r"^code: (code)?$|^\w*(code|script|source|program):.*\bpython\b|^python": lambda rng: (
        f"print({rng.randint(1, 9)} + 1)"
    ),
    r"^sql:|^query:.*\bSQL": lambda rng: f"SELECT {rng.randint(1, 9)}",
    r"^(command|cmd):.*\b(shell|bash)\b": lambda rng: f"echo {rng.choice(WORDS)}",
    r"^(expression|expr):": lambda rng: f"{rng.randint(1, 9)} + {rng.randint(1, 9)}",
    r"\b(5|five)[ -]letter": lambda rng: rng.choice([word for word in WORDS if len(word) == 5]),
}
"""Each pattern is searched in `NAME: DESCRIPTION`."""


def text_by_meaning(name: str, description: str, rng: random.Random) -> str | None:
    """Return None unless plain words would be refused, as they are by a tool that runs code or parses a date."""
    about = f"{name[:_LONGEST_DESCRIPTION]}: {description[:_LONGEST_DESCRIPTION]}"
    return next((make(rng) for pattern, make in _BY_MEANING.items() if re.search(pattern, about, re.I | re.S)), None)
