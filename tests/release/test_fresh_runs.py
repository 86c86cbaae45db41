"""Today's runs play the release's examples, and have its keys, threshold metrics, routes and Prometheus metrics.

Each run is the real command, and serves several of these checks, because starting it is most of the cost.
"""

import contextlib
import http.server
import json
import shutil
import threading
from pathlib import Path

import requests
import yaml
from prometheus_client.parser import text_string_to_metric_families
from released_keys import assert_has_released_keys
from running import FAST, free_port, read_lines, turns
from servers import serve, wait_for

from envusers.cli.main import main

HERE = Path(__file__).parent
RELEASED = yaml.safe_load((HERE / "data/metrics_and_routes.yaml").read_text())
POOL = (
    *("pool_user.py", "--scale", 10, "--episodes", 10, "--arrival-rate", 100, "--concurrency", 4, *turns(3), *FAST),
    *("--reset-data", "reset_data.csv", "--verify", "--seed", 1),
)
"""The options of the stored run `pool`. Its first host was healthy, and its second failed every turn."""


def assert_run_has_released_keys(directory, case, *files):
    for name in files:
        path = directory / name
        document = read_lines(path) if name.endswith(".jsonl") else json.loads(path.read_text())
        assert_has_released_keys(f"{case}/{name}", document)


def test_a_pool_has_the_released_keys_and_thresholds_and_compares_with_the_stored_pool(cli):
    for source in ("programs/pool_user.py", "examples/reset_data.csv"):
        shutil.copy(HERE / source, cli.folder)
    metrics = {
        f"{subject}.{figure}": group["limit"]
        for group in RELEASED["thresholds"]
        for subject in group["subjects"]
        for figure in group["figures"]
    }
    thresholds = [f"--threshold={metric}<={limit}" for metric, limit in metrics.items()]
    thresholds += [f"--threshold={text}" for text in RELEASED["other_thresholds"]]
    with serve() as healthy, serve("--error-rate", 1) as failing:
        run = cli.run(*POOL, "--hosts", f"{healthy.url},{failing.url}", *thresholds, cold=True)

    assert (run.code, run.summary["episodes"]["ok"], run.summary["failures"]["server_error"]) == (1, 5, 5)
    assert run.episodes[0]["info"]["reset_data"] == {"scenario": "shop", "task_idx": 3, "customer": "007"}
    assert_run_has_released_keys(run.out, "pool", "run.json", "summary.json", "episodes.jsonl", "histograms.json")
    assert len(run.summary["thresholds"]) == len(thresholds)
    assert {threshold["metric"] for threshold in run.summary["thresholds"]} >= set(metrics)
    # The floor lets any latency through. The code would be 3 if the two runs were taken for different workloads.
    assert main(["compare", str(HERE / "runs/pool"), str(run.out), "--fail-on-regression", "--floor", "1h"]) == 0


@contextlib.contextmanager
def game_server(asked):
    """The server of `examples/new_protocol.py`. A game is over after two moves."""

    class Games(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            asked.append(self.path)
            body = json.dumps({"id": 7, "board": {}, "score": 0.5, "over": len(asked) == 3}).encode()
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Games) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_the_examples_and_the_documented_members_play_in_lockstep(cli):
    for source in ("examples/users_shopper.py", "examples/new_protocol.py", "programs/documented_members.py"):
        shutil.copy(HERE / source, cli.folder)
    asked = []
    with game_server(asked) as url:
        locustfile = f"""
            from documented_members import EchoUser, ShopUser
            from new_protocol import Player
            from users_shopper import Shopper

            Player.host = EchoUser.host = {url!r}
            """
        arguments = ("-u", 4, "--shape", "lockstep", "--seed", 1, *FAST)
        run = cli.run(cli.write("all.py", locustfile), *arguments, env={"LOCUST_MIN_TURNS": "8"})

    episodes = {episode["user"]: episode for episode in run.episodes}
    assert {user: episode["failure"] for user, episode in episodes.items()} == dict.fromkeys(
        ("EchoUser", "Player", "ShopUser", "Shopper")
    )
    assert (run.code, run.summary["episodes"]["ok"], run.summary["agent_errors"]) == (0, 4, 0)
    assert (episodes["Player"]["reward"], episodes["ShopUser"]["turns"]) == (1, 8)
    assert asked == ["/games", "/games/7/moves", "/games/7/moves", "/games/7/end"]
    assert episodes["ShopUser"]["info"]["marks"] == ["on_start", "on_episode_start", "on_episode_end"]
    assert episodes["EchoUser"]["info"]["marks"][:3] == ["connect", "close", "drop"]
    assert set(run.summary["measures"]) >= {"search_ms", "members_ms"}
    assert run.summary["labels"]["scenario"] == {"shop": 1}
    assert_run_has_released_keys(run.out, "lockstep", "episodes.jsonl")


class WebUi:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"
        self.metrics = {}

    def request(self, method, route, **form):
        with requests.Session() as session:
            session.trust_env = False
            return session.request(method, self.url + route, data=form, timeout=60)

    def is_up(self):
        with contextlib.suppress(requests.ConnectionError):
            return self.request("GET", "/stats/requests").ok

    def missing_metrics(self, section):
        """The released metrics of this section that no scrape of this run has shown with their type and labels."""
        for family in text_string_to_metric_families(self.request("GET", "/metrics").text):
            for sample in family.samples:
                self.metrics[sample.name.removesuffix("_bucket")] = {family.type, *sample.labels}
        released = RELEASED["prometheus"][section].items()
        return [name for name, words in released if not self.metrics.get(name, set()) >= set(words)]

    def play_until_it_exports(self, section, **form):
        assert self.request("POST", "/swarm", spawn_rate=50, **form).json()["success"]
        self.metrics.clear()
        with contextlib.suppress(AssertionError):
            wait_for(lambda: not self.missing_metrics(section), timeout_s=60)
        assert self.missing_metrics(section) == []
        assert self.request("POST", "/stop").ok
        wait_for(lambda: self.request("GET", "/stats/requests").json()["state"] == "stopped", timeout_s=60)


def test_the_web_ui_plays_the_examples_and_has_the_released_routes_and_metrics(cli):
    locustfiles = [
        shutil.copy(HERE / "examples" / name, cli.folder) for name in ("readme_shopper.py", "users_guard.py")
    ]
    ui = WebUi(port := free_port())
    options = ("--think-min", 0.01, "--rl-steps", 10**6, "--group-size", 2, "--gpus", 8, "--seed", 1)
    run = cli.start(",".join(locustfiles), "--web", "--web-port", port, "--class-picker", *options)
    wait_for(lambda: run.process.poll() is not None or ui.is_up(), timeout_s=60)

    ui.play_until_it_exports("during RL steps", user_classes="Shopper", user_count=8, keep=4, think_max=0.02)
    assert ui.missing_metrics("after a run") == []
    assert [route for route in RELEASED["routes"] if not ui.request("GET", route).ok] == []
    assert (run.summary["verdict"], run.summary["agent_errors"]) == ("pass", 0) and run.summary["episodes"]["ok"]
    assert_run_has_released_keys(run.out, "oversample", "summary.json", "episodes.jsonl", "timeseries.jsonl")

    ui.play_until_it_exports("during a vector run", user_classes="Guard", user_count=2, keep="")
    summary = json.loads(Path(f"{run.out}-2/summary.json").read_text())
    assert (summary["verdict"], summary["agent_errors"]) == ("pass", 0) and summary["episodes"]["ok"]
