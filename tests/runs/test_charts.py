"""Every chart of a report is checked against the files that it was drawn from."""

import math
from bisect import bisect_left
from itertools import pairwise

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from envusers.core.histogram import Histogram
from envusers.runs.report_latency import percentile_curve


def height_at(x, y, percent):
    """Read a percentile off the line as it is drawn, which is straight between points on two log axes."""
    place = 100 / (100 - percent) * (1 - 1e-5)
    right = bisect_left(x, place)
    if right == len(x):
        return y[-1]
    share = math.log(place / x[right - 1]) / math.log(x[right] / x[right - 1])
    return y[right - 1] * (y[right] / y[right - 1]) ** share


@given(st.lists(st.floats(0.05, 1e5), min_size=1, max_size=300))
@example([100.0] * 154 + [3090.0] * 38)
@example([10.0] * 94 + [3000.0] * 6)
def test_the_percentile_curve_agrees_with_the_table(latencies_ms):
    histogram = Histogram(latencies_ms)
    curve = percentile_curve("verify", histogram)
    for percent in (10, 50, 81, 90, 95, 99, 99.9):
        assert height_at(curve.x, curve.y, percent) == pytest.approx(histogram.percentile(percent), rel=0.016)


def over_time(rows, read):
    return {row["t_s"]: value for row in rows if (value := read(row)) is not None}


def expected_over_time(rows):
    """Map a chart's title and a line's name to the line's points."""
    before = {row["t_s"]: earlier for earlier, row in pairwise(rows)}

    def turns_a_second(row):
        earlier = before.get(row["t_s"])
        if earlier and row["t_s"] - earlier["t_s"] >= 0.5:
            return (row["turns"] - earlier["turns"]) / (row["t_s"] - earlier["t_s"])

    def server(key, unit=1):
        return lambda row: None if row["server"].get(key) is None else row["server"][key] / unit

    readers = {
        ("Failed episodes so far", "failed"): lambda row: row["episodes"]["failed"],
        ("Sessions", "open"): lambda row: row["sessions"],
        ("Sessions", "queued"): lambda row: row["queued"],
        ("Sessions", "awaiting a reply"): lambda row: row["in_flight"],
        ("Sessions", "Sessions, by its own count"): server("sessions"),
        ("Throughput", "turns"): turns_a_second,
        ("Server memory", "Memory (PSS)"): server("pss_bytes", 1e6),
        ("Server memory", "Memory (RSS)"): server("rss_bytes", 1e6),
        ("Server CPU", "CPU (100% is one core)"): server("cpu_percent"),
        ("Server CPU", "CPU of the busiest process"): server("busiest_cpu_percent"),
        ("Server children", "Child processes"): server("children"),
        ("Server children", "Zombies"): server("zombies"),
        ("Longest lag of each second", "worst worker"): lambda row: row["generator"]["lag_max_ms"],
        ("CPU of the busiest worker", "worst worker"): lambda row: (
            row["generator"]["rss_bytes"] and max(row["generator"]["cpu_percent"])
        ),
    }
    return {key: over_time(rows, read) for key, read in readers.items()}


def test_every_line_of_every_chart_shows_its_data(saved):
    summary, rows, episodes = map(saved.read, ("summary.json", "timeseries.jsonl", "episodes.jsonl"))
    for step in summary["rl_steps"]:
        step["reward_mean"] = step["step"] / 4
    saved.write("summary.json", summary)
    steps, lines, calls = summary["rl_steps"], expected_over_time(rows), summary["ops"] | summary["tools"]

    def check(title, name, x, y):
        points = {place: value for place, value in zip(map(str, x), y, strict=True) if value is not None}

        def expect(expected):
            assert points == pytest.approx({str(key): value for key, value in expected.items()}, abs=1e-3)

        if (title, name) in lines:
            expect(lines[title, name])
        elif "of each second" in title:
            expect(over_time(rows, lambda row: (row["ops"] | row["tools"]).get(name, {}).get(title.split()[0])))
        elif title.startswith("Percentiles"):
            for percent in (50, 90, 95, 99):
                assert height_at(x, y, percent) == pytest.approx(calls[name]["ms"][f"p{percent}"], rel=0.016)
        elif title == "Memory against sessions":
            samples = {(row["sessions"], round(row["server"]["pss_bytes"] / 1e6, 2)) for row in rows}
            assert set(zip(x, y, strict=True)) == samples
        elif title == "Where the extra time went":
            expect({step["step"]: step["split_s"][name] * 1000 for step in steps})
        elif title == "Length of each step":
            expect({step["step"]: step[f"{name}_s"] for step in steps})
        elif title == "Return by RL step":
            expect({1: 0.25, 2: 0.5})
        else:
            (step,) = (step for step in steps if title.startswith(f"Step {step['step']}:"))
            check_waterfall(step, [episode for episode in episodes if episode["step"] == step["step"]], name, x, y)

    for title, chart in saved.report().all_charts:
        for series in chart["series"]:
            assert series["x"], (title, series["name"])
            check(title, series["name"], series["x"], series["y"])


def check_waterfall(step, episodes, name, x, y):
    for place, row in zip(x, y, strict=True):
        episode = episodes[row - 1]
        start_s, end_s = (episode[key] - step["start_s"] for key in ("start_s", "end_s"))
        admitted_s = start_s + episode["queue_s"]
        opened_s = admitted_s + episode["op_s"]["connect"] + episode["op_s"]["reset"]
        bars = {"queued": [start_s, admitted_s], "connect and reset": [admitted_s, opened_s]}
        bars[episode["outcome"]] = [opened_s, end_s]
        if episode["index"] == step["held_by"]["index"]:
            bars["straggler"] = end_s
        assert place == pytest.approx(bars[name], abs=1e-3)
