"""Serves samples of a server's process tree to load generators on other machines. It can change nothing."""

import asyncio
import hmac
import logging
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress

import psutil
from aiohttp import web

from envusers.core.errors import SetupError
from envusers.core.hosts import is_loopback
from envusers.monitor.discovery import find_listeners
from envusers.monitor.process import pause_s
from envusers.monitor.remote import TOKEN_VARIABLE, MonitorError, read_token
from envusers.monitor.tree import TreeSample, TreeSampler

INTERVAL_S = 1.0


class PortSampler:
    """Samples whichever server listens on a local port, following it through restarts."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._pids: list[int] = []
        self._sampler = TreeSampler([])

    def sample(self) -> TreeSample:
        """Take a sample. While nothing listens, it has only the machine's figures."""
        sample = self._sampler.sample()
        live_roots = (sample.processes or 0) - (sample.children or 0)
        if not live_roots or live_roots < len(self._pids):
            pids = find_listeners(None, self._port)
            if pids and (pids != self._pids or not live_roots):
                self._pids, self._sampler = pids, TreeSampler(pids)
                return self._sampler.sample()
        return sample


def pid_sampler(pid: int) -> TreeSampler:
    """Return a sampler for the tree of ``pid``, or raise SetupError if there is no such process."""
    if not psutil.pid_exists(pid):
        raise SetupError(f"--server-pid {pid}: there is no such process; give the server's pid, or use --server-port")
    return TreeSampler([pid])


def serve(take_sample: Callable[[], TreeSample], bind: str, port: int, on_ready: Callable[[str], None]) -> None:
    """Answer ``GET /sample`` until SIGINT or SIGTERM. ``on_ready`` is given the URL once there is a sample to serve.

    A token in the environment is asked of every request. Without one, only loopback may be bound. Raises SetupError
    if the agent cannot start.
    """
    try:
        token = read_token()
    except MonitorError as error:
        raise SetupError(str(error)) from None
    if not token and not is_loopback(bind):
        raise SetupError(
            f"--bind {bind}: other machines could read the samples; "
            f"set {TOKEN_VARIABLE} to the same secret here and where the load test runs"
        )
    ipv6 = ":" in bind
    try:
        listener = socket.create_server((bind, port), family=socket.AF_INET6 if ipv6 else socket.AF_INET)
    except (OSError, TypeError, ValueError) as error:
        raise SetupError(f"cannot listen on {bind} port {port}: {error}; choose another --bind or --port") from None
    url = f"http://{f'[{bind}]' if ipv6 else bind}:{listener.getsockname()[1]}"
    with listener, suppress(KeyboardInterrupt):
        asyncio.run(_sample_and_serve(take_sample, listener, token, lambda: on_ready(url)))


async def _sample_and_serve(
    take_sample: Callable[[], TreeSample], listener: socket.socket, token: str, on_ready: Callable[[], None]
) -> None:
    latest = take_sample()

    async def get_sample(request: web.Request) -> web.Response:
        offered = request.headers.get("Authorization", "").encode(errors="replace")
        if token and not hmac.compare_digest(offered, f"Bearer {token}".encode()):
            raise web.HTTPUnauthorized(headers={"WWW-Authenticate": "Bearer"})
        return web.json_response(text=latest.to_json(), headers={"Cache-Control": "no-store"})

    app = web.Application()
    app.router.add_get("/sample", get_sample)
    # aiohttp logs the offending line of a malformed request, which could be the one with the token.
    quiet = logging.Logger(__name__, logging.CRITICAL)
    runner = web.AppRunner(app, access_log=None, logger=quiet, shutdown_timeout=1)
    await runner.setup()
    stopping = asyncio.Event()
    with suppress(NotImplementedError):  # Windows has no signal handlers in asyncio.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    try:
        await web.SockSite(runner, listener).start()
        on_ready()
        # An error in sampling ends the agent, which is better than serving the last sample for ever.
        wait_s = INTERVAL_S
        while not await _is_set_within(stopping, wait_s):
            started_s, started_cpu_s = time.monotonic(), time.process_time()
            latest = await asyncio.to_thread(take_sample)
            wait_s = pause_s(INTERVAL_S, time.monotonic() - started_s, time.process_time() - started_cpu_s)
    finally:
        await runner.cleanup()


async def _is_set_within(event: asyncio.Event, timeout_s: float) -> bool:
    with suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), timeout_s)
    return event.is_set()
