"""A soak on a modelled heap, with no process: growth is a leak only if it outlasts the caches."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from fake_runs import fake_context, summary_of

from envusers.protocols.descriptor import Traits
from envusers.servers.sample import TreeSample
from envusers.studies.base import play
from envusers.studies.context import Context
from envusers.studies.soak import drive, readings
from envusers.studies.soak.options import SoakOptions
from envusers.studies.soak.study import STUDY

KB, MB = 1000, 1_000_000
ABORTED = ("close", "fin", "rst", "mid_call")


class Heap:
    """Its size is the most that was ever in use. `keeps` gives the bytes that an episode leaves, and for how long."""

    def __init__(self, keeps, session=0, garbage=0, step_s=0):
        self.garbage, self.step_s = garbage, step_s
        self.keeps, self.session, self.now, self.kept, self.size, self.episodes = keeps, session, 0.0, [], 0, 0

    def sleep(self, seconds):
        self.now += seconds

    def script(self, run):
        endings, users = run.spec.probe.plan, run.spec.users
        for step in range(run.spec.settings.rl_steps + 1):
            run.waiting_before = step + 1
            yield
            if run.stopped or step == run.spec.settings.rl_steps:
                return summary_of(run.spec)
            self.sleep(self.step_s)
            self.kept = [each for each in self.kept if each[1] > self.now]
            in_use = sum(size for size, _ in self.kept)
            size, life_s = self.keeps(endings[step % len(endings)], self.episodes)
            self.kept.append((size * users, self.now + life_s))
            self.size, self.episodes = max(self.size, in_use + users * max(size, self.session)), self.episodes + users
            run.episodes += [{"outcome": "ok"}] * users

    def sample(self, fresh):
        return TreeSample(
            rss_bytes=50 * MB + self.size + self.garbage * (self.episodes % 530), system_available_bytes=2000 * MB
        )


@pytest.fixture
def soak(tmp_path, monkeypatch):
    def soak(heap, *, sample=None, replaced=list, play_soak=drive.drive, **options):
        def monotonic():
            heap.sleep(0.01)
            return heap.now

        for module in (drive, readings):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=monotonic, sleep=heap.sleep))
        monkeypatch.setattr(Context, "traits", Traits())
        server = {"sample": sample or heap.sample, "sessions": lambda: (0, None), "memory_is_short": bool}
        server |= {"sources": SimpleNamespace(interval_s=0), "unwatched": "it is far away", "replaced": replaced}
        context = fake_context(tmp_path, heap.script, **server)
        return play(
            replace(STUDY, drive=play_soak), SoakOptions(endings=["normal", *ABORTED], **options), context, STUDY.data()
        )

    return soak


def codes(summary):
    return [(each["code"], each["severity"]) for each in summary["findings"]]


@pytest.mark.parametrize(
    "keeps",
    [
        pytest.param(lambda ending, served: (20 * KB, 40), id="a cache of 40 s"),
        pytest.param(lambda ending, served: (500 * KB, 60), id="a large cache of 60 s"),
        pytest.param(lambda ending, served: (10 * KB * (served < 2500), 1e9), id="a warm-up"),
    ],
)
def test_growth_that_levels_off_is_no_leak(soak, keeps):
    summary = soak(Heap(keeps))
    assert (summary["verdict"], codes(summary)) == ("pass", [])
    assert "The server's memory grew at first, and then levelled off." in summary["answer"]


def test_without_confirmation_a_cache_is_taken_for_a_leak(soak):
    assert codes(soak(Heap(lambda ending, served: (20 * KB, 40)), cache_life=0)) == [("leaks_memory", "fail")]


@pytest.mark.parametrize(("steps", "severity"), [({}, "fail"), ({"training_steps": 2000}, "warning")])
def test_a_small_leak_is_found_and_set_against_the_training(soak, steps, severity):
    summary = soak(Heap(lambda ending, served: (10 * KB, 1e9)), **steps)
    (leak,) = summary["leaks"]
    assert (codes(summary), leak["per_episode"], leak["every_ending"]) == ([("leaks_memory", severity)], 10 * KB, True)
    assert leak["runs_out_at_step"] == 6251 and summary["steps"][-1]["began_s"] > 65


@pytest.mark.parametrize(("size", "expected"), [(10 * KB, [("leaks_memory", "fail")]), (0, [])])
@pytest.mark.parametrize("users", [12, 14, 20, 32])
def test_a_small_leak_is_told_from_the_swings_of_a_garbage_collector(soak, size, expected, users):
    summary = soak(Heap(lambda ending, served: (size, 1e9), garbage=8 * KB), users=users)
    assert codes(summary) == expected


def test_the_endings_that_leak_are_named_although_they_fill_the_heap_that_others_freed(soak):
    heap = Heap(lambda ending, served: (420 * KB * (ending in ABORTED), 1e9), session=420 * KB)
    (leak,) = soak(heap, waves=3)["leaks"]
    assert (leak["endings"], leak["per_episode"]) == (list(ABORTED), 420 * KB)
    assert heap.size < 400 * MB


def in_a_hurry(context, options, data):
    soak = drive.Soak(context, options, data)
    soak.play_waves(within_s=30)
    soak.confirm_growth(options.cache_life, within_s=60)


@pytest.mark.parametrize(("life_s", "code"), [(1e9, "leaks_memory"), (82, "leak_unconfirmed")])
def test_slow_episodes_confirm_a_leak_with_one_ending_but_never_clear_it(soak, life_s, code):
    summary = soak(Heap(lambda ending, served: (200 * KB, life_s), step_s=3), play_soak=in_a_hurry, waves=4)
    assert summary["findings"][0]["code"] == code
    assert {step["ending"] for step in summary["steps"] if step["wave"] > 2} == {"normal"}
    assert [leak["every_ending"] for leak in summary["leaks"]] == [True] * (code == "leaks_memory")


def test_waves_go_on_past_their_time_while_too_few_episodes_were_played(soak):
    def hurried(context, options, data):
        drive.Soak(context, options, data).play_waves(within_s=0, most_s=1000)

    summary = soak(Heap(lambda ending, served: (0, 0)), play_soak=hurried, users=1)
    assert (codes(summary), summary["steps"][-1]["wave"]) == ([], 4)


def test_readings_that_stop_are_no_pass(soak):
    heap = Heap(lambda ending, served: (0, 0))
    summary = soak(heap, sample=lambda fresh: heap.sample(fresh) if heap.episodes < 1200 else None)
    assert (summary["verdict"], codes(summary)) == ("invalid", [("memory_unread", "invalid")])
    assert "it is far away" in summary["reasons"][0]


def test_a_restart_between_two_waves_ends_the_soak(soak):
    heap = Heap(lambda ending, served: (0, 0))
    summary = soak(heap, replaced=lambda: ["the server"] * (heap.episodes > 700))
    assert (summary["verdict"], summary["findings"][0]["code"], heap.episodes) == ("fail", "server_restarted", 800)
