"""Latency under packet loss and with small socket buffers, each in a network namespace of its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from running import FAST, find_tool, turns

BUSY_WHILE_THE_REPLY_ARRIVES = """
    import gevent
    from gevent.monkey import get_original

    from envusers import OpenEnvUser, task

    class Agent(OpenEnvUser):
        @task
        def act(self):
            gevent.spawn(get_original("time", "sleep"), 0.6)
            self.env.act()
"""


@pytest.fixture(scope="module")
def namespace():
    find_tool("ip")
    command = (find_tool("unshare"), "--map-root-user", "--net")
    if subprocess.run([*command, "test", "-w", "/dev/net/tun"], check=False).returncode:
        pytest.skip("this user may not make network namespaces with TUN devices")
    return command


def test_the_wait_for_a_lost_packet_is_latency_even_in_a_busy_generator(namespace):
    script = Path(__file__).with_name("lossy_network.py")
    output = subprocess.check_output([*namespace, sys.executable, script], env={"no_proxy": "*", "PATH": ip_folder()})
    (idle_ms, _), (busy_ms, delay_ms) = json.loads(output)
    assert idle_ms >= 195
    assert 195 <= busy_ms < delay_ms


def ip_folder():
    return str(Path(find_tool("ip")).parent)


@pytest.mark.parametrize(("largest_buffer", "fits"), [(2**25, True), (2**20, False)])
def test_a_large_reply_is_timed_truly_or_else_marked_as_an_upper_bound(cli, namespace, largest_buffer, fits):
    prepare = f'ip link set lo up && echo 4096 131072 {largest_buffer} > /proc/sys/net/ipv4/tcp_rmem && exec "$@"'
    options = (*FAST, *turns(3), "--fixture", "--reply-size 8MB", "--threshold", "tool_call.p50<500ms")
    locustfile = cli.write("busy.py", BUSY_WHILE_THE_REPLY_ARRIVES)
    run = cli.start(locustfile, *options, prefix=(*namespace, "sh", "-c", prepare, "sh")).wait()
    summary = run.summary
    found = (run.code, summary["ops"]["tool_call"]["held_back"], [warning["code"] for warning in summary["warnings"]])
    assert found == ((0, 0, []) if fits else (3, 3, ["latency_upper_bound"]))
