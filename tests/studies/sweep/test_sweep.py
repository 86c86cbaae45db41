import csv
import json

import pytest
from released_keys import assert_has_released_keys
from running import read_lines
from servers import serve

from envusers.studies.sweep.judge import SweepData, judge
from envusers.studies.sweep.options import SweepOptions
from envusers.studies.sweep.rows import percentile

RAW = """request_id mode timestamp wait_requested batch_size hardware connect_latency reset_latency step_latency
total_latency waited_seconds pid session_hash host_url success error_type error_message"""
SUMMARY = """mode url num_requests batch_size wait_seconds repetition timestamp hardware successful failed error_rate
total_wall_time connect_p50 connect_p95 connect_p99 reset_p50 reset_p95 reset_p99 step_p50 step_p95 step_p99 total_min
total_max total_avg total_p50 total_p90 total_p95 total_p99 requests_per_second effective_concurrency unique_pids
unique_sessions unique_hosts"""


def table(folder):
    with (folder / "summary.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_grid_finds_the_limit_and_a_later_sweep_appends(cli, tmp_path):
    with serve("--env", "benchmark", "--max-sessions", 3) as server:
        common = ("sweep", "-u", server.url, "-t", 60, "-w", 0.5, "-o", "results", "--hardware", "=1+1")
        assert cli.command(*common, "--requests-grid", "2,20").wait().code == 0
        assert cli.command(*common, "-m", "http", "-n", 5, "--max-lag-ms", 1e-9).wait().code == 3
    folder = tmp_path / "results"
    raw, (small, large, lagging) = read_lines(folder / "raw.jsonl"), table(folder)
    assert len(raw) == 27 and all(list(row) == RAW.split() for row in raw) and list(small) == SUMMARY.split()
    assert raw[0]["success"] and raw[0]["timestamp"].endswith("Z") and raw[0]["waited_seconds"] == 0.5
    assert 0.49 < raw[0]["step_latency"] < raw[0]["total_latency"] < 60
    assert (small["successful"], small["unique_sessions"], small["hardware"]) == ("2", "2", "'=1+1")
    assert float(large["error_rate"]) == sum(not row["success"] for row in raw) / 20 > 0.05
    assert float(large["effective_concurrency"]) == pytest.approx(20 * 0.5 / float(large["total_wall_time"]))
    (series,) = json.loads((folder / "sweep.json").read_text())["series"]
    assert (series["max_batch"], series["limit"]) == (2, "server")
    assert (lagging["mode"], lagging["successful"]) == ("http", "5") and lagging["hardware"].endswith("[invalid]")
    (series,) = json.loads((folder / "sweep-2/sweep.json").read_text())["series"]
    assert (series["max_batch"], series["limit"]) == (None, "unknown")
    assert (folder / "report.html").exists()
    first = json.loads((folder / "sweep.json").read_text())
    assert first["command_line"].startswith("envusers sweep --") and first["workload_plan"] is None
    assert_has_released_keys("sweep.json", json.loads((folder / "sweep.json").read_text()))


def test_another_env_is_named_at_once(cli):
    sweep = cli.run("--fixture", "--env tools", "--reps", 50, command="sweep")
    assert sweep.code == 1 and "needs openenv-scaling's benchmark env" in sweep.output
    (row,), (cell,) = table(sweep.out), json.loads((sweep.out / "sweep.json").read_text())["cells"]
    assert (row["total_p99"], cell["total_p99"]) == ("0.0", None)


def cell(size, successful, invalid=False):
    return {
        "mode": "ws",
        "wait_seconds": 1.0,
        "num_requests": size,
        "successful": successful,
        "invalid_because": ["The generator lagged."] * invalid,
        "failures": {"full": size - successful},
        **dict.fromkeys(("total_p99", "connect_p99", "requests_per_second"), 1.0),
    }


@pytest.mark.parametrize(
    ("cells", "best", "limit", "words"),
    [
        ([cell(10, 10), cell(100, 95)], 100, "not_reached", "not reached"),
        ([cell(10, 10), cell(100, 94)], 10, "server", "At 100, 94.0% succeeded: full"),
        ([cell(10, 9), cell(10, 10)], 10, "not_reached", "95.0%"),
        ([cell(10, 5), cell(100, 100)], 100, "not_reached", "Smaller batches failed too (10)"),
        ([cell(10, 10), cell(100, 20, invalid=True)], 10, "unknown", "Cannot tell"),
        ([cell(10, 10), cell(10, 0, invalid=True)], 10, "not_reached", "1 of 2 runs cannot be used"),
        ([cell(10, 0)], None, "server", "no batch reached"),
    ],
)
def test_the_largest_batch(cells, best, limit, words):
    conclusion = judge(
        SweepOptions(), SweepData(cells=[{**each, "failed_thresholds": [], "directory": "run"} for each in cells])
    )
    (series,) = conclusion.details["series"]
    assert (series["max_batch"], series["limit"]) == (best, limit)
    assert words in " ".join([*conclusion.answer, *(each["message"] for each in conclusion.findings)])


@pytest.mark.parametrize(
    ("values", "percent", "expected"), [([], 50, 0.0), ([3], 99, 3), ([1, 2, 3, 4], 50, 2.5), ([0, 10], 95, 9.5)]
)
def test_percentiles_interpolate(values, percent, expected):
    assert percentile(values, percent) == pytest.approx(expected)
