import json

from envusers.core.secrets import log_scrubber
from envusers.core.settings import Settings
from envusers.inputs.option_files import read_files


def test_a_logged_reset_value_stays_out_of_a_servers_log(tmp_path):
    (log := tmp_path / "log.jsonl").write_text(json.dumps({"reset": {"zzz": "hush-hush"}, "calls": [{"name": "add"}]}))
    files = read_files(Settings(replay=[str(log)]))
    assert log_scrubber(files.sent(), [], {})("reset with hush-hush") == "reset with [value of zzz]"
