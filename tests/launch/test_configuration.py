import pytest

from envusers.core.errors import SetupError
from envusers.launch.command import locust_command


@pytest.mark.parametrize(
    ("content", "cause"),
    [("users = 3\n".encode("utf-8-sig"), "byte order mark"), ("users = 3\n".encode("utf-16"), "not UTF-8")],
)
def test_a_file_that_cannot_be_used_is_named_with_the_cause(tmp_path, content, cause):
    (path := tmp_path / "my.toml").write_bytes(content)
    with pytest.raises(SetupError, match=rf"my\.toml' cannot be read \(.*{cause}"):
        locust_command(["--config", str(path)])
