"""Plays many RL steps of one size, because sessions land on replicas and workers unevenly, and differently each time.

A size that fits the total of their slots may pass a trial or two by luck, and still lose episodes in many steps.
"""

import time

import psutil

from envusers.core.text import counted
from envusers.launch.handle import RunHandle
from envusers.studies.capacity.log import LandingRow, TrialLog
from envusers.studies.capacity.runs import Runs
from envusers.studies.capacity.search import met_a_rate_limit, refusals

STEPS = 40
ENOUGH_STEPS = 20

_LIMIT_S = 20
_PAUSE_S = 0.1
"""A server frees a slot a moment after its client has left."""
_STEP_DOWN = 0.85


def may_land_unevenly(runs: Runs) -> bool:
    """One process has one pool of slots. A server that reports its sessions and has no cap cannot refuse any."""
    log = runs.log
    has_no_cap = log.cap_is_known and not log.declared_cap
    if has_no_cap or runs.context.protocol.batched:
        return False
    return log.fleet.count != 1 or (log.cost.at_rest.processes != 1 and _listening_processes(runs) != 1)


def _listening_processes(runs: Runs) -> int | None:
    """A launcher or a helper is no worker. Returns None if the server's sockets cannot be seen."""
    if not runs.server.is_local or runs.server.sources.remote:
        return None
    try:
        roots = [psutil.Process(each["pid"]) for each in runs.log.cost.at_rest.watched]
        sockets = (each.net_connections("tcp") for root in roots for each in (root, *root.children(recursive=True)))
        return sum(any(socket.status == psutil.CONN_LISTEN for socket in each) for each in sockets)
    except psutil.Error:
        return None


def find_steady_size(runs: Runs, users: int, until: float) -> None:
    """Lower the size until no step refuses a session. After the time `until`, fewer steps may be played."""
    context, log = runs.context, runs.log
    spec = runs.spec.changed(hold=True, gated=True, rl_steps=STEPS, min_turns=0, max_turns=0).thinking(0, 0)
    while True:
        end = time.monotonic() + _LIMIT_S

        def is_over(run: RunHandle, end: float = end) -> bool:
            if not 1 < (step := run.waiting_before or 0) <= STEPS:
                return False
            context.sleep(_PAUSE_S)
            is_late = time.monotonic() > (end if step > ENOUGH_STEPS else max(end, min(until, end + 5 * _LIMIT_S)))
            return is_late or any(episode["outcome"] == "failed" for episode in run.episodes)

        run = runs.play(f"steps-{users}", spec.changed(users=users), is_over)
        if met_a_rate_limit(run.summary):
            return
        steps, refused = len(run.summary["rl_steps"]), refusals(run.summary)
        sessions = users * context.episodes_per_user
        log.landings.append(
            {"users": users, "sessions": sessions, "steps": steps, "refused": refused, "directory": run.directory.name}
        )
        outcome = (
            f"{refused:,} refused in RL step {steps}" if refused else f"none refused in {counted(steps, 'RL step')}"
        )
        context.say(f"{users:>8,} users: {outcome}")
        if not refused or users == runs.one_group:
            return
        users = context.whole_groups(int(users * _STEP_DOWN))


def steady_row(log: TrialLog) -> LandingRow | None:
    return next((row for row in log.landings if not row["refused"]), None)
