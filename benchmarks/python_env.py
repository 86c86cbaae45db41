"""Compares a Python env played by `--env` with a plain loop over the same env, on the same core.

Run it as `python benchmarks/python_env.py --env-python PATH`, with a Python that has Gymnasium.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import rig

from envusers.core.settings import Settings
from envusers.protocols.registry import protocol_named
from envusers.servers.server import open_server

_PLAIN_LOOP = """
import gymnasium, json, statistics, sys, time
env, took = gymnasium.make(sys.argv[1]), []
env.reset(seed=0)
for _ in range(int(sys.argv[2])):
    action = env.action_space.sample()
    began = time.monotonic()
    _, _, terminated, truncated, _ = env.step(action)
    took.append(time.monotonic() - began)
    if terminated or truncated:
        env.reset()
print(statistics.median(took) * 1e6)
"""


def plain_loop_us(python: str, name: str, steps: int) -> float:
    return float(subprocess.check_output(rig.pinned(rig.SERVER_CORE, [python, "-c", _PLAIN_LOOP, name, steps])))


def through_the_host(python: str, name: str, users: int, steps: int) -> dict[str, float]:
    """The host has one core and the generator the other. The host's CPU time includes resets and new sessions."""
    os.sched_setaffinity(0, {rig.SERVER_CORE})
    settings = Settings(env=f"gymnasium:{name}", env_python=python)
    with open_server(settings, None, watch=False) as server, tempfile.TemporaryDirectory() as folder:
        server.inspect(protocol_named("python_env").client)  # This loads the env.
        command = [sys.executable, "-m", "envusers", "run", "--env", settings.env, "--host", server.replicas[0].url]
        command += ["-u", users, "--stop-after-turns", steps, "--episodes", 10**9, "--reuse-sessions", "--think-max", 0]
        command += ["--min-turns", 500, "--max-turns", 500, "--max-lag-ms", 0, "--out", f"{folder}/run"]
        before_s = rig.cpu_s(server.pids[0])
        subprocess.run(rig.pinned(rig.GENERATOR_CORE, command), stdout=subprocess.DEVNULL, check=True)
        cpu_s = rig.cpu_s(server.pids[0]) - before_s
        summary = json.loads(Path(folder, "run", "summary.json").read_text())
    played = summary["ops"]["step"]["count"]
    return {
        "in_env_us": summary["measures"]["step_in_env_ms"]["p50"] * 1000,
        "per_cpu_s": played / cpu_s,
        "per_s": played / summary["wall_s"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env-python", required=True)
    parser.add_argument("--envs", nargs="+", default=["CartPole-v1", "Acrobot-v1"])
    parser.add_argument("--users", nargs="+", type=int, default=[1, 64])
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--rounds", type=int, default=3, help="how often the two take turns")
    options = parser.parse_args()
    print("env          users  plain p50  host p50  ratio  extra    steps a CPU second of the host  steps a second")
    for name in options.envs:
        for users in options.users:
            plain, hosted = [], []
            for _ in range(options.rounds):
                plain.append(plain_loop_us(options.env_python, name, options.steps))
                hosted.append(through_the_host(options.env_python, name, users, options.steps))
            plain_us = statistics.median(plain)
            host_us, per_cpu_s, per_s = (statistics.median(each[key] for each in hosted) for key in hosted[0])
            print(
                f"{name:<12} {users:>5} {plain_us:>7.1f} us {host_us:>6.1f} us {host_us / plain_us:>6.2f} "
                f"{host_us - plain_us:>+5.1f} us {per_cpu_s:>31,.0f} {per_s:>15,.0f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
