import os

import psutil
import pytest

from envusers.core.server_figures import SERVER_FIGURES
from envusers.servers import tree
from envusers.servers.sample import TreeSample, combine
from envusers.servers.tree import TreeSampler

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="needs fork, PSS and descriptor limits")

MIB = 2**20
FAMILY = """
    import os, resource, signal, sys, threading
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
    shared = b"x" * (40 << 20)
    for _ in range(int(sys.argv[1])):
        os.fork() or signal.pause()
    os.waitid(os.P_PID, os.fork() or os._exit(0), os.WEXITED | os.WNOWAIT)
    threading.Thread(target=signal.pause).start()
    print("ready")
    input()
"""
BURNER = """
    import os, signal, sys, time
    if sys.argv[1] == "ignore":
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    print("ready")
    while input():
        if not os.fork():
            while time.process_time() < 0.3:
                pass
            print("burnt")
            input()
            os._exit(0)
        try:
            os.wait()
        except ChildProcessError:
            pass
        print("gone")
"""


def tell(process):
    process.stdin.write("go\n")
    return process.stdout.readline()


def test_a_known_tree_is_measured(start):
    sample = TreeSampler([start(FAMILY, 2).pid]).sample()
    assert (sample.processes, sample.children, sample.zombies, sample.threads) == (4, 3, 1, 4)
    assert (sample.descriptors, sample.descriptors_used_ratio) == (9, 0.03)
    assert 120 * MIB < sample.rss_bytes < 180 * MIB
    assert 40 * MIB < sample.pss_bytes < 65 * MIB
    assert sample.cpu_percent is sample.busiest_cpu_percent is sample.system_cpu_percent is None


def test_a_root_below_another_counts_once(start):
    root = psutil.Process(start(FAMILY, 1).pid)
    worker = next(child for child in root.children() if child.status() != psutil.STATUS_ZOMBIE)
    sample = TreeSampler([root.pid, worker.pid, root.pid]).sample()
    assert (sample.processes, sample.children) == (3, 1)
    assert TreeSampler([root.pid], exclude_pid=worker.pid).sample().processes == 2


@pytest.mark.parametrize("sigchld", ["reap", "ignore"])
def test_an_exited_childs_cpu_time_counts_once(start, sigchld):
    root = start(BURNER, sigchld)
    sampler = TreeSampler([root.pid])
    before = sampler.sample()
    tell(root)
    during = sampler.sample()
    tell(root)
    assert during.cpu_percent >= during.busiest_cpu_percent > 0
    assert sampler.sample().cpu_s - before.cpu_s == pytest.approx(0.3, abs=0.1)


def test_a_child_that_was_never_seen_counts_too(start):
    root = start(BURNER, "reap")
    sampler = TreeSampler([root.pid])
    before = sampler.sample()
    tell(root)
    tell(root)
    assert sampler.sample().cpu_s - before.cpu_s == pytest.approx(0.3, abs=0.1)


def test_a_dead_tree_has_no_figures_rather_than_zeros(start):
    root = start("print(); input()")
    sampler = TreeSampler([root.pid])
    root.kill()
    os.waitid(os.P_PID, root.pid, os.WEXITED | os.WNOWAIT)
    as_zombie = sampler.sample()
    root.wait()
    for sample in (as_zombie, sampler.sample(), TreeSampler([root.pid]).sample()):
        assert sample.rss_bytes is sample.children is sample.cpu_s is None
        assert sample.system_available_bytes > 0


def test_children_that_come_and_go_leave_no_gaps(start):
    sampler = TreeSampler([start("import os\nprint()\nwhile True: os.waitpid(os.fork() or os._exit(0), 0)").pid])
    samples = [sampler.sample() for _ in range(30)]
    assert all(sample.rss_bytes and sample.pss_bytes and sample.descriptors for sample in samples)


def test_denied_figures_are_missing_and_the_rest_remain(start, monkeypatch):
    def deny(process):
        raise psutil.AccessDenied(process.pid)

    monkeypatch.setattr(psutil.Process, "memory_full_info", deny)
    monkeypatch.setattr(psutil.Process, "num_fds", deny)
    sample = TreeSampler([start(FAMILY, 1).pid]).sample()
    assert sample.pss_bytes is sample.descriptors is sample.descriptors_used_ratio is None
    assert sample.rss_bytes > 0


def test_a_large_trees_pss_is_read_in_turns(start, monkeypatch):
    root = start(FAMILY, 11)
    exact = TreeSampler([root.pid]).sample().pss_bytes
    read, real = [], psutil.Process.memory_full_info
    monkeypatch.setattr(psutil.Process, "memory_full_info", lambda process: read.append(process.pid) or real(process))
    monkeypatch.setattr(tree, "EXACT_PSS_PROCESSES", 4)
    monkeypatch.setattr(tree, "PSS_BUDGET_S", 0)
    sampler = TreeSampler([root.pid])
    estimates = [sampler.sample().pss_bytes for _ in range(4)]
    assert (len(read), len(set(read))) == (16, 12)
    assert estimates == pytest.approx([exact] * 4, rel=0.2)


def test_replicas_add_up_but_shares_take_the_highest():
    first = TreeSample(rss_bytes=1, pss_bytes=1, cpu_percent=50, busiest_cpu_percent=40, system_cpu_percent=10)
    second = TreeSample(rss_bytes=2, cpu_percent=70, busiest_cpu_percent=30, system_cpu_percent=20)
    total = TreeSample(rss_bytes=3, cpu_percent=120, busiest_cpu_percent=40, system_cpu_percent=20)
    assert combine([first, second]) == total
    assert combine([]) == TreeSample()


def test_a_proxy_that_was_found_by_its_port_is_named_and_not_measured(start):
    proxy = start("open('/proc/self/comm', 'w').write('nginx'); print(); input()")
    found, given = (TreeSampler([proxy.pid], found_by_port=by_port).sample() for by_port in (True, False))
    assert found.watched == given.watched == ({"name": "nginx", "pid": proxy.pid, "proxy": True},)
    assert found.rss_bytes is None and given.rss_bytes > 0


def test_a_zombie_counts_as_unreaped_only_once_it_has_stayed(start, monkeypatch):
    sampler = TreeSampler([start(FAMILY, 1).pid])
    first = sampler.sample()
    monkeypatch.setattr(tree, "UNREAPED_AFTER_S", 1e-9)
    assert (first.zombies, first.unreaped, sampler.sample().unreaped) == (1, 0, 1)


def test_a_sample_has_every_declared_figure_but_the_servers_own_counts():
    assert {figure.key for figure in SERVER_FIGURES} == {*TreeSample().figures(), "sessions", "queue_depth"}
