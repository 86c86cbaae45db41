import errno
import json
import os
import resource
import subprocess
import sys

import pytest
from browser import browser_page
from playwright.sync_api import expect
from running import FAST, turns

from envusers.core.findings import finding, outcome_of
from envusers.runs.page import Chart, Section, Series, write_page
from envusers.runs.report_resources import first_rise

MARKUP = '</script><img src=http://127.0.0.1:1/ id=x><a href="#">a&amp;'
MISSED = {"threshold": "reset.p95<1ms", "metric": "reset.p95", "shown": "5 ms", "passed": False}


def test_the_verdict_and_its_reasons_come_first(saved):
    page = saved.report()
    words = ["FAIL 3 of 12 episodes failed", "reset.p95<2s", "between 0.4 s and 2.1 s, in RL steps 1 and 2", "injected"]
    places = [page.text.index(part) for part in words]
    assert places == sorted(places)
    for part in (
        "kernel",
        "idle GPU-hours per 1,000 steps on 8 GPUs",
        "groups had a failed episode",
        "Seed 1 ",
        "envusers 0.1.0",
    ):
        assert part in page.text
    assert "the bundled demo server at http://127.0.0.1" in page.text


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"thresholds": [MISSED]}, "FAIL The threshold reset.p95<1ms was not met"),
        ({"thresholds": [MISSED, MISSED]}, "FAIL 2 thresholds were not met"),
        (
            {"verdict": "pass", "stopped_early": True},
            "PASS 9 episodes succeeded and none failed (the run was stopped early)",
        ),
        ({"verdict": "pass", "warnings": [{"code": "a", "message": "Look."}] * 2}, "PASS with 2 warnings 9 episodes"),
    ],
)
def test_the_headline_says_what_decided_the_verdict(saved, changes, words):
    episodes = {**saved.read("summary.json")["episodes"], "failed": 0}
    saved.update("summary.json", episodes=episodes, reasons=["It failed."] * ("verdict" not in changes), **changes)
    text = saved.report().text
    assert words in text
    assert text.count("Warning (a): Look.") == len(changes.get("warnings", ()))


def test_each_cause_of_failure_is_shown_once_with_its_own_words(saved):
    failed = next(episode for episode in saved.read("episodes.jsonl") if episode["outcome"] == "failed")
    causes = [("first", f"KeyError: 'cart{i}'") for i in range(24)] + [("second", "disk full")] * 4
    episodes = [
        {
            **failed,
            "index": i,
            "step": 1 + i // 3,
            "end_s": 10 + i,
            "failure": {**failed["failure"], "reason": reason, "detail": detail},
        }
        for i, (reason, detail) in enumerate(causes)
    ]
    saved.write("episodes.jsonl", episodes)
    [row] = saved.read("summary.json")["failure_rows"]
    saved.update(
        "summary.json", failure_rows=[{**row, "reason": r, "count": n} for r, n in (("first", 24), ("second", 4))]
    )
    text = saved.report().text
    assert "24 episodes failed in tool_call between 10 s and 33 s, in RL steps 1, 2, 3, 4, 5, 6 and 2 more." in text
    assert "4 episodes failed in tool_call between 34 s and 37 s, in RL steps 9 and 10." in text
    assert "and 23 more like it: KeyError: 'cart0'" in text
    assert (text.count("KeyError"), text.count("disk full")) == (1, 1)


def test_a_server_that_was_not_watched_is_not_shown_as_zero(saved):
    saved.write("timeseries.jsonl", [{**row, "server": {}} for row in saved.read("timeseries.jsonl")])
    saved.update("summary.json", server=dict.fromkeys(saved.read("summary.json")["server"]))
    page = saved.report()
    assert "Server memory - not measured" in page.text
    assert "cannot tell how much memory a session takes: the server's memory was not measured" in page.text
    assert not page.charts.keys() & {"Server memory", "Server CPU", "Server children"}


def test_hosts_arrivals_and_queue_depth_show_when_a_run_has_them(saved):
    summary = saved.read("summary.json")
    (figures,) = summary["hosts"].values()
    arrivals = {"offered": 15, "missed": 4, "never_started": 3, "late_ms": {"p99": 20.0}}
    saved.update("summary.json", hosts={"one": figures, "two": {**figures, "ops": {}}}, arrivals=arrivals)
    saved.write("timeseries.jsonl", [{**saved.read("timeseries.jsonl")[0], "server": {"queue_depth": 7}}])
    page = saved.report()
    assert "one 9 3 0 0 " in page.text and "two 9 3 0 0 " in page.text
    assert "15 offered; 4 found no free user" in page.text
    assert page.series("Vector queue depth", "Queue depth")["y"] == [7]


def test_thinning_keeps_peaks_and_gaps(saved):
    row = saved.read("timeseries.jsonl")[1]
    rows = [{**row, "t_s": t_s, "server": {"children": 1} if not 2000 < t_s < 2100 else {}} for t_s in range(3000)]
    rows[1234]["server"] = {"children": 99}
    saved.write("timeseries.jsonl", rows)
    children = saved.report().series("Server children", "Child processes")
    assert len(children["x"]) <= 400
    assert children["x"][children["y"].index(99)] == 1234
    assert None in children["y"]


def test_thinning_keeps_the_costliest_step_its_straggler_and_its_failure(saved):
    step = saved.read("summary.json")["rl_steps"][0]
    steps = [{**step, "step": number} for number in range(1, 2001)]
    steps[776].update(env_cost_s=9.0, start_s=0.0, held_by={"index": 3210})
    saved.update("summary.json", rl_steps=steps)
    episode = next(episode for episode in saved.read("episodes.jsonl") if episode["outcome"] == "ok")
    episodes = [{**episode, "index": i, "step": 777, "start_s": 0, "end_s": 1 + i} for i in range(5000)]
    episodes[1000]["outcome"] = "failed"
    saved.write("episodes.jsonl", episodes)
    page, title = saved.report(), "Step 777: the env cost 9.00 s"
    assert page.series(title, "straggler")["x"] == [3211]
    assert page.series(title, "failed")["y"] == [1001]
    assert 100 < len(page.series(title, "ok")["y"]) < 300
    shown = page.series("Length of each step", "wall")["x"]
    assert "777" in shown
    assert len(shown) <= 100


@pytest.mark.parametrize(
    ("samples", "peak", "expected"),
    [
        ([(0, 50), (100, 150), (100, 250), (60, 250), (0, 250)], 100, 2e6),
        ([(0, 50), *[(100, 150)] * 3, (100, 900)], 100, 1e6),
        ([(0, 50), (5, 150)], 5, "at least 10 sessions"),
        ([(0, 50), (100, 50.5)], 100, "hardly moved"),
        ([(0, 50), (20, 150)], 100, "closed too soon"),
        ([], 100, "not measured"),
    ],
)
def test_the_cost_of_a_session_ignores_kept_memory_and_later_leaks(samples, peak, expected):
    rise = first_rise([(sessions, megabytes * 1e6) for sessions, megabytes in samples], peak)
    assert expected in rise if isinstance(expected, str) else rise.bytes_per_session == expected


def test_a_write_that_fails_halfway_leaves_the_old_report(saved):
    (saved.path / "report.html").write_text("old")
    done = subprocess.run(
        [sys.executable, "-m", "envusers", "report", saved.path],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2
    assert os.strerror(errno.EFBIG) in done.stderr
    assert (saved.path / "report.html").read_text() == "old"
    assert not list(saved.path.glob("*.partial"))


def as_drawn(series):
    if series["style"] != "spans":
        return [series["x"], series["y"]]
    return [[x for span in series["x"] for x in (*span, None)], [y for row in series["y"] for y in (row, row, None)]]


def test_the_report_opens_offline_and_markup_stays_text(cli):
    locustfile = cli.write(
        "markup.py",
        f"""
        from envusers import EnvFailure, OpenEnvUser, task

        class Agent(OpenEnvUser):
            reset_data = [{{"scenario": {MARKUP!r}}}]

            @task
            def turn(self):
                self.episode.labels[{MARKUP!r}] = {MARKUP!r}
                self.episode.measure({MARKUP!r}, 1)
                self.env.call_tool("get_cart")
                self.env.call_tool({MARKUP!r})
                raise EnvFailure("server_error", {MARKUP!r}, {MARKUP!r})
        """,
    )
    run = cli.run(locustfile, "-u", 2, "--rl-steps", 2, *turns(1), *FAST)
    with browser_page() as browser:
        page = browser.page
        browser.open_file(run.out / "report.html")
        assert page.inner_text(".badge").startswith("FAIL")
        assert MARKUP in page.inner_text("header")
        assert MARKUP in page.locator("td").all_text_contents()
        assert MARKUP in page.locator(".legendtext").all_text_contents()
        assert page.locator("main img, main a, header img, header a").count() == 0

        waterfalls = page.locator(".choice", has_text="Waterfall of")
        waterfalls.locator("select").select_option(index=1)
        waterfalls.locator("figure").nth(1).locator(".legendtext", has_text="straggler").wait_for()

        assert "blamed on the agent" in page.locator("article", has_text="does not list this tool").inner_text()
        for figure in page.locator("figure:has(.js-plotly-plot)").all():
            chart = json.loads(figure.locator("script").text_content())
            drawn = figure.locator(".plot").evaluate("plot => plot.data.map(trace => [trace.x, trace.y])")
            assert drawn == [as_drawn(series) for series in chart["series"] if set(series["y"]) - {None}]

        percentiles = page.locator("figure", has_text="Percentiles of the whole run").locator(".plot")
        percentiles.evaluate(
            "plot => void Plotly.relayout(plot, {'xaxis.range': [0.4, 0.6], 'yaxis.range': [0.4, 0.6]})"
        )
        expect(percentiles.locator(".xtick")).to_have_text(["p61.98", "p68.38", "p73.7"])
        assert percentiles.locator(".ytick").count() >= 2

        strips = "[...document.querySelectorAll('.strip .js-plotly-plot')]"
        page.evaluate(f"void Plotly.relayout({strips}[0], {{'xaxis.range': [0.01, 0.02]}})")
        assert page.evaluate(f"{strips}.at(-1).layout.xaxis.range") == [0.01, 0.02]

        page.set_viewport_size({"width": 400, "height": 900})
        browser.open_file(run.out / "report.html")
        assert browser.overlaps() == []
        assert browser.console_errors == []
        assert browser.outside_requests == []


def test_the_labels_of_an_axis_do_not_cover_each_other_at_any_range(tmp_path):
    ranges = [(3, 3), (0.83, 5.22), (1.1, 5.4), (0.9, 90), (0.2, 60_000)]
    charts = [Chart("Latency", "s", "ms", [Series("step", [1, 2], ends)], log_y=True) for ends in ranges]
    charts.append(Chart("Sessions", "s", "sessions", [Series("open", [1, 2], [0, 10**6])], shared_x=True))
    write_page(tmp_path / "page.html", "Axes", outcome_of([]), "Axes", [], [Section("Charts", charts)])
    with browser_page() as browser:
        browser.page.set_viewport_size({"width": 400, "height": 900})
        browser.open_file(tmp_path / "page.html")
        assert browser.overlaps() == []
        assert min(figure.locator(".ytick").count() for figure in browser.page.locator("figure").all()) >= 2


def test_a_page_leads_with_the_deciding_finding_its_remedy_and_a_link_to_its_run(tmp_path):
    found = [finding("reward_shift", "It shifted."), finding("outage", "Down.", remedy="Try `ls <x>`.", run="a b/c")]
    write_page(tmp_path / "page.html", "", outcome_of(found), "No go", ["It holds 8."], [], not_tested=["Rewards."])
    page = (tmp_path / "page.html").read_text()
    parts = ["Down.", "<code>ls &lt;x&gt;</code>", 'href="./a%20b/c/report.html"', "It holds 8.", "shifted", "Rewards."]
    places = [page.index(part) for part in parts]
    assert places == sorted(places)
