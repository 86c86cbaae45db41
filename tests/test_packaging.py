"""The wheel holds every source file. `tests/interop/test_tutorial.py` runs it outside the checkout."""

import ast
import re
import zipfile

from built_wheel import SOURCE_FOLDERS, build_wheel
from running import ROOT


def test_a_wheel_has_every_source_file(tmp_path):
    with zipfile.ZipFile(build_wheel(tmp_path)) as wheel:
        packed = {name for name in wheel.namelist() if name.startswith("envusers/")}
    source = tmp_path / "source"
    files = (path.relative_to(source) for folder in SOURCE_FOLDERS for path in (source / folder).glob("**/*.*"))
    assert packed == {f"envusers/{path}".replace("envusers/envusers", "envusers") for path in files}


def test_the_scripts_outside_the_package_import_only_names_that_exist():
    """No test runs the benchmarks or the scorecard, and mypy does not check them."""
    missing = []
    for script in (*ROOT.glob("benchmarks/*.py"), *ROOT.glob("scorecard/*.py")):
        for node in ast.walk(ast.parse(script.read_text())):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("envusers."):
                module = ROOT / node.module.replace(".", "/")
                file = module.with_suffix(".py")
                words = re.findall(r"\w+", file.read_text()) if file.exists() else [it.stem for it in module.glob("*")]
                missing += [f"{script.name}: {each.name}" for each in node.names if each.name not in words]
    assert missing == []
