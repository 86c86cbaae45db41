import pytest

from envusers.core.errors import SetupError
from envusers.core.secrets import secrets_in, without_credentials
from envusers.core.settings import Settings, parse_tool_weights
from envusers.core.text import as_label, one_line


def test_every_mistake_is_reported_at_once_by_its_flag():
    with pytest.raises(SetupError, match=r"--min-turns 'x'.*--shape 'ring'.*'pool'.*--client-timeout 'nan'"):
        Settings.from_options({"min_turns": "x", "shape": "ring", "client_timeout": "nan"})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"min_turns": 5, "max_turns": 2}, "--min-turns 5 is above --max-turns 2"),
        ({"think": "exponential:1", "think_max": 2}, "give one of them"),
        ({"ws_compression": True}, "--ws-engine websockets"),
        ({"action": "{}", "empty_args": True}, "--action already chooses every call"),
        ({"tool_weights": "a=many"}, "search=3"),
        ({"tool_weights": "a=0"}, "every weight is 0"),
        ({"source_addresses": "localhost"}, "IPv4 or IPv6"),
        ({"max_reply_size": "big"}, "512MB"),
    ],
)
def test_a_mistake_comes_with_its_remedy(options, words):
    with pytest.raises(SetupError, match=words):
        Settings.from_options(options)


def test_text_from_a_form_is_converted_and_blank_means_not_given():
    settings = Settings.from_options({"seed": "", "max_reply_size": "2MiB", "shape": "Pool", "threshold": "a<1, b<2"})
    assert (settings.seed, settings.max_reply_size, settings.shape) == (None, 2**21, "pool")
    assert settings.threshold == ["a<1", "b<2"]
    assert parse_tool_weights("a=3, b") == {"a": 3, "b": 1}


def test_a_servers_words_become_one_harmless_line():
    assert one_line("a\r\n\x1b[2Jb \ud800 key-123456", secrets=["key-123456"]) == "a [2Jb [secret]"
    assert 290 < len(one_line("x" * 10**6)) <= 300
    assert as_label("=SUM(A1)") == "'=SUM(A1)"


def test_secrets_are_found_by_their_key_and_taken_out_of_urls():
    assert list(secrets_in([{"llm_api_key": "k", "max_tokens": "9", "auth": {"password": "p"}}])) == ["k", "p"]
    assert without_credentials("http://me:pw@a:1/x?t=1,me:pw@b") == "http://a:1/x,b"
