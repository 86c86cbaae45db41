"""Builds the wheel from a copy of the sources, so that the checkout stays clean."""

import shutil
import subprocess
import sys

from running import ROOT

SOURCE_FOLDERS = ("envusers", "locustfiles", "server_fixture", "dashboards")


def build_wheel(folder):
    """Return the wheel's path. The copy of the sources is left in `folder / "source"`."""
    source = folder / "source"
    for name in SOURCE_FOLDERS:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = f"from setuptools import build_meta; build_meta.build_wheel({str(folder)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    return next(folder.glob("*.whl"))
