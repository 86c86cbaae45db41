import re

from running import ROOT

from envusers.core.findings import verdict_in_words
from envusers.core.warnings import WARNINGS, warning


def test_every_warning_has_a_paragraph_in_the_docs():
    assert sorted(re.findall(r"^### `(\w+)`$", (ROOT / "docs/verdicts.md").read_text(), re.M)) == sorted(WARNINGS)


def test_a_verdict_names_the_number_of_its_warnings():
    one = [warning("mostly_refused", "Most turns were refused.")]
    shown = [verdict_in_words("pass", one * count) for count in range(3)]
    assert shown == ["PASS", "PASS with 1 warning", "PASS with 2 warnings"]
