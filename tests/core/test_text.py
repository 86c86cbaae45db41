import pytest
from hypothesis import given
from hypothesis import strategies as st

from envusers.core.text import one_line

FRAME = '  File "env.py", line 1, in step\n'


@pytest.mark.parametrize("frames", [12, 5000])
@pytest.mark.parametrize("convert", [str, str.encode])
def test_a_long_traceback_keeps_its_start_and_its_last_line(frames, convert):
    line = one_line(convert(f"Traceback:\n{FRAME * frames}KeyError: 'cart' of hush\n"), secrets=["hush"])
    assert line.startswith("Traceback: File")
    assert line.endswith(" ... KeyError: 'cart' of [secret]")


def test_a_long_last_line_keeps_the_name_of_the_exception():
    assert " ... ValueError: xxx" in one_line(FRAME * 12 + "ValueError: " + "x" * 1000)


@given(st.text("ab \n\x1b", max_size=200), st.integers(30, 60))
def test_the_line_is_printable_and_within_its_limit(text, limit):
    line = one_line(text, limit)
    assert len(line) <= limit and line.isprintable()
