"""The process of `envusers run`. It is Locust, with a default locustfile and our exit code for a failed start."""

import gc
import sys
import traceback
from importlib import metadata

from envusers.core.errors import ExitCode, SetupError

# Loading makes many objects and no garbage, and at the default threshold a fifth of its time goes on collections.
gc.set_threshold(50_000)

# While it patches, gevent asks for its plugins 26 times, and each question would read every installed package.
_find_entry_points = metadata.entry_points
metadata.entry_points = _find_entry_points().select
try:
    import locust.main
finally:
    metadata.entry_points = _find_entry_points

from envusers.harness.default_locustfile import with_locustfile  # noqa: E402
from envusers.harness.short_output import shorten_output  # noqa: E402
from envusers.harness.supervision import guard_os_exit  # noqa: E402
from envusers.harness.without_env_users import watch_for_missing_env_users  # noqa: E402


def main() -> None:
    """Run Locust on `sys.argv`. Whatever stops it before its `init` event exits with 2, where Locust would give 1."""
    started, played = [], []
    locust.events.test_start.add_listener(lambda **_: played.append(True))
    locust.events.init.add_listener(lambda **_: started.append(True))
    guard_os_exit(lambda: not played)
    try:
        # The first word is the name in Locust's error messages.
        sys.argv = ["locust", *with_locustfile(sys.argv[1:])]
        watch_for_missing_env_users()
        shorten_output()
        locust.main.main()
    except SystemExit as stop:
        if not (stop.code or played) and _is_from_the_locustfile(stop):
            print("envusers: the locustfile called sys.exit() or os._exit() before the run began", file=sys.stderr)
            sys.exit(ExitCode.CANNOT_START)
        if started or not stop.code:
            raise
        if isinstance(stop.code, str):
            print(f"envusers: {stop.code}", file=sys.stderr)
        sys.exit(ExitCode.CANNOT_START)
    except Exception as error:
        if started:
            raise
        print(f"envusers: {_describe(error)}", file=sys.stderr)
        sys.exit(ExitCode.CANNOT_START)


def _is_from_the_locustfile(stop: SystemExit) -> bool:
    """Locust and its parser exit with 0 too, as after --list or --version."""
    frame = [*traceback.walk_tb(stop.__traceback__)][-1][0]
    module = frame.f_globals.get("__name__", "")
    return module.partition(".")[0] not in ("locust", "argparse", "gevent")


def _describe(error: Exception) -> str:
    """One line for an error of the start. It names the line of the locustfile at which the error arose."""
    text = str(error) if isinstance(error, SetupError | SyntaxError) else f"{type(error).__name__}: {error}"
    # Only the locustfile and the modules that it imports run at the top level of a module here.
    loading = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    if loading:
        return f"{loading[0].filename} cannot be loaded: line {loading[0].lineno} raised {text}"
    return f"the locustfile has a syntax error: {text}" if isinstance(error, SyntaxError) else text


if __name__ == "__main__":
    main()
