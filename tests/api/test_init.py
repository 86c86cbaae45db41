import ast

import pytest
from awm_like import HOSTILE, awm_like
from running import FAST, turns

from envusers.api.init import write_locustfile
from envusers.cli.main import main
from envusers.protocols.registry import BUILT_IN
from envusers.workload.actions import Tool


def test_init_writes_a_file_that_runs_whatever_the_tools_are_called(cli, tmp_path, capsys):
    called, path = set(), tmp_path / "locustfile.py"
    with awm_like(called) as url:
        assert main(["init", str(path), "--host", url]) == 0
        assert called == {"__list_scenarios__"}
        source = path.read_text()
        assert main(["init", str(path), "--host", url]) == 2
        run = cli.run(path, *FAST, *turns(300), "--exclude-tools", "clas")
    assert "never overwritten" in capsys.readouterr().err and path.read_text() == source
    assert called >= set(HOSTILE) and "wipe" not in called
    assert run.summary["episodes"]["ok"] == 1 and run.summary["tools_left_out"] == ["wipe"]
    assert "did you mean 'class'" in {w["code"]: w["message"] for w in run.summary["warnings"]}["unknown_tool_name"]


@pytest.mark.parametrize("protocol", BUILT_IN, ids=lambda protocol: protocol.key)
@pytest.mark.parametrize("count", [0, 5000])
def test_the_file_stays_short(protocol, count):
    source = write_locustfile(protocol, None, [], [Tool(f"t{n}" * (1 + n % 2 * 1000), {}) for n in range(count)])
    ast.parse(source)
    assert len(source) < 3000 and "self.env.act()" in source
