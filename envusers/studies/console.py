"""The lines with which a study ends."""

from collections.abc import Iterator

from envusers.core.findings import outcome_in_words
from envusers.runs.layout import wrapped
from envusers.runs.wording import describe_finding
from envusers.studies.files import StudySummary


def answer_lines(summary: StudySummary) -> Iterator[str]:
    if summary["bundled_server"]:
        yield "This answer is about the bundled demo server. Use --host to test your own."
    verdict = "" if summary["verdict"] == "info" else f" ({outcome_in_words(summary)})"
    yield f"{summary['headline']}{verdict}."
    messages = {each["message"] for each in summary["findings"]}
    untested = [f"Not tested: {' '.join(summary['not_tested'])}"] if summary["not_tested"] else []
    for sentence in (*map(describe_finding, summary["findings"]), *untested, *summary["answer"]):
        if sentence not in messages:
            # A command is not broken, so that it can be copied.
            yield f"  {sentence}" if sentence.startswith("Try next: ") else wrapped(sentence, "  ", "    ")
