"""`make bench`: envusers beside k6, a plain Locust user and asyncio, as ratios within one run.

A cost is the difference between a large and a small run of the same command, which cancels start-up. The peers
take turns within each repetition, and the median is reported. The server's own counts confirm every run.
"""

import argparse
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from statistics import median

import peers
import psutil
import rig
from peers import HERE, Load

ENGINES = ("websocket-client", "websockets")
PEERS = (*ENGINES, "k6", "plain Locust", "asyncio", "floor")
PADDING = {"0.3 kB": 50, "16 kB": 15_750}


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.missed = 0

    def play(
        self, peer: str, load: Load, *options: object, serving: Sequence[object] = (), held: bool = False
    ) -> rig.Used:
        with rig.serve(*serving) as server:
            command = peers.command(peer, load, server.url, self.options.k6, *options)
            used = rig.measure(command, load.as_environment(server.url))
            stats = server.stats()
        if stats["served"]["step"] != load.sessions * load.turns or (held and stats["peak_sessions"] != load.sessions):
            raise SystemExit(f"{peer} did not play {load}: the server counted {stats}")
        return used

    def interleaved(
        self, names: Sequence[str], cost: Callable[[str], float], unit: str, repetitions: int = 0
    ) -> dict[str, float]:
        names = [name for name in names if name not in PEERS or name in self.options.peers]
        rounds = [{name: cost(name) for name in names} for _ in range(repetitions or self.options.repetitions)]
        costs = {name: [figures[name] for figures in rounds] for name in names}
        for name, values in costs.items():
            print(f"  {name:<18}{median(values):9.1f} {unit}  ({min(values):.1f} to {max(values):.1f})")
        return {name: median(values) for name, values in costs.items()}

    def target(self, what: str, ratio: float, most: float) -> None:
        self.missed += ratio > most
        print(f"  {what}: {ratio:.3f}, target at most {most:.3g}: {'met' if ratio <= most else 'MISSED'}")

    def against(self, costs: dict[str, float], peer: str, targets: Sequence[float]) -> None:
        for engine, most in zip(ENGINES, targets, strict=True):
            if engine in costs and peer in costs:
                self.target(f"{engine} / {peer}", costs[engine] / costs[peer], most)

    def turns(self) -> None:
        for size, targets in (("0.3 kB", (0.65, 0.45)), ("16 kB", (0.2, 0.15))):
            print(f"CPU per turn, 500 sessions, {size} replies")

            def cost(peer: str, size: str = size) -> float:
                # The slowest pairs get fewer turns, to keep each run to seconds.
                extra = {"plain Locust": 5, "k6": 40}.get(peer, 150) if size == "16 kB" else 150
                serving = ("--reply-size", PADDING[size])
                small, large = (self.play(peer, Load(500, turns), serving=serving) for turns in (2, 2 + extra))
                return (large.cpu_s - small.cpu_s) / (500 * extra) * 1e6

            self.against(self.interleaved(PEERS, cost, "us"), "k6", targets)

    def memory(self) -> None:
        print("Memory per held session, at 10,000")

        def cost(peer: str) -> float:
            small = self.play(peer, Load(100, think_s=0.5))
            large = self.play(peer, Load(10_000, think_s=2 if peer in ENGINES else 10), "--hold", held=True)
            return (large.rss_bytes - small.rss_bytes) / 9900 / 1000

        self.against(self.interleaved(PEERS[:-1], cost, "kB", repetitions=1), "k6", (1 / 6, 1 / 6))

    def _session_us(self, peer: str, sessions: int) -> float:
        together = ("--hold", "--reset-concurrency", 0)
        small = self.play(peer, Load(1, wait_s=1), *together)
        large = self.play(peer, Load(sessions, wait_s=1), *together, held=peer in ENGINES)
        return (large.cpu_s - small.cpu_s) / (sessions - 1) * 1e6

    def burst(self) -> None:
        print("CPU per session: 16,384 at once, one 1 s step each")
        costs = self.interleaved((*ENGINES, "asyncio", "floor"), lambda peer: self._session_us(peer, 16_384), "us")
        self.against(costs, "asyncio", (0.6, 0.35))

    def flat(self) -> None:
        print("CPU per session, by the number of sessions")
        costs = self.interleaved(("1600", "16000"), lambda count: self._session_us(ENGINES[0], int(count)), "us")
        self.target("16,000 / 1,600", costs["16000"] / costs["1600"], 1.25)
        print("Generator memory, from a fifth of the run to its end")
        for what, load, options in (
            ("a million turns", Load(500, 2000), ()),
            ("100,000 episodes", Load(200), ("--episodes", 100_000)),
        ):
            with rig.serve() as server:
                rows = rig.measure(peers.envusers(load, server.url, *options)).rows
            early, late = (row["generator"]["rss_bytes"] for row in (rows[len(rows) // 5], rows[-2]))
            self.target(f"{what}, {early / 1e6:.1f} to {late / 1e6:.1f} MB", late / early, 1.05)

    def latency(self) -> None:
        print("Latency of a 20 ms server, 2,000 users with no think time")
        for engine in ENGINES:
            for locustfile in ("benchmark", HERE / "busy_policy.py"):
                with rig.serve() as server:
                    load, options = Load(2000, 60, wait_s=0.02), ("--ws-engine", engine)
                    used = rig.measure(peers.envusers(load, server.url, *options, locustfile=locustfile))
                    own_ms = server.stats()["service_ms"]["p50"]
                step, summary = used.summary["ops"]["step"], used.summary
                shares = [summary[side]["cpu_s"] / summary["wall_s"] for side in ("generator", "server")]
                print(
                    f"  {engine}, {'plain' if locustfile == 'benchmark' else 'busy'} tasks: "
                    f"p50 {step['ms']['p50']:.1f} ms, the server's own {own_ms:.1f} ms, "
                    f"generator delay p50 {step['generator_delay_ms']['p50']:.0f} ms; "
                    f"CPU: generator {shares[0]:.0%}, server {shares[1]:.0%}"
                )
                if locustfile != "benchmark":
                    self.target("error of p50", abs(step["ms"]["p50"] / own_ms - 1), 0.1)

    def scale(self) -> None:
        print("30,000 sessions at once on two worker processes")
        options = ("--processes", 2, "--hold", "--source-addresses", "127.0.0.2,127.0.0.3")
        summary = self.play(ENGINES[0], Load(30_000, wait_s=1), *options, serving=("--workers", 2), held=True).summary
        print(
            f"  {summary['episodes']['ok']:,} ok, {summary['sessions']['peak']:,} at once, "
            f"in {summary['wall_s']:.1f} s; generator RSS {summary['generator']['rss_peak_bytes'] / 1e6:.0f} MB"
        )

    def server(self) -> None:
        print("Server CPU per step, 500 sessions")
        with socket.create_server(("127.0.0.1", 0)) as holder:
            port = holder.getsockname()[1]
        command = [
            self.options.openenv_python,
            HERE.parent / "tests/interop/real_openenv_server.py",
            "wait",
            port,
            1000,
        ]
        with subprocess.Popen(rig.pinned(rig.SERVER_CORE, command)) as real, rig.serve() as bundled:
            try:
                while not psutil.Process(real.pid).net_connections("tcp"):
                    time.sleep(0.1)
                servers = {"bundled": bundled, "OpenEnv": rig.Server(f"http://127.0.0.1:{port}", real.pid)}
                costs = self.interleaved(list(servers), lambda name: _step_us(servers[name]), "us")
            finally:
                real.kill()
        self.target("bundled / OpenEnv", costs["bundled"] / costs["OpenEnv"], 0.1)


def _step_us(server: rig.Server) -> float:
    def cpu_s(turns: int) -> float:
        before = sum(psutil.Process(server.pid).cpu_times()[:2])
        rig.measure(peers.envusers(Load(500, turns), server.url))
        return sum(psutil.Process(server.pid).cpu_times()[:2]) - before

    return (cpu_s(62) - cpu_s(2)) / (500 * 60) * 1e6


def main() -> None:
    parts = ("turns", "memory", "burst", "flat", "latency", "scale", "server")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS, help="fewer make it quicker")
    parser.add_argument("--repetitions", type=int, default=3)
    parser.add_argument("--k6", default=shutil.which("k6"))
    parser.add_argument("--openenv-python", required=True)
    options = parser.parse_args()
    if options.k6 is None and {"turns", "memory"} & set(options.only):
        parser.error("k6 is not on PATH: install it (conda-forge has it) or give --k6")
    rig.prepare()
    bench = Bench(options)
    for part in options.only:
        getattr(bench, part)()
    print(f"Targets missed: {bench.missed}")


if __name__ == "__main__":
    main()
