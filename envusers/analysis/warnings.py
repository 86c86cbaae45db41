"""The warnings that follow from a run's summary."""

from collections.abc import Iterator

from envusers.core.results import Summary
from envusers.core.settings import Settings
from envusers.core.warnings import RunWarning, warning


def find_warnings(summary: Summary, settings: Settings) -> Iterator[RunWarning]:
    if (refused := summary["rates"]["agent_error_ratio"] or 0) > 0.5 and not settings.empty_args:
        yield warning(
            "mostly_refused",
            f"The server refused {refused:.0%} of the turns as the agent's errors, and a refusal costs it little work. "
            "Give calls that it accepts with --action or --replay.",
        )
