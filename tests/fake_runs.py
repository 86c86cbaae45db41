"""Plays a study without any process: a function stands for each run, and a plain object for the server."""

from types import SimpleNamespace

from envusers.analysis.episode_totals import EpisodeTotals
from envusers.analysis.measurements import Measurements
from envusers.analysis.summary import summarise
from envusers.analysis.thresholds import parse_thresholds
from envusers.core.errors import SetupError
from envusers.core.settings import Settings
from envusers.inputs.option_files import read_files
from envusers.launch.handle import PlayedRun
from envusers.launch.spec import RunSpec, UserClass
from envusers.protocols.registry import DEFAULT
from envusers.studies.context import Context

USER = UserClass("Agent", "openenv", None, most_turns=20, fixture=None, think_mean_s=10, think_long_s=19)


def spec_of(**options):
    """The spec of a user who has given these options."""
    settings = Settings.from_options(options)
    return RunSpec(settings=settings, files=read_files(settings), given=frozenset(options)).changed(**options)


def summary_of(spec, episodes=(), calls=(), **measured):
    """A real summary of these records. Each of `calls` is an operation with its `CallTally`."""
    measurements = Measurements(EpisodeTotals(spec.settings.group_size), started=len(episodes), **measured)
    measurements.totals.add(list(episodes))
    for op, tally in calls:
        measurements.tally.add_calls(op, None, "http://fake", tally)
    return summarise(measurements, spec.settings, parse_thresholds(spec.settings.threshold))


class FakeRun:
    """A `RunHandle`. Its script is a generator function that takes this, fills its lists, and returns the summary.

    The script goes on to its next `yield` with each poll, except while it has set `waiting_before`.
    """

    def __init__(self, script, spec, directory):
        self.spec, self.directory, self.episodes, self.rows = spec, directory, [], []
        self.waiting_before, self.stopped, self.summary = None, False, None
        self._steps = script(self)

    def poll(self, timeout_s=0):
        try:
            if self.waiting_before is None and self._steps:
                next(self._steps)
        except StopIteration as end:
            self._steps, self.summary = None, end.value
        return self._steps is not None

    def release(self):
        self.waiting_before = None

    def stop(self):
        self.stopped, self.waiting_before = self.stopped or self._steps is not None, None

    def join(self):
        while self.poll():
            self.release()

    def wait(self):
        self.join()
        if self.summary is None:
            raise SetupError("the script gave no summary")
        return PlayedRun(self.directory, self.summary, self.episodes, self.rows, self.stopped)


def fake_context(directory, script, spec=None, *, classes=(USER,), limit_s=None, say=print, **of_server):
    """`of_server` adds to the attributes of the fake `Server`, or replaces them."""
    player = SimpleNamespace(
        user_classes=lambda spec: list(classes), start=lambda spec, folder, **_: FakeRun(script, spec, folder)
    )
    context = Context(spec or spec_of(), player, say, limit_s)
    context.directory = context.whole.directory = directory
    context.targets = [SimpleNamespace(name="http://fake", facts={}, settings=context.spec.settings)]
    usual = {"protocol": DEFAULT, "is_bundled": False, "is_owned": False, "refusing": list, "replaced": list}
    context.server = SimpleNamespace(**usual | {"inspect": lambda client: context.targets} | of_server)
    return context
