import json
import signal

import pytest
from running import think, turns
from servers import serve, wait_for

LOCUSTFILE = """
    import os, time
    from envusers import OpenEnvUser, task

    class Agent(OpenEnvUser):
        @task
        def act(self):
            while os.path.exists("hold"):
                time.sleep(0.01)
            self.env.act()
"""


@pytest.mark.parametrize("workers", [0, 2])
def test_users_go_up_and_down_and_a_second_run_starts_clean(cli, open_ui, workers):
    with serve() as server:
        processes = ("--processes", workers) if workers else ()
        ui = open_ui(cli.write("held.py", LOCUSTFILE), "--host", server.url, *think(0.05), *turns(10**6), *processes)
        wait_for(lambda: ui.get("/worker-count").json()["worker_count"] == workers, timeout_s=60)

        for users in (2, 5, 1):
            ui.start(users)
            wait_for(lambda users=users: server.stats()["total_sessions"] == users, timeout_s=60)
        assert 'stop it to change "Think Max"' in ui.try_start(3, think_max=1)
        ui.stop()
        wait_for(lambda: server.stats()["total_sessions"] == 0)
        episodes = ui.process.summary["episodes"]
        assert episodes == {"started": 5, "ok": 0, "failed": 0, "aborted": 0, "incomplete": 5}
        assert server.stats()["ended"]["close"] == 5
        assert ui.tab("episodes")["Episodes"]["value"] == "5 (5 incomplete)"

        hold = cli.write("hold", "")
        ui.start(4, rl_steps=1, min_turns=2, max_turns=2)
        assert "an RL step is under way" in ui.try_start(9)
        hold.unlink()
        ui.wait_until_stopped()
        second = json.loads((cli.folder / "out0-2" / "summary.json").read_text())
        assert second["episodes"] == {"started": 4, "ok": 4, "failed": 0, "aborted": 0, "incomplete": 0}
        assert (second["verdict"], second["turns"]["count"], len(second["rl_steps"])) == ("pass", 8, 1)
        tab = ui.tab("episodes")
        assert (tab["Verdict"]["value"], tab["reset"]["value"][:8]) == ("PASS", "count 4,")
        assert "Env cost per step" in tab
        rows = {row["name"]: row for row in ui.get("/stats/requests").json()["stats"]}
        assert rows["reset"]["num_requests"] == 4
        assert 'envusers_episodes_total{outcome="ok"} 4.0' in ui.get("/metrics").text
        assert ui.get("/envusers/report").content == (cli.folder / "out0-2" / "report.html").read_bytes()
        assert "Traceback" not in ui.process.output


def test_the_status_tells_the_plan_and_a_hang_and_an_edit_keeps_the_run_time(open_ui):
    with serve() as server:
        ui = open_ui("--host", server.url, *think(0.1), *turns(3000))
        ui.start(2)
        wait_for(lambda: ui.status()["badge"] == "PASS so far")
        assert ui.status()["sentences"] == [
            "It started as a pool of 2 sessions, at most 256 resets at once, and speaks OpenEnv over WebSocket. "
            "Episodes: 3000 turns, think 0.1 s.",
            "The first episodes think for 5 min 0 s in all, and the env's time comes on top.",
        ]

        wait_for(lambda: ui.get("/stats/requests").json()["current_rps"])
        server.process.send_signal(signal.SIGSTOP)
        try:
            wait_for(lambda: ui.status()["tone"] != "pass")
            status = ui.status()
            wait_for(lambda: ui.get("/stats/requests").json()["current_rps"] == 0, timeout_s=6)
        finally:
            server.process.send_signal(signal.SIGCONT)
        assert status["badge"] == "WAITING"
        assert status["sentences"][0].startswith("2 calls are waiting for a reply. The oldest (")
        wait_for(lambda: ui.status()["tone"] == "pass")
        ui.stop()
        last = ui.process.rows[-1]
        assert (last["sessions"], last["server"]["sessions"], last["longest_wait_s"]) == (0, 0, {})
        row = next(row for row in ui.get("/stats/requests").json()["stats"] if row["name"] == "tool_call")
        ms = ui.process.summary["ops"]["tool_call"]["ms"]
        for column, key in (("min_response_time", "min"), ("median_response_time", "p50")):
            assert row[column] == float(f"{ms[key]:.3g}") > 0

        ui.start(2, run_time="3s", threshold="episode.p95<1s,turns.count>=9999,tool_call.p50<1s")
        ui.start(3)
        status = wait_for(lambda: (now := ui.status())["badge"] != "STARTING" and now)
        assert (status["tone"], status["badge"], status["findings"]) == ("info", "UNDECIDED", [])
        assert status["sentences"][0].startswith("Not met yet: episode.p95<1s (no data) and turns.count>=9999 (")
        ui.wait_until_stopped()
        assert ui.status()["tone"] == "fail"
