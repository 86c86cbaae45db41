import subprocess

import psutil
import pytest
from servers import alive, wait_for

from envusers.servers.forked import pause_s


def test_the_fork_holds_no_socket_of_its_owner_blocks_no_greenlet_and_dies_with_the_owner(start):
    source = """
        from gevent import monkey; monkey.patch_all()
        import gevent, os, socket
        from envusers.servers.forked import ForkedSampler
        from envusers.servers.local import LocalReplica, LocalSampler

        ours, other = socket.socketpair()
        sampler = LocalSampler([LocalReplica("parent", [os.getppid()])], os.getpid())
        ForkedSampler(sampler.sample).close()
        fork, ticks = ForkedSampler(lambda: (monkey.get_original("time", "sleep")(0.05), sampler.sample())[1]), []
        gevent.spawn(ticks.append, 1)
        [(name, *_)] = fork.sample().replicas
        ours.close()
        print(name, ticks, other.recv(1))
        input()
    """
    owner = start(source, stderr=subprocess.STDOUT)
    assert owner.ready == "parent [1] b''"
    [fork] = psutil.Process(owner.pid).children()
    owner.kill()
    wait_for(lambda: not alive(fork))


@pytest.mark.parametrize(("wall_s", "cpu_s", "expected_s"), [(0.1, 0.1, 0.9), (0.5, 0.5, 2.0), (3, 0.1, 0)])
def test_costly_samples_stretch_the_interval(wall_s, cpu_s, expected_s):
    assert pause_s(1, wall_s, cpu_s) == pytest.approx(expected_s)
