import json
import re
import socket
import subprocess
import time

import pytest
import requests
import yaml
from prometheus_client.parser import text_string_to_metric_families
from running import ROOT, find_tool, free_port, think, turns
from servers import serve, wait_for

from envusers.core.findings import verdict_in_words

DASHBOARD = json.loads((ROOT / "dashboards/grafana/dashboards/envusers.json").read_text())
RULES = ROOT / "dashboards/prometheus/alerts.yml"


def get(url, **parameters):
    with requests.Session() as http:
        http.trust_env = False
        return http.get(url, params=parameters, timeout=60)


def samples(text):
    families = text_string_to_metric_families(text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def metrics_url(process):
    process.wait_for_output("/metrics")
    return re.search(r"http://127.0.0.1:\d+/metrics", process.output)[0]


def test_every_dashboard_query_returns_data(cli, open_ui):
    prometheus, address = find_tool("prometheus"), f"127.0.0.1:{free_port()}"
    ui = open_ui(*turns(3), "--rl-steps", 10**6)
    assert samples(ui.get("/metrics").text) == {("envusers_running",): 0}
    cli.command("dashboards", "copy").wait()
    config, instance = cli.folder / "copy/prometheus/prometheus.yml", f"127.0.0.1:{ui.port}"
    config.write_text(config.read_text().replace("127.0.0.1:9647", instance).replace(": 2s", ": 250ms"))
    cli.spawn(prometheus, f"--config.file={config}", "--storage.tsdb.path=data", f"--web.listen-address={address}")

    def has_data(query, **labels):
        query = query.replace("$instance", instance).replace("$__rate_interval_ms", "60000")
        query = query.replace("$__rate_interval", "1m")
        now = time.time()
        try:
            reply = get(f"http://{address}/api/v1/query_range", query=query, start=now - 60, end=now, step=0.25)
        except requests.ConnectionError:
            return False
        assert reply.status_code in (200, 503), reply.text
        found = reply.json()["data"]["result"] if reply.ok else ()
        found = [series for series in found if labels.items() <= series["metric"].items()]
        return any(value not in ("NaN", "0" if labels else "") for series in found for _, value in series["values"])

    # These resets come in one burst, so their counters are never seen to rise.
    ui.start(4, think_min=600, think_max=600)
    for panel in DASHBOARD["panels"]:
        if panel["title"] in ("Calls a second", "p50 by operation"):
            wait_for(lambda panel=panel: has_data(panel["targets"][0]["expr"], operation="reset"), timeout_s=60)
    ui.stop()
    ui.start(4, think_min=0.05, think_max=0.05)

    queries = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
    for query in queries:
        if not re.search("envusers_(verdict|warning)", query):
            wait_for(lambda query=query: has_data(query), timeout_s=60)
    during = ui.get("/metrics").text
    ui.stop()
    wait_for(lambda: has_data(next(query for query in queries if "envusers_verdict" in query)), timeout_s=60)

    after = ui.get("/metrics").text
    final, summary = samples(after), json.loads((cli.folder / "out0-2/summary.json").read_text())
    assert final["envusers_verdict_info", verdict_in_words(summary["verdict"], summary["warnings"])] == 1
    assert final["envusers_episodes_total", "ok"] == summary["episodes"]["ok"]
    assert final["envusers_turns_total",] == summary["turns"]["count"]
    assert ("envusers_server_rss_bytes",) not in final
    exported = {name for name, *_ in (*samples(during), *final)}
    assert set(re.findall(r"envusers_\w+", RULES.read_text())) <= exported
    manual = (ROOT / "docs/prometheus.md").read_text()
    for name in re.findall(r"# TYPE envusers_(\w+)", during + after):
        assert f"`{name}`" in manual
    subprocess.run([find_tool("promtool"), "check", "metrics"], input=during, text=True, check=True)


def test_a_headless_master_totals_its_workers_and_omits_what_it_cannot_measure(cli):
    with serve("--reset-delay", "30ms") as server:
        arguments = ("--host", server.url, "-u", 6, "--processes", 2, *think(0), *turns(2), "--linger", 120)
        url = metrics_url(cli.start(*arguments, "--metrics-port", 0))
        done = ("envusers_operation_duration_seconds_count", "done")
        wait_for(lambda: samples(get(url).text).get(done) == 6, timeout_s=60)
        found = samples(get(url).text)
        assert found["envusers_turns_total",] == server.stats()["served"]["tool_call"] == 12
    assert found["envusers_generator_workers", "present"] == 2
    assert found["envusers_operation_duration_seconds_bucket", "0.02", "reset"] == 0
    assert found["envusers_operation_duration_seconds_bucket", "+Inf", "reset"] == 6
    assert found["envusers_operation_duration_seconds_sum", "reset"] >= 6 * 0.025
    assert ("envusers_server_queue_depth",) not in found
    assert ("envusers_operation_duration_seconds_count", "verify") not in found
    assert get(url.removesuffix("metrics")).status_code == 404


def test_a_busy_metrics_port_stops_the_run_before_it_starts(cli):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        run = cli.run("--metrics-port", port)
    assert run.code == 2
    assert f"--metrics-port {port}: cannot listen" in run.output


def test_promtool_accepts_the_config_and_the_rules():
    command = [find_tool("promtool"), "check", "config", RULES.with_name("prometheus.yml")]
    rules = sum(len(group["rules"]) for group in yaml.safe_load(RULES.read_text())["groups"])
    assert f"{rules} rules found" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_grafanas_sdk_knows_every_key_of_the_dashboard():
    models = pytest.importorskip("grafana_foundation_sdk.models.dashboard")
    from grafana_foundation_sdk.cog.encoder import JSONEncoder
    from grafana_foundation_sdk.cog.plugins import register_default_plugins

    def assert_kept(ours, theirs):
        if isinstance(ours, dict):
            for key in ours:
                assert_kept(ours[key], theirs[key])
        elif isinstance(ours, list):
            for pair in zip(ours, theirs, strict=True):
                assert_kept(*pair)
        else:
            assert ours == theirs

    register_default_plugins()
    parsed = models.Dashboard.from_json(DASHBOARD)
    assert_kept(DASHBOARD, json.loads(JSONEncoder().encode(parsed)))
    targets = [target for panel in parsed.panels if panel.type_val != "row" for target in panel.targets]
    assert {type(target).__module__ for target in targets} == {"grafana_foundation_sdk.models.prometheus"}
