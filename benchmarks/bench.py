"""`make bench` compares envusers with other load generators. benchmarks/README.md describes the method."""

import argparse
import contextlib
import itertools
import math
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from statistics import median

import master
import peers
import psutil
import rig
from peers import ENGINES, HERE, Load

WEBSOCKET_PEERS = (*ENGINES, "k6", "plain Locust", "asyncio", "floor")
HTTP_PEERS = ("envusers", "k6 HTTP", "FastHttpUser")
ENDLESS = 10**9
LARGE = ("--reply-size", "10MB")


def show(rounds: Sequence[Mapping[str, float]], unit: str, *references: str) -> None:
    """Print each peer's median and range, and its median ratio to each reference peer within a round."""
    for name in rounds[0]:
        values = [figures[name] for figures in rounds]
        ratios = [
            f"{median(figures[name] / figures[reference] for figures in rounds):.2f} of {reference}"
            for reference in references
            if reference in rounds[0] and reference != name
        ]
        spread = [f"from {min(values):.4g} to {max(values):.4g}"] if len(values) > 1 else []
        print(f"  {name:<18}{median(values):9.4g} {unit}  {', '.join(ratios + spread)}")


class Bench:
    """Each method that PARTS names is one comparison. Its docstring is its title."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options

    def chosen(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if not self.options.peers or name in self.options.peers]

    def scaled(self, count: int) -> int:
        return max(2, round(count * self.options.size))

    def cpu_per_turn(self, names: Sequence[str], users: int | Load, *serving: object, scale: float = 1e6) -> list[dict]:
        """Start every peer on a server of its own, and then let one peer run at a time."""
        load, running = users if isinstance(users, Load) else Load(users, ENDLESS), {}
        with contextlib.ExitStack() as stack:
            for name in self.chosen(names):
                server = stack.enter_context(rig.serve(*serving))
                command = peers.command(name, load, server.url, self.options.k6)
                generator = stack.enter_context(rig.Generator(command, load.as_environment(server.url)))
                generator.warm_up(server, 3 * load.sessions)
                running[name] = generator, server
            seconds = self.options.size * min(2, 6 / len(running))
            return [
                {name: peer.cpu_s_per_turn(server, seconds) * scale for name, (peer, server) in running.items()}
                for _ in range(self.options.rounds)
            ]

    def play(
        self, peer: str, load: Load, *options: object, serving: Sequence[object] = (), held: bool = False
    ) -> rig.Used:
        """Run a peer to its end, and check the server's counts. If `held`, all sessions must be open together."""
        with rig.serve(*serving) as server:
            command = peers.command(peer, load, server.url, self.options.k6, *options)
            used = rig.measure(command, load.as_environment(server.url))
            stats = server.stats()
        if stats["served"]["step"] != load.sessions * load.turns or (held and stats["peak_sessions"] != load.sessions):
            raise SystemExit(f"{peer} did not play {load}: the server counted {stats}")
        return used

    def turns(self) -> None:
        """CPU per WebSocket turn: 500 sessions, 0.3 kB replies"""
        show(self.cpu_per_turn(WEBSOCKET_PEERS, 500, "--reply-size", 50), "us", "k6")

    def turns_16kb(self) -> None:
        """CPU per WebSocket turn: 500 sessions, 16 kB replies"""
        show(self.cpu_per_turn(WEBSOCKET_PEERS, 500, "--reply-size", 15_750), "us", "k6")

    def http(self) -> None:
        """CPU per HTTP turn: 200 users, a JSON reply of 0.3 kB"""
        show(self.cpu_per_turn(HTTP_PEERS, 200, "--reply-size", 50), "us", *HTTP_PEERS[1:])

    def http_stream(self) -> None:
        """CPU per HTTP turn: 200 users, an MCP reply of two server-sent events"""
        show(self.cpu_per_turn(HTTP_PEERS, 200, "--env", "mcp", "--mcp-reply", "sse"), "us", *HTTP_PEERS[1:])

    def large_cpu(self) -> None:
        """CPU per MB: 16 users, 10 MB replies. "envusers" is over HTTP"""
        show(self.cpu_per_turn((*ENGINES, "envusers", "bare socket"), 16, *LARGE, scale=100), "ms", "bare socket")

    def large_memory(self) -> None:
        """Peak memory that 10 MB replies add with 32 users, in copies of the 320 MB in flight"""
        load = Load(32, self.scaled(6))
        for peer in self.chosen((*ENGINES, "envusers")):
            small, large = (self.play(peer, load, serving=serving).rss_bytes for serving in ((), LARGE))
            print(f"  {peer:<18}{(large - small) / 320e6:9.2f} copies  {large / 1e6:.0f} MB in all")

    def large_latency(self) -> None:
        """Latency of 10 MB replies: 16 users, and a lone user in another process beside them"""
        pace = ("--think-min", 0, "--think-max", 0.1, "-t", self.scaled(8))
        cores = {"the generator's": rig.GENERATOR_CORE, "the server's": rig.SERVER_CORE}
        for peer, core in itertools.product(self.chosen((*ENGINES, "envusers")), cores):
            with tempfile.NamedTemporaryFile() as wait_file:
                with rig.start_server([sys.executable, HERE / "cheap_server.py", wait_file.name]) as server:
                    many, one = (peers.command(peer, Load(count, 3), server.url, "", *pace) for count in (16, 1))
                    with rig.Generator(many) as group, rig.Generator(one, core=cores[core]) as lone:
                        summaries = group.finish().summary, lone.finish().summary
                waited_ms = float(wait_file.read())
            group_ms, lone_ms = (summary["ops"]["step"]["ms"]["p50"] for summary in summaries)
            codes = [warning["code"] for warning in summaries[0]["warnings"]]
            print(
                f"  {peer:<18}p50 {group_ms:.1f} ms, {group_ms / lone_ms:.2f} of a lone user's on {core} core; "
                f"the server waited {waited_ms:.2f} ms a reply for our reads; warnings {codes}"
            )

    def memory(self) -> None:
        """Memory per held session, at 5,000 sessions"""
        sessions = self.scaled(5000)

        def kilobytes(peer: str) -> float:
            small = self.play(peer, Load(1, think_s=0.1))
            large = self.play(peer, Load(sessions, think_s=1 if peer in ENGINES else 5), "--hold", held=True)
            return (large.rss_bytes - small.rss_bytes) / (sessions - 1) / 1000

        show([{peer: kilobytes(peer) for peer in self.chosen(WEBSOCKET_PEERS[:-1])}], "kB", "k6")

    def _session_us(self, peer: str, sessions: int) -> float:
        together = ("--hold", "--reset-concurrency", 0)
        small = self.play(peer, Load(1, wait_s=0.01), *together)
        large = self.play(peer, Load(sessions, wait_s=1), *together, held=peer in ENGINES)
        return (large.cpu_s - small.cpu_s) / (sessions - 1) * 1e6

    def burst(self) -> None:
        """CPU per session: 8,192 at once, with one step of 1 s each"""
        names = self.chosen((*ENGINES, "asyncio", "floor"))
        show([{peer: self._session_us(peer, self.scaled(8192)) for peer in names}], "us", "asyncio", "floor")

    def flat_cpu(self) -> None:
        """CPU per session, by the number of sessions at once"""
        counts = self.scaled(1600), self.scaled(16_000)
        show([{str(count): self._session_us(ENGINES[0], count) for count in counts}], "us", str(counts[0]))

    def flat_memory(self) -> None:
        """The generator's memory, from a fifth of a run to its end"""
        turns, episodes = self.scaled(400), self.scaled(25_000)
        for what, load, options in (
            (f"{500 * turns:,} turns", Load(500, turns), ()),
            (f"{episodes:,} episodes", Load(200), ("--episodes", episodes)),
        ):
            with rig.serve() as server:
                rows = rig.measure(peers.envusers(load, server.url, *options)).rows
            sizes = [size for row in rows if (size := row["generator"]["rss_bytes"])]
            early, late = sizes[len(sizes) // 5], sizes[-2:][0]
            print(f"  {what}: {early / 1e6:.1f} to {late / 1e6:.1f} MB, {late / early - 1:+.1%}")

    def latency(self) -> None:
        """Latency of a server that waits 20 ms: 2,000 users who compute for 0.1 ms a turn and never think"""
        load = Load(2000, self.scaled(40), wait_s=0.02)
        for engine in self.chosen(ENGINES):
            with rig.serve() as server:
                command = peers.envusers(load, server.url, "--ws-engine", engine, locustfile=HERE / "busy_policy.py")
                summary = rig.measure(command).summary
                own_ms = server.stats()["service_ms"]["p50"]
            step = summary["ops"]["step"]
            shares = [summary[side]["cpu_s"] / summary["wall_s"] for side in ("generator", "server")]
            print(
                f"  {engine:<18}p50 {step['ms']['p50']:.1f} ms, the server's own {own_ms:.1f} ms, "
                f"generator delay p50 {step['generator_delay_ms']['p50']:.0f} ms; "
                f"CPU: generator {shares[0]:.0%}, server {shares[1]:.0%}"
            )

    def scale(self) -> None:
        """100,000 sessions at once, with a worker, a source address and a server process for each 12,500"""
        load = Load(self.scaled(100_000), wait_s=1)
        workers = math.ceil(load.sessions / 12_500)
        sources = ",".join(f"127.0.0.{2 + number}" for number in range(workers))
        options = ("--processes", workers, "--hold", "--source-addresses", sources)
        summary = self.play(ENGINES[0], load, *options, serving=("--workers", workers), held=True).summary
        print(
            f"  {summary['episodes']['ok']:,} ok, {summary['sessions']['peak']:,} at once, "
            f"in {summary['wall_s']:.1f} s; generator RSS {summary['generator']['rss_peak_bytes'] / 1e6:.0f} MB"
        )

    def short_episodes(self) -> None:
        """CPU to connect, reset, step once and close: a pool of 200 users"""
        names = (*ENGINES, "plain Locust", "floor")
        show(self.cpu_per_turn(names, Load(200, repeats=True)), "us", "plain Locust", "floor")

    def master_cpu(self) -> None:
        """CPU per short episode in the master and in its one worker"""
        show([master.cpu_per_episode(self.scaled(20_000)) for _ in range(self.options.rounds)], "us", "worker")

    def million(self) -> None:
        """One RL step of a million episodes through a real master, with 64 stand-in workers"""
        master.play_with_stand_ins(self.scaled(1_000_000))

    def long_file(self) -> None:
        """The start of a run with 500,000 rows of --reset-data"""
        master.start_with_long_file(self.scaled(500_000))

    def server(self) -> None:
        """The server's CPU per step, with 500 sessions"""
        with socket.create_server(("127.0.0.1", 0)) as holder:
            port = holder.getsockname()[1]
        script = HERE.parent / "tests/interop/real_openenv_server.py"
        command = rig.pinned(rig.SERVER_CORE, [self.options.openenv_python, script, "wait", port, 1000])
        with subprocess.Popen(command) as real, rig.serve() as bundled:
            try:
                while not psutil.Process(real.pid).net_connections("tcp"):
                    if real.poll() is not None:
                        raise SystemExit("The OpenEnv server did not start.")
                    time.sleep(0.1)
                servers = {"bundled": bundled, "OpenEnv": rig.Server(f"http://127.0.0.1:{port}", real.pid)}
                show([{name: _step_us(server, self.scaled(60)) for name, server in servers.items()}], "us", "OpenEnv")
            finally:
                real.kill()


def _step_us(server: rig.Server, extra_turns: int) -> float:
    def cpu_s(turns: int) -> float:
        before = rig.cpu_s(server.pid)
        rig.measure(peers.envusers(Load(500, turns), server.url))
        return rig.cpu_s(server.pid) - before

    return (cpu_s(2 + extra_turns) - cpu_s(2)) / (500 * extra_turns) * 1e6


PARTS: dict[str, Callable[[Bench], None]] = {
    part.__name__.replace("_", "-"): part
    for part in (
        *(Bench.turns, Bench.turns_16kb, Bench.http, Bench.http_stream),
        *(Bench.large_cpu, Bench.large_memory, Bench.large_latency),
        *(Bench.memory, Bench.burst, Bench.flat_cpu, Bench.flat_memory, Bench.latency, Bench.scale, Bench.server),
        *(Bench.short_episodes, Bench.master_cpu, Bench.million, Bench.long_file),
    )
}
_PARTS_WITH_K6 = {"turns", "turns-16kb", "http", "http-stream", "memory"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), help="the comparisons to run")
    parser.add_argument("--peers", nargs="+", choices=(*WEBSOCKET_PEERS, *HTTP_PEERS, "bare socket"))
    parser.add_argument("--rounds", type=int, default=4, help="how often the peers take turns in the CPU comparisons")
    parser.add_argument("--size", type=float, default=1.0, help="scales each load; 0.1 only tries a comparison out")
    parser.add_argument("--k6", default=shutil.which("k6"))
    parser.add_argument("--openenv-python", help="a Python that has OpenEnv, for the comparison `server`")
    options = parser.parse_args()
    bench = Bench(options)
    if options.k6 is None and _PARTS_WITH_K6 & set(options.only) and bench.chosen(("k6", "k6 HTTP")):
        parser.error("k6 is not on PATH: install it (conda-forge has it) or give --k6")
    if options.openenv_python is None and "server" in options.only:
        parser.error("the comparison `server` needs --openenv-python")
    rig.raise_file_limit()
    for name in options.only:
        print(f"{name}: {PARTS[name].__doc__}", flush=True)
        PARTS[name](bench)


if __name__ == "__main__":
    main()
