"""`envusers dashboards`: copies out the Grafana and Prometheus files."""

import argparse
from collections.abc import Iterator
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path

from envusers.core.errors import SetupError

_FOLDERS = ("grafana", "prometheus")


def main(argv: list[str]) -> int:
    """Raises SetupError. If that is because a file has been changed, nothing has been written."""
    parser = argparse.ArgumentParser(
        prog="envusers dashboards",
        description="Copy out a Grafana dashboard with its provisioning, and a Prometheus config with alert rules.",
    )
    parser.add_argument("directory", metavar="DIR", help="where to put them; it is created if it does not exist")
    parser.add_argument("--force", action="store_true", help="overwrite files that differ from the packaged ones")
    options = parser.parse_args(argv)
    try:
        directory = Path(options.directory).expanduser()
        packaged = files("envusers.dashboards")
        contents = dict(copy for folder in _FOLDERS for copy in _copies(packaged / folder, directory / folder))
        changed = [path for path, content in contents.items() if path.exists() and path.read_bytes() != content]
        if changed and not options.force:
            raise SetupError(f"changes would be lost in {', '.join(map(str, changed))}: give another DIR, or --force")
        for path, content in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            print(path)
    except (OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise SetupError(f"cannot write to {options.directory!r} ({cause}): give another DIR") from None
    return 0


def _copies(source: Traversable, target: Path) -> Iterator[tuple[Path, bytes]]:
    if source.is_file():
        yield target, source.read_bytes()
        return
    for child in sorted(source.iterdir(), key=lambda child: child.name):
        yield from _copies(child, target / child.name)
