"""What one row of the scorecard holds."""

from dataclasses import dataclass

PORT = 8000
"""Each case has a network of its own, so they all use this port."""


@dataclass(frozen=True)
class Case:
    """In the words and paths of a case, `{bin}` and `{site}` are those folders of its packages, `{here}` is this
    folder, and `{port}` is PORT."""

    framework: str
    kind: str
    name: str
    packages: str
    """`make .venv-PACKAGES/.installed` installs them, unless a variable such as ENVUSERS_NEMO_GYM_PYTHON is set."""
    server: tuple[str, ...] = ()
    """The command that starts the server, if there is one."""
    target: tuple[str, ...] = ("--host", "localhost:{port}")
    """The options that say what to test."""
    tasks: str | None = None
    """The env's own task file."""
    rollouts: str | None = None
    """A log that its package ships."""
    fault: str | None = None
    """If the env is broken, every command must fail and print these words."""
    why_rewards_differ: str | None = None
    """If the log's rewards cannot be reproduced, this is the cause. The replay must then say that they differ."""
    log_is_of_other_tasks: bool = False
    """Whether the package ships a log whose tasks it does not ship. The replay must then be refused for that."""
