"""The comparisons that measure the master of a distributed run."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import peers
import rig
from peers import HERE, Load

from envusers.servers.ports import free_port

_WORKERS = 64
_RESET_LIMIT = 256


def play_with_stand_ins(episodes: int) -> None:
    """Play one RL step with --hold through a real master, and check its totals against those of the stand-ins."""
    port = free_port()
    options = ("--master", "--master-bind-host", "127.0.0.1", "--master-bind-port", port, "--expect-workers", _WORKERS)
    stand_ins = rig.pinned(rig.SERVER_CORE, [sys.executable, HERE / "stand_in_workers.py", port, _WORKERS])
    # The master asks the server what it is before the load, and nothing else uses it.
    with rig.serve() as server, subprocess.Popen(stand_ins, stdout=subprocess.PIPE) as workers:
        try:
            limit = ("--hold", "--reset-concurrency", _RESET_LIMIT)
            used = rig.measure(peers.envusers(Load(episodes), server.url, *options, *limit))
            seen = json.loads(workers.communicate(timeout=60)[0].splitlines()[-1])
        finally:
            workers.kill()
    summary = used.summary
    totals = {seen["ended"], summary["episodes"]["ok"], summary["turns"]["count"], summary["sessions"]["peak"]}
    if totals != {episodes} or seen["most_permits"] > _RESET_LIMIT:
        raise SystemExit(f"the master counted {summary['episodes']}, and the stand-ins saw {seen}")
    print(
        f"  {episodes:,} episodes counted exactly, no worker lost, at most {seen['most_permits']} resets at once\n"
        f"  master: {used.rss_bytes / 1e6:.0f} MB, {used.cpu_s / episodes * 1e6:.0f} us of CPU an episode from start "
        f"to report; the step took {summary['wall_s']:.1f} s, and its barrier opened in {seen['barrier_s']:.2f} s"
    )


def cpu_per_episode(episodes: int) -> dict[str, float]:
    """Return the microseconds that the master and its one worker spend on an episode of one step, in a pool of 200."""
    with rig.serve() as server:
        load = peers.envusers(Load(200), server.url, "--processes", 1, "--episodes", episodes)
        generator = rig.measure(load).summary["generator"]
    worker_s = generator["workers"][0]["cpu_s"]
    return {"master": (generator["cpu_s"] - worker_s) / episodes * 1e6, "worker": worker_s / episodes * 1e6}


def start_with_long_file(rows: int) -> None:
    """Play four episodes on four workers, which share one core with the master."""
    with tempfile.TemporaryDirectory() as folder, rig.serve() as server:
        data = Path(folder, "rows.csv")
        lines = (f"shop,{n},u{n},{n % 7},x{n},{n % 11},y{n},z{n}\n" for n in range(rows))
        data.write_text("scenario,task_idx,a,b,c,d,e,f\n" + "".join(lines))
        began = time.monotonic()
        with rig.Generator(peers.envusers(Load(4), server.url, "--processes", 4, "--reset-data", data)) as run:
            run.wait_for_turns(server, 1)
            start_s, used = time.monotonic() - began, run.finish()
        print(f"  {rows:,} rows: the first turn was played after {start_s:.1f} s; {used.rss_bytes / 1e6:.0f} MB")
