"""The metrics that a threshold can name. Each says where in `summary.json` its value is."""

from dataclasses import dataclass

from envusers.core.errors import FAILURE_KINDS
from envusers.core.records import OPERATIONS, OUTCOMES
from envusers.core.server_figures import PEAK_FIGURES
from envusers.core.units import Unit

LATENCY_STATISTICS = ("min", "p50", "p90", "p95", "p99", "max", "mean")


@dataclass(frozen=True)
class Metric:
    path: tuple[str, ...]
    unit: Unit


def _at(path: str, unit: Unit = "number") -> Metric:
    return Metric(tuple(path.split(".")), unit)


METRICS: dict[str, Metric] = {
    **{f"{op}.{stat}": _at(f"ops.{op}.ms.{stat}", "ms") for op in OPERATIONS for stat in LATENCY_STATISTICS},
    **{f"{op}.{count}": _at(f"ops.{op}.{count}") for op in OPERATIONS for count in ("count", "failed", "unanswered")},
    **{f"{op}.fail_ratio": _at(f"ops.{op}.fail_ratio", "ratio") for op in OPERATIONS},
    **{f"{row}.{stat}": _at(f"{row}.ms.{stat}", "ms") for row in ("episode", "queue") for stat in LATENCY_STATISTICS},
    **{f"overhead.{stat}": _at(f"measures.overhead_ms.{stat}", "ms") for stat in LATENCY_STATISTICS},
    **{f"episodes.{outcome}": _at(f"episodes.{outcome}") for outcome in ("started", *OUTCOMES)},
    **{f"failures.{kind}": _at(f"failures.{kind}") for kind in FAILURE_KINDS},
    "episodes.fail_ratio": _at("rates.fail_ratio", "ratio"),
    "episodes.per_second": _at("rates.episodes_per_second"),
    "agent_errors.count": _at("agent_errors"),
    "agent_errors.ratio": _at("rates.agent_error_ratio", "ratio"),
    "sessions.peak": _at("sessions.peak"),
    "turns.count": _at("turns.count"),
    "turns.per_second": _at("turns.per_second"),
    "reward.mean": _at("reward.mean"),
    "reward.min": _at("reward.min"),
    "reward.max": _at("reward.max"),
    "replay.compared": _at("replay.compared"),
    "replay.mismatched": _at("replay.mismatched"),
    "replay.mismatch_ratio": _at("replay.mismatch_ratio", "ratio"),
    "replay.lost": _at("replay.lost"),
    "replay.lost_ratio": _at("replay.lost_ratio", "ratio"),
    "arrivals.missed": _at("arrivals.missed"),
    "rl_step.overhead": _at("step_cost.overhead", "ratio"),
    "rl_step.cost": _at("step_cost.env_cost_mean_s", "s"),
    "rl_step.wall": _at("step_cost.wall_mean_s", "s"),
    **{f"server.{f.threshold}": _at(f"server.{key}", f.unit) for key, f in PEAK_FIGURES.items() if f.threshold},
    "generator.lag_p99": _at("generator.lag_p99_ms", "ms"),
    "generator.rss_peak": _at("generator.rss_peak_bytes", "bytes"),
}
