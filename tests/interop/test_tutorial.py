"""The tutorial's commands run as they are written, from an installed wheel and outside the checkout.

Only the port is changed. The wheel's dependencies are those of the test's own environment.
"""

import os
import re
import signal
import subprocess
import sys

import pytest
from built_wheel import build_wheel
from running import ROOT, free_port


@pytest.mark.timeout(600)
def test_the_tutorial_ends_with_a_go(cli, tmp_path_factory):
    build = tmp_path_factory.mktemp("build")
    install = ["install", "--quiet", "--no-index", "--no-deps", "--target", build / "site", build_wheel(build)]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    env = {"PYTHONPATH": str(build / "site"), "PATH": f"{build / 'site/bin'}{os.pathsep}{os.environ['PATH']}"}
    where = cli.spawn(sys.executable, "-c", "import envusers.locustfiles as it; print(it.__file__)", env=env).wait()
    assert where.output.startswith(str(build))

    page = (ROOT / "docs/tutorial.md").read_text().replace("8000", str(free_port()))
    server = last = None
    for language, block in re.findall(r"^```(sh|text)\n(.*?)^```", page, re.S | re.M):
        if language == "text":
            for line in block.splitlines():
                assert re.search(".*".join(map(re.escape, line.split("..."))), " ".join(last.output.split())), line
        elif block.startswith("envusers serve"):
            if server is not None:
                server.send_to_group(signal.SIGINT)
                server.wait()
            server = cli.spawn("bash", "-c", block, env=env)
            server.wait_for_output("listening on")
        else:
            last = cli.spawn("bash", "-c", block, env=env).wait(300)
            assert last.code == int((re.findall(r"# exits with (\d)", block) or [0])[0]), block
    assert "preflight" in last.process.args[-1]
