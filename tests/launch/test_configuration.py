import pytest

from envusers.core.errors import SetupError
from envusers.launch.configuration import configured_options


def test_variables_override_a_named_file_which_overrides_the_default_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("LOCUST_SEED", "3")
    (tmp_path / "locust.conf").write_text("host = first\nseed = 1\nhold = true\nthink-max = 2\n")
    (tmp_path / "pyproject.toml").write_text('[tool.locust]\nhold = false\nthreshold = ["a", "b"]\n')
    (tmp_path / "my.conf").write_text("host = second\nseed = 2\n")
    expected = {"--host": "second", "--seed": "3", "--think-max": "2", "--threshold": ["a", "b"]}
    found = configured_options(["-u", "2", "--config", "my.conf"])
    assert {name: found.get(name) for name in (*expected, "--hold")} == {**expected, "--hold": None}
    with pytest.raises(SetupError, match=r"'gone\.conf' cannot be read"):
        configured_options(["--config=gone.conf"])
