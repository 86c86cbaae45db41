from argparse import Namespace

import pytest

from envusers.core.errors import SetupError
from envusers.harness.master.empty_options import refuse_empty


@pytest.mark.parametrize(
    "given",
    [
        {"host": " "},
        {"hosts": ","},
        {"threshold": ["a<1", ""]},
        {"reset_data": ""},
        {"env": ""},
        {"server_command": ""},
    ],
)
def test_an_empty_option_is_refused(given):
    with pytest.raises(SetupError, match="is empty"):
        refuse_empty(Namespace(**given), [])


def test_a_class_with_an_empty_host_is_refused_unless_an_option_gives_one():
    agent = type("Agent", (), {"host": ""})
    refuse_empty(Namespace(hosts="a,b"), [agent])
    with pytest.raises(SetupError, match=r"Agent\.host is empty"):
        refuse_empty(Namespace(hosts=None), [agent])
