"""The wheel holds everything, and works outside the checkout."""

import shutil
import subprocess
import sys
import zipfile

from running import FAST, ROOT

OUTER = ("locustfiles", "server_fixture", "dashboards")


def test_a_wheel_has_every_source_file_and_runs_on_its_own(cli):
    source, site = cli.folder / "source", cli.folder / "site"
    for folder in ("envusers", *OUTER):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    expected = {
        f"envusers/{path.relative_to(source)}".replace("envusers/envusers", "envusers")
        for path in source.glob("*/**/*.*")
    }
    build = f"from setuptools import build_meta; build_meta.build_wheel({str(cli.folder)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(cli.folder.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if name.startswith("envusers/")} == expected
        wheel.extractall(site)
    env = {"PYTHONPATH": str(site)}
    where = cli.spawn(sys.executable, "-c", "import envusers.locustfiles as it; print(it.__file__)", env=env).wait()
    assert where.output.startswith(str(site))
    run = cli.run(*FAST, env=env)
    assert (run.code, (run.out / "report.html").exists()) == (0, True)
