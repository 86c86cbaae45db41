"""A master with workers, on this machine and in network namespaces."""

import ast
import json
import os
import signal
import subprocess
import sys
import time
import uuid

import psutil
import pytest
from running import FAST, ROOT, find_tool, free_port, think, turns
from servers import serve

KEY = {"ENVUSERS_CLUSTER_KEY": "a key of enough characters"}

TWO_CLASSES = """
    from locust import between

    from envusers import OpenEnvUser, exponential, task

    def note(name):
        def act(user):
            user.episode.info.setdefault("turns", []).append([name, user.rng.random(), user.episode.reset_data])
            user.env.act()
        return act

    class Quick(OpenEnvUser):
        weight = 3
        turns = (1, 4)
        wait_time = exponential(0.005)
        tasks = {note("a"): 2, note("b"): 1}

    class Slow(Quick):
        weight = 1
        wait_time = between(0, 0.03)
"""


def plans(run):
    return [{key: e[key] for key in ("index", "user", "turns", "think_s", "info")} for e in run.episodes]


@pytest.mark.parametrize("shape", [("--rl-steps", 2), ("--episodes", 24)], ids=["batch", "pool"])
def test_a_seed_gives_the_same_plans_with_one_process_or_four(cli, shape):
    data = cli.write("data.csv", "scenario;task_idx\n007;1\n008;2\n009;3\n")
    options = (cli.write("two.py", TWO_CLASSES), "-u", 8, *shape, "--reset-data", data)
    alone = cli.run(*options, "--seed", 7)
    spread = cli.run(*options, "--seed", 7, "--processes", 4, env={"PYTHONHASHSEED": "1"}, cold=True)
    assert plans(alone) == plans(spread)
    assert len({episode["worker"] for episode in spread.episodes}) == 4
    assert [episode["user"] for episode in alone.episodes].count("Slow") == len(alone.episodes) / 4
    assert len({episode["think_s"] for episode in alone.episodes}) == len(alone.episodes)
    assert alone.episodes[0]["info"]["turns"][0][2] == {"scenario": "007", "task_idx": 1}
    assert {t: calls["count"] for t, calls in alone.summary["tools"].items()} == {
        t: calls["count"] for t, calls in spread.summary["tools"].items()
    }


def test_a_worker_that_is_told_to_start_before_locust_has_made_its_runner_plays(cli):
    source = """
        import gevent.event
        from locust import events
        from locust.runners import WorkerRunner

        started = gevent.event.Event()
        events.test_start.add_listener(lambda **_: started.set())

        from envusers.locustfiles.episodes import Agent

        def connect_and_wait_for_the_start(runner, connect=WorkerRunner.connect_to_master):
            connect(runner)
            started.wait()

        WorkerRunner.connect_to_master = connect_and_wait_for_the_start
        """
    run = cli.run(cli.write("early.py", source), "-u", 2, *FAST, *turns(1), "--processes", 1)
    assert (run.code, run.summary["episodes"]["ok"]) == (0, 2)


def master_options(port):
    return ("--master", "--master-bind-host", "127.0.0.1", "--master-bind-port", port)


def test_a_worker_needs_no_data_file_and_no_true_clock_and_a_late_one_disturbs_no_step(cli):
    port, elsewhere = free_port(), cli.folder / "elsewhere"
    elsewhere.mkdir()
    cli.write("think.txt", "0.2\n")
    skewed = cli.write(
        "skewed.py",
        """
        import time

        for clock in ("time", "monotonic", "perf_counter"):
            setattr(time, clock, lambda true=getattr(time, clock): true() + 7200)

        from envusers.locustfiles.episodes import Agent
        """,
    )
    master = cli.start(
        *master_options(port), "-u", 4, "--think", "think.txt", *turns(2), "--rl-steps", 10**6, "--json-file", "locust"
    )
    join = (sys.executable, "-m", "envusers", "run", skewed, "--worker", "--master-port", port)
    first = cli.spawn(*join, cwd=elsewhere)
    master.wait_for_row(lambda row: row["episodes"]["ok"])
    late = cli.spawn(*join, cwd=elsewhere)
    master.wait_for_output("2 workers connected")
    so_far = master.rows[-1]["episodes"]["ok"]
    master.wait_for_row(lambda row: row["episodes"]["ok"] > so_far + 4)
    master.send(signal.SIGINT)
    assert [process.wait().code for process in (master, first, late)] == [0, 0, 0]
    assert {(step["episodes"], step["ideal_s"]) for step in master.summary["rl_steps"]} == {(4, 0.4)}
    assert master.summary["episodes"]["incomplete"] <= 4
    for row in json.loads((cli.folder / "locust.json").read_text()):
        assert row["last_request_timestamp"] == pytest.approx(time.time(), abs=600)
    assert all(0 <= episode["end_s"] - episode["start_s"] < 3600 for episode in master.episodes)


def test_a_worker_with_another_locustfile_is_refused(cli):
    port, source = free_port(), TWO_CLASSES
    old = cli.write("old.py", source.replace("weight = 3", "weight = 2"))
    worker = cli.start(old, "--worker", "--master-port", port)
    bind = ("--master-bind-host", "127.0.0.1", "--master-bind-port", port)
    master = cli.run(cli.write("new.py", source), "-u", 2, *FAST, "--master", *bind)
    assert (master.code, master.episodes) == (2, []) and "differs from the master's" in master.summary["reasons"][0]
    assert worker.wait().code == 2


def test_a_master_that_is_interrupted_while_it_waits_for_workers_is_invalid(cli):
    master = cli.start(*master_options(free_port()))
    master.wait_for_output("with seed")
    master.send(signal.SIGINT)
    assert (master.wait().code, master.summary["reasons"]) == (3, ["No episode started."])


def test_replicas_are_watched_through_their_agents(cli):
    with serve("--session-memory", "20MB") as one, serve("--session-memory", "20MB") as two:
        agents = [cli.command("agent", "--server-port", server.port, "--port", 0) for server in (one, two)]
        for agent in agents:
            agent.wait_for_output("listening on")
        watching = [word for agent in agents for word in ("--monitor-url", agent.output.split()[-1])]
        run = cli.start("--hosts", f"{one.url},{two.url}", "-u", 10, *think(60), *watching)
        run.wait_for_row(lambda row: row["server"]["processes"] == 2 and row["server"]["rss_bytes"] > 200e6)
        run.wait_for_row(lambda row: row["server"].get("sessions") == 10)
        run.send(signal.SIGINT)
        assert run.wait().summary["server"]["pss_peak_bytes"] > 200e6


class Network:
    """Hosts in namespaces of their own, on a bridge in one more. Nothing leads out of it."""

    def __init__(self, ip):
        self.ip, self.prefix, self.names = ip, f"envusers-{uuid.uuid4().hex[:8]}", []
        self.switch = self.namespace("switch")
        self.run("-n", self.switch, "link", "add", "bridge0", "up", "type", "bridge")

    def run(self, *arguments):
        subprocess.run([self.ip, *arguments], check=True, capture_output=True)

    def namespace(self, name):
        self.run("netns", "add", f"{self.prefix}-{name}")
        self.names.append(f"{self.prefix}-{name}")
        return self.names[-1]

    def host(self, name):
        """Returns its address, and the words that start a command on it."""
        host, address = self.namespace(name), f"10.99.0.{len(self.names)}"
        self.run("-n", self.switch, "link", "add", f"to-{name}", "type", "veth", "peer", "name", "eth0", "netns", host)
        self.run("-n", self.switch, "link", "set", f"to-{name}", "master", "bridge0", "up")
        self.run("-n", host, "address", "add", f"{address}/24", "dev", "eth0")
        for device in ("eth0", "lo"):
            self.run("-n", host, "link", "set", device, "up")
        return address, (self.ip, "netns", "exec", host)

    def output(self, name, *command):
        return subprocess.check_output([self.ip, "netns", "exec", f"{self.prefix}-{name}", *command], text=True)


@pytest.fixture
def network():
    if os.geteuid() != 0:
        pytest.skip("network namespaces need root")
    try:
        made = Network(find_tool("ip"))
    except subprocess.CalledProcessError as error:
        pytest.skip(f"network namespaces cannot be made here: {error.stderr.decode().strip()}")
    yield made
    for name in made.names:
        made.run("netns", "delete", name)


def test_four_hosts_with_the_key_run_2000_sessions_with_exact_totals(cli, network):
    (server_ip, on_server), (master_ip, on_master) = network.host("server"), network.host("master")
    token = {"ENVUSERS_AGENT_TOKEN": "open-sesame"}
    server = cli.command("serve", "--host", server_ip, "--env", "benchmark", prefix=on_server)
    server.wait_for_output("listening")
    idle_bytes = psutil.Process(server.pid).memory_full_info().pss
    cli.command("agent", "--server-port", 8000, "--bind", server_ip, env=token, prefix=on_server).wait_for_output(
        "listening"
    )
    load = ("--host", f"{server_ip}:8000", "-u", 2000, "--hold", "--wait", 0.2, *turns(2))
    master = cli.start(
        "benchmark",
        "--master",
        "--expect-workers",
        2,
        *load,
        "--monitor-url",
        server_ip,
        env=token | KEY,
        prefix=on_master,
    )
    for name in ("worker1", "worker2"):
        cli.command("run", "benchmark", "--worker", "--master-host", master_ip, env=KEY, prefix=network.host(name)[1])
    summary = master.wait(timeout_s=170).summary
    ask = f"import json, urllib.request as u; print(json.load(u.urlopen('http://{server_ip}:8000/stats'))['served'])"
    served = ast.literal_eval(network.output("master", sys.executable, "-c", ask))
    assert (master.code, summary["episodes"]["ok"], summary["sessions"]["peak"]) == (0, 2000, 2000)
    assert [summary["ops"][op]["count"] for op in ("reset", "step", "done")] == [2000, 4000, 2000]
    assert [served[op] for op in ("reset", "step", "close")] == [2000, 4000, 2000]
    assert summary["server"]["pss_peak_bytes"] > idle_bytes + 2000 * 5000


@pytest.mark.parametrize(("fixture", "code"), [((), 2), (("--fixture", "--host 0.0.0.0"), 0)])
def test_a_remote_worker_reaches_the_bundled_server_or_is_told_why_not(cli, network, fixture, code):
    master_ip, on_master = network.host("master")
    master = cli.start("--master", "-u", 2, *FAST, *fixture, env=KEY, prefix=on_master)
    worker = cli.command("run", "--worker", "--master-host", master_ip, env=KEY, prefix=network.host("worker")[1])
    assert master.wait().code == code
    for process in (master, worker.wait()):
        assert ("--fixture '--host 0.0.0.0'" in process.words) == bool(code)


def test_a_remote_worker_starts_its_own_host_for_a_python_env(cli, network):
    master_ip, on_master = network.host("master")
    env = ("--env", f"{ROOT}/tests/env_host/sample_envs.py:Shop")
    master = cli.start("--master", *env, "-u", 2, *FAST, env=KEY, prefix=on_master)
    worker = cli.command("run", "--worker", *env, "--master-host", master_ip, env=KEY, prefix=network.host("worker")[1])
    assert (master.wait().code, worker.wait().code, master.summary["episodes"]["ok"]) == (0, 0, 2)
    assert "hosts of their own" in master.words


def test_a_worker_without_the_masters_key_is_told_why_and_never_joins(cli, network):
    (master_ip, on_master), (_, on_worker) = network.host("master"), network.host("worker")
    master = cli.start("--master", "--reset-data", '{"zzz": "hush-hush"}', env=KEY, prefix=on_master)
    for key, words in (("", "this worker has none"), ("another key, as long", "has another ENVUSERS_CLUSTER_KEY")):
        worker = cli.command(
            "run", "--worker", "--master-host", master_ip, env={"ENVUSERS_CLUSTER_KEY": key}, prefix=on_worker
        )
        assert worker.wait().code == 2 and words in worker.words
    assert master.process.poll() is None and "reported as ready" not in master.output


def test_a_master_that_anyone_can_join_takes_no_data(cli, network):
    options = ("--master", "--master-bind-host", "0.0.0.0", "--reset-data", '{"zzz": "hush-hush"}')
    master = cli.run(*options, prefix=network.host("master")[1])
    assert master.code == 2 and "--reset-data may hold a secret" in master.words and "CLUSTER_KEY" in master.words


ADDRESSES = """
    import json, os, sys
    from locust.argument_parser import get_parser
    import envusers.locustfiles.episodes

    for words, variables in json.loads(sys.argv[1]):
        os.environ.update({"ENVUSERS_CLUSTER_KEY": "", **variables})
        options = get_parser().parse_args(words.split())
        ports = {options.master_bind_port, options.master_port}
        print(options.master_bind_host, *sorted(port if port < 10_000 else "free" for port in ports))
        for name in variables:
            del os.environ[name]
"""


def test_a_master_listens_beyond_loopback_only_with_the_key_or_by_name(cli):
    cases = [
        ("--master", {}, "127.0.0.1 5557"),
        ("--master", KEY, "* 5557"),
        ("--master --master-bind-host *", {}, "* 5557"),
        ("--master", {"LOCUST_MASTER_BIND_HOST": "10.0.0.1"}, "10.0.0.1 5557"),
        ("--processes 2", KEY, "127.0.0.1 free"),
        ("", {"LOCUST_PROCESSES": "2"}, "127.0.0.1 free"),
        ("--processes 2 --master-bind-port 6000", {}, "127.0.0.1 6000"),
        ("--processes 2 --master-bind-port 6000", KEY, "* 6000"),
        ("--processes 2 --worker", {}, "127.0.0.1 5557"),
    ]
    script = cli.spawn(sys.executable, cli.write("ports.py", ADDRESSES), json.dumps([case[:2] for case in cases]))
    assert script.wait().output.splitlines() == [case[2] for case in cases]


def test_running_out_of_ports_is_named_and_source_addresses_cure_it(cli, network):
    def run_with_50_ports(name, *options):
        # Each run has a host of its own, because the closed connections of a run keep their ports for a minute.
        _, inside = network.host(name)
        network.output(name, "sh", "-c", "echo 40000 40049 > /proc/sys/net/ipv4/ip_local_port_range")
        return cli.start("-u", 70, "--hold", *FAST, *turns(1), *options, prefix=inside).wait()

    starved = run_with_50_ports("starved")
    assert starved.code == 3
    assert "ran out of local ports" in starved.summary["reasons"][0]
    assert "--source-addresses" in starved.summary["findings"][0]["remedy"]
    assert sum("ran out of local ports" in reason for reason in starved.summary["reasons"]) == 1
    cured = run_with_50_ports("cured", "--source-addresses", "127.0.0.2,127.0.0.3,10.99.9.9")
    assert (cured.code, cured.summary["sessions"]["peak"]) == (0, 70)
