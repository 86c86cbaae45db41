"""Printing and signal handling for the commands that play several runs."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator


def say(line: str) -> None:
    """Print a line. If the terminal or pipe has closed, the command goes on without output and writes its files."""
    try:
        print(f"{line}\n", end="", flush=True)  # One write keeps the lines of several threads apart.
    except UnicodeError:
        say(line.encode("ascii", "backslashreplace").decode())
    except OSError:
        # Python flushes the stream again at exit, and would change the exit code if that failed.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextlib.contextmanager
def signals_as_interrupts() -> Iterator[None]:
    """Treat the first SIGTERM or SIGHUP as Ctrl-C. Later ones are ignored, since they often arrive in pairs."""
    raised = False

    def interrupt(*_: object) -> None:
        nonlocal raised
        if not raised:
            raised = True
            raise KeyboardInterrupt

    with contextlib.ExitStack() as stack:
        for number in (getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)):
            # `nohup` makes a command ignore SIGHUP, and that must stay so.
            if signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, interrupt))
        yield
