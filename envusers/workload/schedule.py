"""Which of the four shapes the options ask for, and with what limits."""

from collections.abc import Mapping
from dataclasses import dataclass

from envusers.core.errors import SetupError
from envusers.core.options import flag
from envusers.core.settings import Settings, Shape
from envusers.core.text import counted

_STEPPED: tuple[Shape, ...] = ("batch", "oversample", "lockstep")
_SHAPES_OF_OPTION: dict[str, tuple[Shape, ...]] = {
    "keep": ("oversample",),
    "abort_style": ("oversample",),
    "episodes": ("pool",),
    "arrival_rate": ("pool",),
    "rl_steps": _STEPPED,
    "train_time": _STEPPED,
    "hold": _STEPPED,
}


@dataclass(frozen=True)
class Schedule:
    shape: Shape
    steps: int | None = None
    """None in a pool, and for steps that repeat until the run is stopped."""
    train_time_s: float = 0.0
    group_size: int = 1
    hold: bool = False
    keep: int | None = None
    episodes: int | None = None
    arrival_rate: float | None = None
    reset_concurrency: int = 0
    seed: int = 0
    only: tuple[int, ...] = ()
    """The indexes of --only-episode. If there are any, just these episodes are played."""

    def check_size(self, episodes: int) -> None:
        """Raises SetupError unless a step of this many episodes fits this schedule."""
        if self.shape == "pool":
            return
        if episodes < 1:
            raise SetupError("an RL step needs at least one user: give -u N")
        if self.keep is not None and self.keep > episodes:
            raise SetupError(
                f"--keep {self.keep} is more than the {episodes} episodes of a step: raise -u or keep fewer"
            )
        if episodes % self.group_size:
            whole = episodes + -episodes % self.group_size
            raise SetupError(f"{episodes} episodes do not make whole groups of {self.group_size}: start {whole}")

    def short_groups(self, episodes_by_class: Mapping[str, int]) -> list[str]:
        """A note for each class that cannot fill its last group, since no group spans two classes."""
        return [
            f"{name} plays {counted(count, 'episode')} a step, so its last group has {count % self.group_size} and not "
            f"{self.group_size}. For whole groups, give each class a fixed_count."
            for name, count in episodes_by_class.items()
            if self.shape != "pool" and count % self.group_size
        ]

    def describe(self, episodes: int) -> str:
        if self.only:
            return f"only episode {self.only[0]}" if len(self.only) == 1 else f"{len(self.only):,} episodes, one by one"
        if self.shape == "pool":
            parts = [f"a pool of {counted(episodes, 'session')}"]
            if self.episodes:
                parts.append(f"{counted(self.episodes, 'episode')} in all")
            if self.arrival_rate:
                parts.append(f"{self.arrival_rate:g} arrivals a second")
        else:
            steps = counted(self.steps, "RL step") if self.steps else "RL steps"
            parts = [f"{steps} of {counted(episodes, 'episode')} ({self.shape})"]
            if self.keep:
                parts.append(f"keeping the first {self.keep:,}")
            if self.hold:
                parts.append("held until all are admitted")
            if self.train_time_s:
                parts.append(f"{self.train_time_s:g} s apart")
        if self.group_size > 1:
            parts.append(f"in groups of {self.group_size}")
        if self.reset_concurrency and self.shape != "lockstep":
            parts.append(f"at most {counted(self.reset_concurrency, 'reset')} at once")
        return ", ".join(parts)


def choose_schedule(settings: Settings, *, seed: int, timed: bool, steered: bool) -> Schedule:
    """The schedule for `settings`. Raises SetupError when options belong to different shapes.

    `timed` says that the run has a time limit. `steered` says that a person or a program sets the user count.
    """
    if only := tuple(settings.only_episode):
        return Schedule("pool", group_size=settings.group_size, episodes=len(only), seed=seed, only=only)
    given = [name for name in _SHAPES_OF_OPTION if getattr(settings, name) != Settings.model_fields[name].default]
    open_ended = timed or settings.stop_after_turns is not None
    shape = settings.shape or (
        _SHAPES_OF_OPTION[given[0]][0] if given else "pool" if open_ended or steered else "batch"
    )
    if misfits := [flag(name) for name in given if shape not in _SHAPES_OF_OPTION[name]]:
        cause = f"--shape {shape}" if settings.shape else f"{flag(given[0])}, which runs the {shape} shape"
        raise SetupError(f"{' and '.join(misfits)} cannot go with {cause}: drop one or the other")
    if shape == "oversample" and settings.keep is None:
        raise SetupError("oversampling needs --keep K, the number of episodes to keep of the -u started")
    return Schedule(
        shape=shape,
        steps=None if shape == "pool" else settings.rl_steps or (None if open_ended else 1),
        train_time_s=settings.train_time,
        group_size=settings.group_size,
        hold=settings.hold,
        keep=settings.keep,
        episodes=settings.episodes,
        arrival_rate=settings.arrival_rate,
        reset_concurrency=1 if shape == "lockstep" else settings.reset_concurrency,
        seed=seed,
    )
