"""The warnings that follow from a run's summary."""

from collections.abc import Iterator

from envusers.analysis.replay import replay_warnings, unexpected_refusal_ratio
from envusers.core.results import Summary
from envusers.core.settings import Settings
from envusers.core.warnings import RunWarning, warning


def find_warnings(summary: Summary, settings: Settings) -> Iterator[RunWarning]:
    yield from replay_warnings(summary.get("replay"))
    if (refused := unexpected_refusal_ratio(summary)) > 0.5 and not settings.empty_args:
        yield warning(
            "mostly_refused",
            f"The server refused {refused:.0%} of the turns as the agent's errors, and a refusal costs it little work. "
            + (
                "The log shows no refusal of these calls, so check that the server and the tasks are those of the log."
                if settings.replay
                else "Give calls that it accepts with --action or --replay."
            ),
        )
