import json
import re

from running import FAST, turns
from servers import serve

from envusers.cli.main import main

LINK = r'href="\./[^"]+"'


def test_a_whole_preflight_names_the_fault_and_stays_within_its_sessions(cli, monkeypatch):
    monkeypatch.setattr("envusers.studies.preflight.drive._WAVES_SHARE", 0)
    monkeypatch.setattr("envusers.studies.preflight.drive.USUAL_GAP_S", 1)
    monkeypatch.setattr("envusers.studies.preflight.idle.LEAST_GAP_S", 1)
    monkeypatch.setattr("envusers.studies.soak.drive.Soak.confirm_growth", lambda *_: None)
    # Only the parts that play all of the sessions can meet this.
    cli.write("locust.conf", "threshold = sessions.peak>=4")
    with serve("--leak-descriptors", "--ping-interval", 0.2, "--ping-timeout", 1.5) as server:
        study = cli.run(
            "--host", server.url, "--sessions", 8, "--training-steps", 10**7, *turns(2), *FAST, command="preflight"
        )
        assert server.stats()["peak_sessions"] == 8
    result = json.loads((study.out / "preflight.json").read_text())
    first = result["findings"][0]
    assert (study.code, result["decision"], first["code"], first["part"]) == (1, "no_go", "leaks_descriptors", "soak")
    statuses = {check["name"]: check["status"] for check in result["checks"] if check["status"] != "pass"}
    assert statuses == {"soak": "fail", "long": "not_applicable", "groups": "not_applicable"}
    assert result["step_cost"]["sessions"] == 8 and result["official_client"]
    assert "With 8 episodes a step" in first["evidence"] and first["remedy"] in " ".join(study.output.split())
    page = (study.out / "report.html").read_text()
    assert "No go for 8 sessions" in page and 'href="./soak/report.html"' in page
    assert sum(path.stat().st_size for path in study.out.rglob("*")) < 10e6
    for part in study.out.glob("*/report.html"):
        links = re.findall(LINK, part.read_text())
        part.unlink()
        assert main(["report", str(part.parent)]) == 0
        assert re.findall(LINK, part.read_text()) == links
