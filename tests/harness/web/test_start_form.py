import json

from running import FAST, free_port, read_lines, turns
from servers import serve, wait_for

PAGES = ("/", "/stats/requests", "/stats/report", "/logs", "/exceptions", "/metrics", "/envusers/rows")

LOGIN = """
    from flask_login import UserMixin
    from locust import events
    from envusers.locustfiles.episodes import Agent

    class Person(UserMixin):
        id = "person"

    @events.init.add_listener
    def _(web_ui, **_):
        web_ui.app.config["SECRET_KEY"] = "for this test"
        web_ui.login_manager.request_loader(lambda request: Person() if "X-Person" in request.headers else None)
"""


def test_only_valid_options_of_the_form_can_be_posted(cli, open_ui):
    rows = cli.write("rows.json", '[{"task_idx": 1}]')
    ui = open_ui("--html", "report-{u}-{r}-{t}.html", "--web-allow-host", "https://Load.example")
    for fields, words in (
        ({"fixture": "--workers 2"}, "--fixture can be given only on the command line"),
        ({"out": "elsewhere"}, "--out can"),
        ({"out": "null"}, "--out can"),
        ({"htmlFile": "elsewhere.html"}, "--html-file can"),
        ({"--ca-file": rows}, "--ca-file can"),
        ({"num_users": "elsewhere"}, "--num-users can"),
        ({"run_time": "../elsewhere"}, 'Valid "Run time" formats'),
        ({"spawn_rate": "nan"}, 'invalid "Number of users" or "Ramp up"'),
        ({"reset_data": rows}, "a file can be named only on the command line"),
        ({"action": rows}, "a file can be named only on the command line"),
        ({"think": rows}, "a file can be named only on the command line"),
        ({"replay": rows}, '"Rollout log" takes an uploaded file'),
        ({"server_command": "true"}, "--server-command can"),
        ({"env": "os:system"}, "--env can"),
        ({"protocol": "python_env"}, "'python_env' is none of"),
        ({"threshold": "fast"}, "a comparison and a value, as in"),
        ({"ws_compression": "true", "tool_weights": "a"}, 'add "Ws Engine" websockets to "Ws Compression"'),
        ({"think_max": "soon"}, "\"Think Max\" 'soon'"),
        ({"minTurns": 9, "max-turns": 2}, '"Min Turns" 9 is above "Max Turns" 2'),
        ({"threshold": "rset.p95<1s"}, "did you mean"),
        ({"host": "ftp://127.0.0.1"}, "is not a host"),
        ({"host": f"http://127.0.0.1:{free_port()}"}, "127.0.0.1"),
    ):
        assert words in ui.try_start(1, **fields), fields
    assert ui.try_start(0) == '"Number of users" must be at least 1'
    log = {"replay": ("../../log.jsonl", b"no log")}
    for files, fields, words in (
        (log, {}, "log.jsonl"),
        (log, {"reset_data": str(rows)}, "a file can be named only on the command line"),
        ({"ca_file": ("ca.pem", b"x")}, {}, "can be uploaded, and not 'ca_file'"),
    ):
        message = ui.try_start(1, files, **fields)
        assert words in message and "envusers-" not in message
    assert ui.post("/user", json={"user_class_name": "Agent", "fixture": "--workers 2"}).status_code == 400
    assert ui.post("/user", json={"user_class_name": "Agent", "weight": 2}).status_code == 201
    for headers in ({"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}):
        for path in ("/swarm", "/stop", "/stats/reset"):
            assert ui.post(path, data={"user_count": 1, "spawn_rate": 1}, headers=headers).status_code == 403
    assert ui.post("/stats/reset", headers={"Origin": ui.url}).ok
    for name, status in (("rebound.example", 403), ("10.1.2.3", 403), ("localhost", 200), ("load.example", 200)):
        headers = {"Host": f"{name}:{ui.port}", "Origin": f"http://{name}:{ui.port}"}
        for answer in (ui.post("/stats/reset", headers=headers), ui.get("/", headers=headers)):
            assert (answer.status_code, "add --web-allow-host" in answer.text) == (status, status == 403)
    assert ui.get("/envusers/report").status_code == 404
    assert not ui.process.out.exists()

    # No refusal has left anything behind.
    ui.start(1, think="null", seed="undefined", run_time="null", host="", think_min=0, think_max=0, episodes=1)
    ui.wait_until_stopped()
    assert ui.process.summary["episodes"]["ok"] == 1
    assert "Traceback" not in ui.process.output


def test_pages_need_the_login_stay_below_the_base_path_and_show_no_secret(cli, open_ui):
    with serve() as server:
        ui = open_ui(
            cli.write("login.py", LOGIN),
            *("--web-login", "--host", f"{server.url}?key=hush-query", *FAST),
            *("--reset-data", json.dumps({"any_name": "hush-inline"})),
            base="/load",
            env={"ENVUSERS_TOKEN": "hush-token"},
        )
        ours = ("/envusers/live", "/envusers/report", "/envusers/assets/live.js", "/envusers/assets/plotly.js")
        for path in (*PAGES, *ours, "/exceptions/csv"):
            assert ui.get(path, allow_redirects=False).headers["Location"].startswith("/load/login"), path
        for path in ("/swarm", "/user"):
            assert ui.post(path, allow_redirects=False).status_code == 302
        ui.http.headers["X-Person"] = "yes"
        assert ui.http.get(f"http://127.0.0.1:{ui.port}/metrics", timeout=60).status_code == 404

        posted = {"host": f"{server.url}?key=hush-posted", "reset_data": json.dumps({"api_key": "hush-form"})}
        for fields in ({"host": server.url, "reset_data": "[holds a secret]"}, posted):
            ui.start(1, episodes=1, **fields)
            wait_for(lambda: "Verdict" in ui.tab("episodes"), timeout_s=60)
            ui.wait_until_stopped()
            assert ui.tab("episodes")["Verdict"]["value"] == "PASS"
            assert "[holds a secret]" in ui.get("/").text
            for path in (*PAGES, *ours):
                page = ui.get(path)
                assert page.ok and "hush-" not in page.text, path


def test_workers_follow_the_protocol_and_get_an_uploaded_task_file(cli, open_ui):
    with serve("--env", "ors") as server:
        ui = open_ui("--processes", 1, *FAST, *turns(1))
        tasks = {"reset_data": ("my tasks.csv", b"scenario;task_idx\nfrom_the_upload;1\n")}
        for folder, files, host in (("out0", None, server.url), ("out0-2", tasks, "")):
            wait_for(lambda: [each["state"] for each in ui.get("/stats/requests").json()["workers"]] == ["ready"])
            assert ui.try_start(1, files, host=host, episodes=1) is None
            wait_for((cli.folder / folder / "summary.json").exists)
            ui.wait_until_stopped()
    (first,), (second,) = (read_lines(cli.folder / folder / "episodes.jsonl") for folder in ("out0", "out0-2"))
    assert (first["user"], first["outcome"]) == ("OrsAgent", "ok")
    assert (second["user"], second["scenario"]) == ("Agent", "from_the_upload")


def test_a_load_shape_starts_from_the_form_after_a_refusal(cli, open_ui):
    shaped = """
        from locust import LoadTestShape
        from envusers.locustfiles.episodes import Agent

        class Steady(LoadTestShape):
            def tick(self):
                return 2, 100
    """
    ui = open_ui(cli.write("shaped.py", shaped))
    assert "LoadTestShape" in ui.try_start(0, rl_steps=1)
    ui.start(0)
    ui.process.wait_for_row(lambda row: row["sessions"] == 2)
    ui.stop()
    assert ui.process.summary["episodes"]["started"] == 2
