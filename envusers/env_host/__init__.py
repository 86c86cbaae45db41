"""The host process of `--env`, which plays a Python env as a trainer would.

It runs in the env's own interpreter, which may be Python 3.10 and need not have envusers. So it uses only the standard
library and relative imports, and its name in that process is `envusers_host`.
"""

from typing import Any, TypedDict

CONFIG_VARIABLE = "ENVUSERS_ENV_HOST"
"""The environment variable that holds the `Config` as JSON. A command line would show the key to other users."""

KEY_LENGTH = 32
"""A session begins with the key. An HTTP request that holds the key is answered with the number of sessions."""


class Config(TypedDict):
    spec: str
    kwargs: dict[str, Any]
    runner: str | None
    workers: int | None
    key: str
