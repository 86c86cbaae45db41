"""Serves samples of a server's process tree to load generators on other machines. It can change nothing."""

import asyncio
import hmac
import logging
import secrets
import signal
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

import psutil
from aiohttp import web

from envusers.analysis.stacks import Stacks
from envusers.core.errors import SetupError
from envusers.core.hosts import is_loopback
from envusers.servers.discovery import listening_at
from envusers.servers.forked import pause_s
from envusers.servers.local import LocalReplica, LocalSampler
from envusers.servers.remote import SCHEME, TOKEN_VARIABLE, proof, read_token
from envusers.servers.sample import TreeSample
from envusers.servers.stacks import RECORDING_S, StacksUnavailable, record_stacks

INTERVAL_S = 1.0
_CHALLENGE_S = 15


def sampler_for(pid: int | None, port: int | None) -> LocalSampler:
    """Samples the tree of `pid`, or whichever server listens on `port`. Raises SetupError for a wrong pid."""
    if pid and not psutil.pid_exists(pid):
        raise SetupError(f"--server-pid {pid}: there is no such process; give the server's pid, or use --server-port")
    port = port or next((port for _, port in listening_at(pid or 0)), None)
    return LocalSampler(
        [LocalReplica(f":{port}" if port else "", [pid] if pid else [], (None, port) if port else None)]
    )


def serve(
    take_sample: Callable[[], TreeSample],
    bind: str,
    port: int,
    on_ready: Callable[[str], None],
    *,
    stacks: bool = False,
) -> None:
    """Answer ``GET /sample`` until SIGINT or SIGTERM. ``on_ready`` is given the URL once there is a sample to serve.

    With ``stacks`` it also answers ``GET /stacks``. If the environment has a token, every request must prove it.
    Without one, only loopback may be bound. Raises SetupError if the agent cannot start.
    """
    token = read_token()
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
        asyncio.run(_sample_and_serve(take_sample, listener, token, lambda: on_ready(url), stacks))


class _Challenges:
    """A client proves that it has the token by signing a challenge, which expires. The token itself is never sent."""

    def __init__(self, token: str) -> None:
        self._token = token
        self._started_s = time.monotonic()
        self._own = secrets.token_hex(16)

    def issue(self, age: int = 0) -> str:
        return f"{self._own}-{int(time.monotonic() - self._started_s) // _CHALLENGE_S - age}"

    def is_answered(self, authorization: str, route: str) -> bool:
        offered = authorization.encode(errors="replace")
        return any(hmac.compare_digest(offered, proof(self._token, self.issue(age), route).encode()) for age in (0, 1))


class _StackRoute:
    """Records stacks only while a run asks for them, and for one request at a time."""

    def __init__(self, latest: Callable[[], TreeSample]) -> None:
        self._latest = latest
        self._turn = asyncio.Lock()
        self._next_at_s = 0.0

    async def get(self, request: web.Request) -> web.Response:
        async with self._turn:
            if (wait_s := self._next_at_s - time.monotonic()) > 0:
                await asyncio.sleep(min(wait_s, RECORDING_S))
                if wait_s > RECORDING_S:
                    return web.json_response(Stacks().dump())
            try:
                stacks, pause = await asyncio.to_thread(record_stacks, self._latest().watched)
            except StacksUnavailable as error:
                raise web.HTTPServiceUnavailable(text=str(error)) from None
            self._next_at_s = time.monotonic() + pause
        return web.json_response(stacks.dump())


async def _sample_and_serve(
    take_sample: Callable[[], TreeSample],
    listener: socket.socket,
    token: str,
    on_ready: Callable[[], None],
    stacks: bool,
) -> None:
    latest, sampling, challenges = take_sample(), asyncio.Lock(), _Challenges(token)

    async def sample_now() -> TreeSample:
        async with sampling:
            return await asyncio.to_thread(take_sample)

    @web.middleware
    async def check_token(
        request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        if token and not challenges.is_answered(request.headers.get("Authorization", ""), request.path):
            raise web.HTTPUnauthorized(headers={"WWW-Authenticate": SCHEME}, text=challenges.issue())
        response = await handler(request)
        response.headers["Cache-Control"] = "no-store"
        return response

    async def get_sample(request: web.Request) -> web.Response:
        sample = await sample_now() if "fresh" in request.query else latest
        return web.json_response(text=sample.to_json())

    app = web.Application(middlewares=[check_token])
    app.router.add_get("/sample", get_sample)
    if stacks:
        app.router.add_get("/stacks", _StackRoute(lambda: latest).get)
    # aiohttp would log a traceback for each malformed request.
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
            latest = await sample_now()
            wait_s = pause_s(INTERVAL_S, time.monotonic() - started_s, time.process_time() - started_cpu_s)
    finally:
        await runner.cleanup()


async def _is_set_within(event: asyncio.Event, timeout_s: float) -> bool:
    with suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), timeout_s)
    return event.is_set()
