"""A preflight on a real OpenEnv server that freezes."""

from pathlib import Path

from interop.test_real_servers import real

import envusers

SERVER = Path(__file__).with_name("real_slow_openenv_server.py")


def test_a_server_that_freezes_gets_one_finding_with_its_line_and_no_replicas(tmp_path, monkeypatch):
    for name in ("_LEAST_STALL_S", "_PROBE_S", "_RECOVERY_S"):
        monkeypatch.setattr(f"envusers.studies.preflight.guards.{name}", 2)
    [planted] = [n for n, text in enumerate(SERVER.read_text().splitlines(), 1) if "planted: stuck" in text]
    with real("ENVUSERS_OPENENV_PYTHON", SERVER.name, "stuck", "{port}") as host:
        result = envusers.preflight(host=host, sessions=16, out=tmp_path / "out")
    (found,) = [each for each in result.findings if each["severity"] in ("fail", "invalid")]
    assert (result.summary["decision"], found["code"], result.summary["replicas"]) == ("no_go", "server_frozen", None)
    assert f"{SERVER.name}:{planted} in" in found["message"]
