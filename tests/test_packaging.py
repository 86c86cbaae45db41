"""The wheel holds every source file. `tests/interop/test_tutorial.py` runs it outside the checkout."""

import zipfile

from built_wheel import SOURCE_FOLDERS, build_wheel


def test_a_wheel_has_every_source_file(tmp_path):
    with zipfile.ZipFile(build_wheel(tmp_path)) as wheel:
        packed = {name for name in wheel.namelist() if name.startswith("envusers/")}
    source = tmp_path / "source"
    files = (path.relative_to(source) for folder in SOURCE_FOLDERS for path in (source / folder).glob("**/*.*"))
    assert packed == {f"envusers/{path}".replace("envusers/envusers", "envusers") for path in files}
