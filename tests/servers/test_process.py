import os
import subprocess

import psutil
import pytest
from servers import alive, wait_for

from envusers.servers.process import SamplerProcess, pause_s


def test_the_first_sample_does_not_wait_for_the_interval(start):
    sampler = SamplerProcess([start("print(); input()").pid], interval_s=3600)
    samples = sampler.samples()
    assert next(samples).processes == 1
    sampler.close()
    sampler.close()
    assert list(samples) == []


def test_the_generator_is_not_counted():
    sampler = SamplerProcess([os.getpid()], interval_s=1, exclude_pid=os.getpid())
    assert next(sampler.samples()).processes is None
    sampler.close()


def test_the_sampler_is_not_counted_and_dies_with_its_owner(start):
    owner = start("""
        import os
        from envusers.servers.process import SamplerProcess
        sampler = SamplerProcess([os.getpid()], 3600)
        print(next(sampler.samples()).processes)
        input()
    """)
    assert owner.ready == "1"
    [sampler] = psutil.Process(owner.pid).children()
    owner.kill()
    wait_for(lambda: not alive(sampler))


def test_under_gevent_a_waiting_reader_blocks_nobody_and_can_be_closed(start):
    source = """
        from gevent import monkey; monkey.patch_all()
        import gevent, gevent.queue
        from envusers.servers.process import SamplerProcess
        sampler, seen = SamplerProcess([], 3600), gevent.queue.Queue()
        reader = gevent.spawn(lambda: [seen.put(sample) for sample in sampler.samples()])
        seen.get()
        sampler.close()
        print(len(reader.get()))
    """
    assert start(source, stderr=subprocess.STDOUT).ready == "1"


@pytest.mark.parametrize(("wall_s", "cpu_s", "expected_s"), [(0.1, 0.1, 0.9), (0.5, 0.5, 2.0), (3, 0.1, 0)])
def test_costly_samples_stretch_the_interval(wall_s, cpu_s, expected_s):
    assert pause_s(1, wall_s, cpu_s) == pytest.approx(expected_s)
