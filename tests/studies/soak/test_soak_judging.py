import itertools
import random

import pytest

from envusers.studies.soak.abandoned import describe_kept_calls, describe_silence
from envusers.studies.soak.drive import SoakData
from envusers.studies.soak.growth import fit_growth
from envusers.studies.soak.judge import judge
from envusers.studies.soak.latency import judge_latency
from envusers.studies.soak.leaks import (
    RESOURCES,
    Room,
    WaveStep,
    describe_leak,
    judge_admission,
    judge_resource,
    with_silence,
)
from envusers.studies.soak.options import SoakOptions

WAVE = ("normal", "close", "fin", "rst")
MB = 1_000_000


def soak(resource, change, waves=6, silent=None):
    """Steps of 20 episodes after two waves of warm-up. `change` gives what a wave and an ending leave behind."""
    steps = [(wave, ending, change(wave, ending)) for wave in range(-1, waves + 1) for ending in WAVE]
    steps += [(waves + 1, "silent", silent)] * (silent is not None)
    levels = itertools.pairwise(itertools.accumulate((step[2] for step in steps), initial=50 * MB))
    return [
        WaveStep(wave, ending, 20, 0, {resource: before}, {resource: after})
        for (wave, ending, _), (before, after) in zip(steps, levels, strict=True)
    ]


def test_the_interval_is_students():
    growth = fit_growth([(10, 90), (10, 100), (10, 110)])
    assert (growth.per_episode, growth.total) == (10, 300)
    assert (growth.low, growth.high) == pytest.approx((7.52, 12.48), abs=0.01)


@pytest.mark.parametrize("steps", [[], [(10, 5)], [(10, 5), (0, 0)]])
def test_one_wave_gives_no_fit(steps):
    assert fit_growth(steps) is None


@pytest.mark.parametrize(
    ("change", "status"),
    [
        pytest.param(lambda wave, _: 0, "steady", id="flat"),
        pytest.param(lambda wave, _: 9 * MB * (wave < 1), "steady", id="warm-up"),
        pytest.param(lambda wave, _: MB * (-1) ** wave, "steady", id="wobble"),
        pytest.param(lambda wave, _: 4096, "steady", id="below the floor"),
        pytest.param(lambda wave, _: 5 * MB * (wave == 4), "unclear", id="one jump"),
        pytest.param(lambda wave, _: MB // max(1, wave) ** 2, "unclear", id="tailing off"),
        pytest.param(lambda wave, _: 180_000 + 30_000 * (-1) ** wave, "leaks", id="9 kB an episode"),
    ],
)
def test_memory_leaks_only_if_it_keeps_growing(change, status):
    assert judge_resource("memory", soak("memory", change)).status == status


@pytest.mark.parametrize(("waves", "status"), [(6, "unclear"), (24, "leaks")])
def test_lumps_are_a_leak_only_when_they_keep_coming(waves, status):
    # What a healthy Agent World Model server took in each wave, in kB, before it levelled off.
    lumps = (1589, 1741, 123, 70, 1688, 217)
    assert (
        judge_resource("memory", soak("memory", lambda wave, _: 1000 * lumps[(wave - 1) % 6], waves)).status == status
    )


@pytest.mark.parametrize("leaking", [("rst",), ("fin", "rst"), ("normal",), WAVE])
def test_the_leaking_endings_are_named(leaking):
    trend = judge_resource("memory", soak("memory", lambda _, ending: 2 * MB * (ending in leaking)))
    assert (trend.endings, trend.per_episode) == (leaking, 100_000)


def test_growth_in_lumps_is_not_blamed_on_an_ending():
    trend = judge_resource("memory", soak("memory", lambda wave, ending: 4 * MB * (ending == WAVE[wave % 3])))
    assert (trend.status, trend.endings, trend.per_episode) == ("leaks", (), 50_000)


def test_an_ending_is_not_cleared_because_garbage_was_collected_in_its_steps():
    steps = soak("memory", lambda wave, ending: MB - 4 * MB * (ending == "close" and wave % 3 == 0), waves=12)
    trend = judge_resource("memory", steps)
    assert (trend.status, trend.endings) == ("leaks", ())


def test_slow_cleanup_after_one_ending_is_no_leak():
    steps = soak("threads", lambda _, ending: {"fin": 20, "rst": -20}.get(ending, 0))
    assert judge_resource("threads", steps).status == "steady"


@pytest.mark.parametrize(
    ("resource", "silent", "status"),
    [("slots", 20, "leaks"), ("descriptors", 1, "steady"), ("memory", 2 * MB, "unclear"), ("memory", MB, "steady")],
)
def test_the_one_silent_step_must_stand_out(resource, silent, status):
    *waves, last = soak(resource, lambda *_: 0, silent=silent)
    trend = with_silence(judge_resource(resource, waves), last, waves)
    assert (trend.status, trend.endings) == (status, ("silent",) * (status != "steady"))


@pytest.mark.parametrize(("cap", "is_exceeded"), [(64, True), (127, True), (128, False)])
def test_silent_sessions_are_set_against_the_users_own_batch(cap, is_exceeded):
    silence = {"sessions": 32, "waited_s": 60, "ended": False, "admitted": 32}
    sentences = describe_silence(silence, 32, 64, Room(cap, "the cap"))
    assert ("would exceed the cap" in sentences, "still admitted" in sentences) == (is_exceeded, not is_exceeded)


def test_what_is_not_measured_is_not_steady():
    assert (
        judge_resource("memory", [WaveStep(1, "normal", 20, 0, {"memory": None}, {"memory": None})]).status
        == "unmeasured"
    )


def test_slots_that_run_out_in_the_first_wave_are_a_leak():
    empty, full = {"slots": 0}, {"slots": 20}
    steps = [WaveStep(0, "normal", 20, 0, empty, empty), WaveStep(0, "rst", 20, 0, empty, full)]
    trend = judge_resource(
        "slots", [*steps, WaveStep(1, "normal", 0, 20, full, full), WaveStep(1, "rst", 0, 20, full, full)]
    )
    assert (trend.status, trend.endings, trend.per_episode) == ("leaks", ("rst",), 1)


@pytest.mark.parametrize(
    ("admitted", "at_end", "status", "endings"),
    [
        ((20, 20, 20, 20), 20, "steady", ()),
        ((20, 20, 20, 0), 0, "leaks", ("fin",)),
        ((20, 20, 20, 20), 5, "leaks", ("rst",)),
        ((20, 20, 12, 20), 20, "unclear", ()),
        ((1, 1, 1, 1), 1, "steady", ()),
        ((20, 20, 20, 20), None, "unmeasured", ()),
    ],
)
def test_slots_are_judged_by_admission_where_nothing_counts_them(admitted, at_end, status, endings):
    steps = [WaveStep(1, ending, count, 20 - count, {}, {}) for ending, count in zip(WAVE, admitted, strict=True)]
    trend = judge_admission(steps, at_end)
    assert (trend.status, trend.endings) == (status, endings)


@pytest.mark.parametrize(("room", "step"), [(1000, 201), (3, 1), (None, None)])
def test_the_step_that_runs_out_is_projected(room, step):
    steps = soak("slots", lambda _, ending: 20 * (ending == "rst"))
    leak = describe_leak(judge_resource("slots", steps), steps, 20, room and Room(room, "the limit"))
    assert (leak["per_step"], leak["runs_out_at_step"], leak["every_ending"]) == (5, step, False)


def timed_steps(turn_ms, reset_ms=lambda step: 50, steps=32):
    latencies = ({"turn": turn_ms(step), "reset": reset_ms(step)} for step in range(steps))
    unread = dict.fromkeys(RESOURCES)
    return [WaveStep(1 + i // 4, "normal", 20, 0, unread, unread, latency_ms=ms) for i, ms in enumerate(latencies)]


@pytest.mark.parametrize(
    ("turn_ms", "status"),
    [
        pytest.param(lambda step: 10, "steady", id="flat"),
        pytest.param(lambda step: 10 + 30 * (step > 12), "steady", id="one jump"),
        pytest.param(lambda step: 10 + 5 * min(step, 6), "steady", id="levels off"),
        pytest.param(lambda step: 0.2 + step / 100, "steady", id="less than a millisecond"),
        pytest.param(lambda step: 100 + step / 3, "unclear", id="a tenth slower"),
        pytest.param(lambda step: 10 + step + 2 * (-1) ** step, "leaks", id="slower with every episode"),
    ],
)
def test_latency_leaks_only_if_it_keeps_growing(turn_ms, status):
    assert judge_latency(timed_steps(turn_ms)).trend.status == status


def test_resets_that_get_slower_are_found_and_three_steps_show_nothing():
    found = judge_latency(timed_steps(lambda step: 10, lambda step: 50 + 2 * step))
    assert (found.operation, found.trend.status, found.trend.per_episode) == ("reset", "leaks", pytest.approx(0.1))
    assert judge_latency(timed_steps(lambda step: 10 * step, steps=3)).trend.status == "unmeasured"


def test_latency_that_rises_unevenly_is_no_proven_leak():
    # These are the resets of a server with no leak, while other work on its machine increased.
    measured_ms = (4.0, 16.2, 0.6, 3.3, 0.8, 10.5, 6.7, 9.2, 19.5, 14.9, 9.2, 25.2)
    steps = [WaveStep(1, "normal", 32, 0, {}, {}, latency_ms={"reset": each}) for each in measured_ms]
    assert judge_latency(steps).trend.status == "unclear"


@pytest.mark.parametrize("count", [4, 5, 8, 32])
def test_noisy_latency_is_no_leak(count):
    rng = random.Random(1)
    soaks = (timed_steps(lambda step: 10 * rng.lognormvariate(0, 0.3), steps=count) for _ in range(300))
    assert "leaks" not in {judge_latency(steps).trend.status for steps in soaks}


def test_a_server_that_only_gets_slower_has_its_own_headline():
    found = judge(SoakOptions(), SoakData(batch=20, waves=timed_steps(lambda step: 10 + step)))
    assert (found.headline, found.findings[0]["code"]) == ("The server gets slower", "leaks_latency")


@pytest.mark.parametrize(("late", "blamed"), [((), False), (("mid_call",), True), (("close", "mid_call"), False)])
def test_cancelled_calls_are_blamed_only_if_other_endings_are_cleaned_up_sooner(late, blamed):
    steps = [WaveStep(1, ending, 20, 0, {}, {}, 20 * (ending in late), 1.0) for ending in ("close", "mid_call")]
    assert bool(describe_kept_calls(steps)) == blamed
