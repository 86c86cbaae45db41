"""Custom users, as their authors see them."""

import csv
import json
import sys
from collections import Counter

import pytest
from running import FAST, ROOT, turns
from servers import serve

HEADER = """
    import gevent
    from locust import HttpUser, TaskSet, constant, events
    from locust.exception import StopUser

    from envusers import EnvFailure, EnvUser, OpenEnvUser, lognormal, sampled, tag, task, uniform
"""


def locustfile(cli, source):
    return cli.write("custom.py", HEADER + source)


SHOPPER = """
    class Shopper(OpenEnvUser):
        turns = (40, 60)
        wait_time = lognormal(median_s=0.0002, p90_s=0.001)
        reset_data = [{"scenario": "shop", "task_idx": i} for i in range(10)]

        def on_episode_start(self):
            self.episode.info.update(task=self.env.observation["task_idx"], tools=len(self.env.tools))

        def on_episode_end(self):
            self.episode.info["ended_at"] = self.episode.turn

        def context(self):
            return {"mine": True}

        @tag("search")
        @task(3)
        def search(self):
            observation, reward, done = self.env.call_tool("search_products", {"query": "lamp"})
            assert (observation["tool_name"], reward, done) == ("search_products", 0, False)

        @task
        def view_cart(self):
            self.env.call_tool("get_cart")

    @events.request.add_listener
    def count(name, context, **_):
        assert context["mine"]
        with open("events.txt", "a") as file:
            print(name, file=file)
"""


def test_weights_hooks_and_class_attributes_work_and_every_operation_is_a_request_event(cli):
    run = cli.run(locustfile(cli, SHOPPER), "-u", 12, "--seed", 1, "--csv", "locust", "--html", "locust.html")
    summary, episodes = run.summary, run.episodes
    assert run.code == 0
    assert summary["tools"]["search_products"]["count"] / summary["turns"]["count"] == pytest.approx(0.75, abs=0.05)
    assert [e["info"]["task"] for e in episodes] == [*range(10), 0, 1]
    assert all(40 <= e["turns"] == e["info"]["ended_at"] <= 60 and e["info"]["tools"] for e in episodes)
    counts = {op: calls["count"] for op, calls in summary["ops"].items()}
    assert Counter((cli.folder / "events.txt").read_text().split()) == counts
    assert counts == dict.fromkeys(("connect", "reset", "list_tools", "done", "close"), 12) | {
        "tool_call": summary["turns"]["count"]
    }
    with (cli.folder / "locust_stats.csv").open() as file:
        rows = {row["Name"]: row for row in csv.DictReader(file)}
    assert int(rows["Aggregated"]["Request Count"]) == sum(counts.values())
    assert int(rows["episode (ms)"]["Request Count"]) == 12
    assert float(rows["server RSS (MB)"]["Max Response Time"]) > 10
    assert "server RSS (MB)" in (cli.folder / "locust.html").read_text()


def test_options_and_tags_override_the_class(cli):
    options = ("--tags", "search", "--max-turns", 2, "--reset-data", '{"task_idx": 4}', "--think", "uniform:0.01,0.01")
    run = cli.run(locustfile(cli, SHOPPER), *options)
    [episode] = run.episodes
    assert (episode["turns"], episode["think_s"], episode["info"]["task"]) == (2, 0.02, 4)
    assert list(run.summary["tools"]) == ["search_products"]


def test_what_goes_wrong_in_a_locustfile_ends_only_that_episode(cli):
    cli.write("times.csv", "think_ms\n1\n")
    source = """
    class Base(OpenEnvUser):
        abstract = True
        turns = 3
        wait_time = sampled("times.csv")

        @task
        def act(self):
            self.turn()

        def turn(self):
            self.env.act()

    class Raises(Base):
        def turn(self):
            raise KeyError("oops")

    class BadStart(Base):
        def on_start(self):
            raise ValueError("oops")

    class BadHook(Base):
        def on_episode_end(self):
            raise ValueError("oops")

    class NotJson(Base):
        def turn(self):
            self.env.step({"a": object()})

    class Judges(Base):
        def turn(self):
            raise EnvFailure("session_lost", "another session's cart")

    class Swallows(Base):
        host = "{broken}"

        def turn(self):
            try:
                self.env.act()
            except Exception:
                pass

        def on_episode_end(self):
            self.episode.info["outcome"] = self.episode.outcome
            self.env.act()

    class Impatient(Base):
        host = "{hung}"

        def turn(self):
            with gevent.Timeout(0.2, False):
                self.env.act()

    class Quits(Base):
        def turn(self):
            raise StopUser

    class EndsEarly(Base):
        def turn(self):
            assert self.env.call_tool("done").done

    class Overlaps(Base):
        host = "{slow}"

        def turn(self):
            first = gevent.spawn(self.env.act)
            gevent.sleep(0)
            try:
                self.env.act()
            except RuntimeError as error:
                self.episode.info["refused"] = str(error)
            first.get()
    """
    with serve("--error-rate", 1) as broken, serve("--tool-delay", 0.05) as slow, serve("--hang-rate", 1) as hung:
        source = source.replace("{broken}", broken.url).replace("{slow}", slow.url).replace("{hung}", hung.url)
        run = cli.run(locustfile(cli, source), "-u", 10)
        assert (broken.stats()["served"]["tool_call"], slow.stats()["served"]["tool_call"]) == (1, 3)
    episodes = {episode["user"]: episode for episode in run.episodes}
    assert {name: ((e["failure"] or {}).get("kind", e["outcome"]), e["turns"]) for name, e in episodes.items()} == {
        "Raises": ("user_error", 1),
        "BadStart": ("user_error", 0),
        "BadHook": ("user_error", 3),
        "NotJson": ("user_error", 1),
        "Judges": ("session_lost", 1),
        "Swallows": ("server_error", 1),
        "Impatient": ("timeout", 1),
        "Quits": ("incomplete", 1),
        "EndsEarly": ("ok", 1),
        "Overlaps": ("ok", 3),
    }
    assert episodes["Swallows"]["info"] == {"outcome": "failed"}
    assert "already has a call in flight" in episodes["Overlaps"]["info"]["refused"]
    assert 'raise KeyError("oops")' in run.output
    assert (run.code, run.summary["reasons"][0]) == (3, "1 user quit early, so the load was less than was asked.")


def test_a_hook_that_raises_does_not_swallow_the_stop_and_other_users_exceptions_count(cli):
    source = """
    class Stubborn(OpenEnvUser):
        @task
        def act_and_sleep(self):
            self.env.act()
            gevent.sleep(600)

        def on_episode_end(self):
            raise ValueError("oops")
    """
    run = cli.run(locustfile(cli, source), "-t", 1, *FAST)
    assert (run.code, run.summary["episodes"]["started"], run.summary["episodes"]["incomplete"]) == (1, 1, 1)
    assert "outside an episode" in run.summary["reasons"][0]


def test_a_user_that_cannot_be_made_ends_the_run(cli):
    source = "    class A(OpenEnvUser): tasks, __init__ = [print], lambda *_: 1 / 0\n"
    run = cli.run(locustfile(cli, source), "--episodes", 4, traceback=True)
    assert (run.code, run.summary["reasons"][0]) == (3, "No episode started.")


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("class A(OpenEnvUser): pass", "has no tasks"),
        ("class A(EnvUser): tasks = [print]", "speaks no protocol"),
        ("class A(OpenEnvUser): tasks = [type('T', (TaskSet,), {'tasks': [print]})]", "has a TaskSet"),
        ("class A(OpenEnvUser): tasks, turns = [print], (5, 2)", "A.turns is (5, 2)"),
    ],
)
def test_a_class_that_cannot_be_played_is_refused_at_the_start(cli, source, words):
    run = cli.run(locustfile(cli, f"    {source}\n"))
    assert (run.code, words in run.output) == (2, True)


def test_a_plain_locust_user_runs_alongside_and_its_failures_count(cli):
    source = """
    from envusers.locustfiles.episodes import Agent

    class Probe(HttpUser):
        wait_time = constant(600)

        @task
        def missing(self):
            self.client.get("/no-such-page")
    """
    run = cli.run(locustfile(cli, source), "-u", 2, "--think-min", 0.5, "--think-max", 0.5, *turns(2))
    assert (run.code, run.summary["episodes"]["ok"]) == (1, 1)
    assert run.summary["reasons"] == ["1 request of other user classes failed."]


@pytest.mark.parametrize(("options", "code"), [((), 0), (("--threshold", "step.p95<1s", "--processes", 1), 2)])
def test_plain_locust_users_alone_show_their_tables_and_pass_no_threshold(cli, options, code):
    source = """
    class Idle(HttpUser):
        host, wait_time = "http://127.0.0.1", constant(600)

        @task
        def send_nothing(self):
            pass
    """
    run = cli.command("run", locustfile(cli, source), "-u", 1, "-t", 1, *options).wait()
    assert (run.code, "Response time percentiles" in run.output) == (code, code == 0)
    assert run.output.count("this run has no env user") == 1


def test_our_options_are_explained_for_a_locustfile_that_does_not_import_envusers(cli):
    run = cli.command("run", cli.write("empty.py", ""), "--think-max", 1).wait()
    assert (run.code, "--think-max (The locustfile has no env user" in run.output) == (2, True)


def test_benchmark_reports_overhead_concurrency_and_the_spread_over_processes(cli):
    run = cli.run("benchmark", "-u", 40, "--wait", 0.3, "--fixture", "--workers 2", "--threshold", "overhead.min>=0")
    summary = run.summary
    assert run.code == 0
    assert summary["measures"]["overhead_ms"]["max"] == pytest.approx(summary["ops"]["step"]["ms"]["max"] - 300)
    assert summary["rates"]["effective_concurrency"] == pytest.approx(40 * 0.3 / summary["wall_s"])
    assert (len(summary["labels"]["pid"]), sum(summary["labels"]["host"].values())) == (2, 40)
    assert summary["reward"]["mean"] == pytest.approx(1 / 1.3)


def test_awm_meets_every_scenario_with_every_task(cli):
    source = """
    from envusers.locustfiles import awm

    class Noting(awm.AwmAgent):
        def on_episode_start(self):
            self.episode.info.update(self.episode.reset_data)
    """
    run = cli.run(locustfile(cli, source), "--scale", 50, "--concurrency", 7, *FAST, *turns(1))
    assert len({(e["info"]["scenario"], e["info"]["task_idx"]) for e in run.episodes}) == 50
    assert (run.summary["agent_errors"], "at most 7 resets" in run.output) == (0, True)


def test_the_public_names_are_these_and_importing_the_package_loads_nothing(cli):
    script = "import envusers, json, sys; bare = 'locust' not in sys.modules; from envusers import *"
    script += "; print(json.dumps([bare, dir(envusers)]))"
    *warnings, answer = cli.spawn(sys.executable, "-c", script).wait().output.splitlines()
    assert warnings == [], "A dependency prints while it loads, so every run would begin with these lines."
    bare, names = json.loads(answer)
    assert bare
    assert names == [
        *("Client", "EnvFailure", "EnvUser", "HttpClient", "McpUser", "NemoGymUser", "OfficialClient"),
        *("OpenEnvHttpUser", "OpenEnvUser", "OrsUser", "Protocol", "PythonEnvUser", "Reply", "ReportedError"),
        *("Result", "RunResult", "SetupError", "SweRexUser", "Tool", "Traits", "VectorEnvUser", "capacity", "check"),
        *("compare", "drill", "exponential", "integrity", "load_run", "lognormal", "preflight", "run", "sampled"),
        *("soak", "tag", "task", "tune", "uniform"),
    ]
    pages = "".join((ROOT / f"docs/{page}.md").read_text() for page in ("users", "new-protocol", "python"))
    docs = pages.replace("`envusers.", "`")
    assert [name for name in names if f"`{name}" not in docs and f"`@{name}" not in docs] == []
