"""Start the bundled server for a test, and wait for conditions instead of sleeping."""

import contextlib
import json
import ssl
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from dataclasses import dataclass

import psutil

COMMAND = [sys.executable, "-P", "-m", "envusers.server_fixture"]


@dataclass
class Server:
    url: str
    """As the server printed it, so with `/mcp` at the end for `--env mcp`."""
    process: subprocess.Popen

    @property
    def port(self):
        return urllib.parse.urlsplit(self.url).port

    def stats(self):
        handlers = [urllib.request.ProxyHandler({})]
        if self.url.startswith("https"):
            # The certificate is whichever one the test made for this server.
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
            handlers.append(urllib.request.HTTPSHandler(context=context))
        with urllib.request.build_opener(*handlers).open(urllib.parse.urljoin(self.url, "/stats"), timeout=30) as reply:
            return json.load(reply)


@contextlib.contextmanager
def serve(*args):
    """Run `envusers serve ARGS` on a free loopback port for the length of the block."""
    command = [*COMMAND, "--port", "0", "--exit-with-stdin", *map(str, args)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            line = process.stdout.readline()
            assert line.startswith("listening on "), f"the server did not start: {' '.join(command)}"
            yield Server(line.split()[-1], process)
        finally:
            process.stdin.close()
            try:
                process.wait(timeout=10)
            except subprocess.TimeoutExpired:
                process.kill()


def wait_for(condition, timeout_s=30.0):
    """Return the first true value of `condition()`, or fail the test after `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still {value!r} after {timeout_s} s: {condition}"
        time.sleep(0.03)
    return value


def alive(process):
    """Whether a `psutil.Process` has yet to exit. An orphan may stay a zombie for a while."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
