import pytest

from envusers.analysis.stalls import Silences, stall_limit_s
from envusers.core.histogram import Histogram
from envusers.core.tally import CallTally


@pytest.mark.parametrize(
    ("latencies_ms", "limit_s"),
    [([], 5), ([10] * 99, 2), ([500], 5), ([4000] * 50, 12), ([10] * 95 + [60_000] * 5, 30), ([100_000] * 5, 200)],
)
def test_neither_an_earlier_stall_nor_slow_tools_excuse_a_long_wait(latencies_ms, limit_s):
    assert stall_limit_s(Histogram(latencies_ms)) == pytest.approx(limit_s, rel=0.01)


def codes_after(seconds, *, mute, usual_ms=10):
    """Each second has whether a turn was answered, and the calls in flight."""
    silences, hosts, since = Silences(), {"h": {"step": CallTally(Histogram([usual_ms] * 50))}}, 0
    for now, (answered, in_flight) in enumerate(seconds):
        since = now if answered else since
        row = {"t_s": now, "in_flight": in_flight, "longest_wait_s": {"step": now - since} if in_flight else {}}
        for silence in silences.add(row, hosts, {("h", "step"): now} if answered else {}, []):
            silence.is_mute = mute
    return [each["code"] for each in silences.findings()]


WELL, STUCK = [(True, 1)] * 3, [(False, 4)]


def test_a_mute_server_is_frozen_if_it_stays_so_and_paused_if_it_comes_back():
    assert codes_after(WELL + STUCK * 10, mute=True) == ["server_frozen"]
    assert codes_after(WELL + STUCK * 10 + WELL, mute=True) == ["server_paused"]


def test_a_short_silence_slow_blocking_calls_and_idle_time_are_no_freeze():
    assert codes_after(WELL + STUCK * 3, mute=True) == []
    assert codes_after(WELL + STUCK * 30, mute=True, usual_ms=20_000) == []
    assert codes_after([(True, 0)] + [(False, 0)] * 100, mute=True) == []


def test_a_server_that_answers_http_is_frozen_only_if_many_new_turns_hang():
    assert codes_after(WELL + [(False, min(n, 16)) for n in range(1, 40)], mute=False) == ["server_frozen"]
    assert codes_after([(True, 15)] + [(False, 16)] * 100, mute=False) == []
