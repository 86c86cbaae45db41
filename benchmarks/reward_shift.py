"""This counts how often `reward_shift` is raised in seeded simulations, with steady rewards and with a real fault."""

import random

from envusers.analysis.returns import ReturnHistory
from envusers.core.records import EpisodeRecord

GROUP_SIZE = 8
STEADY_RUNS = 1000
FAULTY_RUNS = 100


def warns(rng: random.Random, steps: int, groups: int, solve_rate: float, working_steps: int) -> bool:
    """Simulate one run. Each group has a task of its own difficulty, and rewards are 0 after `working_steps`."""
    history = ReturnHistory(GROUP_SIZE)
    for group in range(steps * groups):
        step = group // groups + 1
        chance = rng.betavariate(solve_rate, 1 - solve_rate) if step <= working_steps else 0.0
        for index in range(GROUP_SIZE * group, GROUP_SIZE * (group + 1)):
            times = {"start_s": step, "end_s": step + 1, "queue_s": 0}
            place = {"index": index, "group": group, "step": step, "user": "Agent", "worker": 0}
            history.add(EpisodeRecord(outcome="ok", reward=float(rng.random() < chance), **place, **times))
    return any(history.warnings(all_ended=True))


def main() -> None:
    rng = random.Random(0)
    print(f"| Steps x groups of {GROUP_SIZE} | Solve rate | False alarms in {STEADY_RUNS:,} | Found in {FAULTY_RUNS} |")
    for steps, groups in ((4, 4), (8, 8), (10, 16)):
        for rate in (0.02, 0.2, 0.5, 0.95):
            false_alarms = sum(warns(rng, steps, groups, rate, steps) for _ in range(STEADY_RUNS))
            found = sum(warns(rng, steps, groups, rate, steps // 2) for _ in range(FAULTY_RUNS))
            print(f"| {steps} x {groups} | {rate:.0%} | {false_alarms} | {found} |", flush=True)


if __name__ == "__main__":
    main()
