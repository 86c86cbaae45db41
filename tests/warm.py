"""Starts `envusers run` as a fork of a process that has loaded Locust already, which is half of what a short run costs.

A fork is in the state of `python -m envusers.harness.main` just before `main`: none of our harness is loaded yet.
"""

import atexit
import functools
import json
import os
import subprocess
import sys
import time


@functools.cache
def _template():
    environment = {**os.environ, "PYTHONUNBUFFERED": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    template = subprocess.Popen([sys.executable, "-P", __file__], env=environment, text=True, bufsize=1, **pipes)
    atexit.register(template.communicate)
    return template


def _ask(**request):
    print(json.dumps(request), file=_template().stdin)
    return json.loads(_template().stdout.readline())


class WarmRun:
    """As much of `subprocess.Popen` as the tests use. It has a session of its own, and its output goes to `log`."""

    def __init__(self, arguments, cwd, environment, log):
        self.args, self.returncode = ["envusers", "run", *arguments], None
        self.pid = _ask(arguments=arguments, cwd=str(cwd), environment=environment, log=str(log))

    def poll(self):
        if self.returncode is None:
            self.returncode = _ask(pid=self.pid)
        return self.returncode

    def wait(self, timeout_s=30):
        deadline = time.monotonic() + timeout_s
        while self.poll() is None:
            assert time.monotonic() < deadline, f"still running after {timeout_s} s: {self.args}"
            time.sleep(0.03)

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


def _answer_until_forked(fork, waitpid):
    """Returns only in a fork, with its request."""
    for request in map(json.loads, sys.stdin):
        if "pid" in request:
            ended, status = waitpid(request["pid"], os.WNOHANG)
            print(json.dumps(os.waitstatus_to_exitcode(status) if ended else None))
        elif not fork():
            return request
    sys.exit()


def _become(arguments, cwd, environment, log):
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    with open(os.devnull) as nothing, open(log, "wb") as output:
        print(os.getpid())
        for descriptor, file in enumerate((nothing, output, output)):
            os.dup2(file.fileno(), descriptor)
    sys.argv = ["locust", *locust_command(arguments)[4:]]


if __name__ == "__main__":
    unpatched = os.fork, os.waitpid

    from envusers.harness.main import main

    # isort: split
    from pydantic import BaseModel, Field  # noqa: F401

    from envusers.launch.command import locust_command

    _become(**_answer_until_forked(*unpatched))
    main()
