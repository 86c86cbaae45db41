"""Start the real ORS, NeMo Gym and SWE-ReX servers on free loopback ports, each under its own interpreter.

    with real_servers.ors(crash_every=10) as server:
        ...  # Send load to server.url.
        assert (server.counts().crashes, server.counts().still_open) == (20, 0)

The keyword arguments are the fields of `planted.Plants`. Besides those, every server has a tool (for SWE-ReX, a
command) named `crash` and one named `refuse`.
"""

import collections
import contextlib
import dataclasses
import json
import os
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
from interop.planted import VARIABLE, Plants
from running import ROOT, free_port
from servers import wait_for

HERE = Path(__file__).parent
SWE_REX_TOKEN = "interop-token"
NO_UPDATES_OR_TELEMETRY = {
    "OPENREWARD_DISABLE_UPDATE_CHECK": "1",
    "OTEL_SDK_DISABLED": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_OFFLINE": "1",
    "WANDB_MODE": "disabled",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}


@dataclasses.dataclass(frozen=True)
class Counts:
    """These are the server's own counts, over all of its workers."""

    opened: int
    closed: int
    setups: int
    setup_crashes: int
    calls: int
    """Calls that reached a tool or a shell. The library rejects unknown tools and bad arguments before that."""
    crashes: int
    refusals: int
    verifies: int
    masked: int

    @property
    def still_open(self):
        return self.opened - self.closed


@dataclasses.dataclass(frozen=True)
class RealServer:
    port: int
    process: subprocess.Popen
    events: Path

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def counts(self):
        seen = collections.Counter(self.events.read_text().split())
        return Counts(*(seen[field.name] for field in dataclasses.fields(Counts)))


def interpreter(name):
    """Return the Python that a variable such as ENVUSERS_NEMO_GYM_PYTHON names. `make interop` sets these variables."""
    variable = f"ENVUSERS_{name.upper().replace('-', '_')}_PYTHON"
    python = Path(os.environ.get(variable, ""))
    if not python.is_file():
        stop = pytest.fail if os.environ.get("ENVUSERS_REQUIRE_TOOLS") else pytest.skip
        stop(f"{variable} does not name a Python that has {name}")
    return python


def ors(**plants):
    """Serve the env `counter`, whose tools are `add`, `get_count`, `echo`, `submit`, `crash` and `refuse`."""
    port = free_port()
    return _serve("ors", ["real_ors_server.py", port], port, plants, {"ORS_LOG_LEVEL": "CRITICAL"})


def nemo_gym(workers=1, **plants):
    """Serve our counter, whose tools are `increment_counter`, `get_counter_value`, `crash` and `refuse`."""
    return _nemo_gym("ours", workers, plants)


def nemo_gym_bundled_counter(workers=1):
    """Serve the library's own counter unchanged. It never frees a session, and it records no counts."""
    return _nemo_gym("bundled", workers, {})


def nemo_gym_counter_data():
    """Return the library's folder with `example.jsonl` and `example_rollouts.jsonl`. Both counters take these tasks."""
    prefix = interpreter("nemo-gym").parent.parent
    return next(prefix.glob("lib/*/site-packages/resources_servers/example_session_state_mgmt/data"))


def nemo_gym_config(port, workers=1):
    """Return the variables that tell NeMo Gym's server or client that the server `counter` is at this port."""
    address = {"host": "127.0.0.1", "port": port}
    server = {**address, "entrypoint": "real_nemo_gym_server.py", "num_workers": workers}
    # NeMo Gym joins the two keys around the server with its entry point to get the module that workers import.
    config = {"dry_run": False, "head_server": address, "counter": {"tests": {"interop": server}}}
    return {"NEMO_GYM_CONFIG_PATH": "counter", "NEMO_GYM_CONFIG_DICT": json.dumps(config)}


def swe_rex(**plants):
    """Serve real shells in an empty folder. Requests need SWE_REX_TOKEN in `X-API-Key`."""
    port = free_port()
    command = ["real_swe_rex_server.py", "--host", "127.0.0.1", "--port", port, "--auth-token", SWE_REX_TOKEN]
    return _serve("swe-rex", command, port, plants, {"TERM": "xterm"})


def _nemo_gym(kind, workers, plants):
    port = free_port()
    variables = {**nemo_gym_config(port, workers), "PYTHONPATH": str(ROOT)}
    return _serve("nemo-gym", ["real_nemo_gym_server.py", kind], port, plants, variables, workers)


@contextlib.contextmanager
def _serve(name, command, port, plants, variables, workers=1):
    command = [interpreter(name), HERE / command[0], *map(str, command[1:])]
    with tempfile.TemporaryDirectory() as folder:
        home, events, log = Path(folder, "home"), Path(folder, "events"), Path(folder, "log")
        home.mkdir()
        events.touch()
        settings = {"plants": dataclasses.asdict(Plants(**plants)), "events": str(events)}
        # The server inherits only PATH, so that its shells see neither the user's secrets nor their start-up files.
        environment = {"PATH": os.environ["PATH"], "HOME": str(home), VARIABLE: json.dumps(settings)}
        environment |= NO_UPDATES_OR_TELEMETRY | variables
        with log.open("wb") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = subprocess.Popen(command, cwd=home, env=environment, start_new_session=True, **streams)

        def is_ready():
            return _listens(port) and (workers == 1 or events.read_text().count("workers_started") >= workers)

        try:
            wait_for(lambda: is_ready() or process.poll() is not None, timeout_s=150)
            assert process.poll() is None, f"{name} did not start:\n{log.read_text(errors='replace')[-4000:]}"
            yield RealServer(port, process, events)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
