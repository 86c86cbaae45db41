import pytest

from envusers.core.errors import SetupError
from envusers.launch.command import locust_command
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


@pytest.mark.parametrize(
    ("read", "content", "cause"),
    [
        (locust_command, "users = 3\n".encode("utf-8-sig"), "byte order mark"),
        (locust_command, "users = 3\n".encode("utf-16"), "not UTF-8"),
        (configured_options, b"[tool]\nlocust = 3\n", "must be a table"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_with_the_cause(tmp_path, read, content, cause):
    (path := tmp_path / "my.toml").write_bytes(content)
    with pytest.raises(SetupError, match=rf"my\.toml' cannot be read \(.*{cause}"):
        read(["--config", str(path)])
