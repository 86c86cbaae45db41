"""Names the best settings that `envusers tune` has tried, and says why."""

from collections.abc import Iterator
from typing import Any, TypedDict

from envusers.core.findings import finding
from envusers.core.text import amount, counted, listed, size
from envusers.studies.base import Conclusion
from envusers.studies.tune.drive import THINK_S, TURNS, TuneData
from envusers.studies.tune.options import Choice, TuneOptions
from envusers.studies.tune.ranking import SLOWER_SHARE, TuneTrial, leaders, quick_enough

_NAMED = 3


class TuneResult(TypedDict):
    """The study's own keys in `tune.json`."""

    best: Choice | None
    best_command: str | None
    within_noise: list[Choice]
    trials: list[dict[str, Any]]
    hosts: list[str]
    bundled_server: bool


def judge(options: TuneOptions, data: TuneData) -> Conclusion:
    leading = leaders(data.trials, has_thresholds=data.has_thresholds)
    quick = quick_enough(data.trials, has_thresholds=data.has_thresholds)
    best = next((trial for trial in leading if trial.confirmed_steps), None)
    tied = [trial for trial in leading if best and trial is not best]
    result = TuneResult(
        best=best.choice if best else None,
        best_command=best.command if best else None,
        within_noise=[trial.choice for trial in tied],
        trials=[_row(trial, trial in quick) for trial in data.trials],
        hosts=data.hosts,
        bundled_server=data.is_bundled,
    )
    load = counted(options.sessions, "session")
    if best is None and data.cut_short:
        so_far = [f"The best so far, not confirmed, is {leading[0].name}."] if leading else []
        return Conclusion("No settings were confirmed", so_far, [], result)
    if best is None:
        doubts = [found for trial in data.trials if trial.outcome == "invalid" for found in trial.findings]
        causes = " ".join(f"With {trial.name}: {trial.why}" for trial in data.trials[-_NAMED:])
        message = f"None of {counted(len(data.trials), 'trial')} carried {load}. {causes}"
        headline = f"Cannot tell which settings carry {load}" if doubts else f"None of the settings carries {load}"
        return Conclusion(headline, [], doubts[:1] or [finding("nothing_carries", message)], result)
    not_tested = list(best.not_tested)
    if data.shortened:
        not_tested.append(
            f"Your own episodes: where no option said otherwise, these had up to {TURNS[1]} turns and thought for "
            f"{THINK_S[0]} to {THINK_S[1]} s, which is usually more load."
        )
    answer = [*_why(best, tied, quick, data), f"Try next: {best.command}"]
    return Conclusion(f"Use {best.name} for {load}", answer, best.findings, result, not_tested)


def _row(trial: TuneTrial, is_quick: bool) -> dict[str, Any]:
    too_slow = trial.outcome == "carried" and not is_quick
    return {
        "values": trial.choice,
        "outcome": "slower" if too_slow else trial.outcome,
        "why": trial.why,
        "confirmed": bool(trial.confirmed_steps),
        "step_s": trial.step_s,
        "cpu_s": trial.cpu_s,
        "memory_bytes": trial.memory_bytes,
        "cost_core_s": trial.cost,
        "run": f"{trial.folder}/steps" if trial.steps_s else None,
    }


def _figures(trial: TuneTrial) -> str:
    step, cpu = (amount(seconds, "s") for seconds in (trial.step_s, trial.cpu_s))
    return f"{step}, {cpu} of CPU and {size(trial.memory_bytes)}"


def _why(best: TuneTrial, tied: list[TuneTrial], quick: list[TuneTrial], data: TuneData) -> Iterator[str]:
    rule = "met the thresholds" if data.has_thresholds else f"came within {SLOWER_SHARE:.0%} of the quickest step"
    yield f"An RL step takes {_figures(best)}. It held again on a new server, over {best.confirmed_steps} steps."
    if best.cost is None:
        yield f"It is the first that {rule}. Costs could not be compared, because the server was not measured."
    else:
        yield f"It is the cheapest of the {len(quick)} that {rule}." if len(quick) > 1 else f"It alone {rule}."
    if tied:
        others = listed([f"({trial.name})" for trial in tied[:_NAMED]] + ["others"] * (len(tied) > _NAMED))
        yield f"It is within the noise of {others}, and was chosen because it was listed first."
    for trial in (each for each in data.trials if each.outcome == "failed" and each.steps_s):
        yield f"{trial.name} led at first, but was not confirmed: {trial.why}"
    slower = [trial for trial in data.trials if trial.outcome == "carried" and trial not in quick]
    cheaper = [trial for trial in slower if (trial.memory_bytes or 0) < (best.memory_bytes or 0)]
    if slow := min(cheaper, key=lambda trial: trial.memory_bytes or 0, default=None):
        yield f"With {slow.name}, a step takes {_figures(slow)}. If that is quick enough, say so with --threshold."
    if doubted := [trial.name for trial in data.trials if trial.outcome == "invalid"]:
        yield f"No verdict was reached on {listed([f'({name})' for name in doubted[:_NAMED]])}, which may be cheaper."
