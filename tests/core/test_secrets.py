import json
from urllib.parse import quote_plus

import pytest

from envusers.core.errors import SetupError
from envusers.core.secrets import hide, secrets_in, worth_hiding
from envusers.inputs.datafiles import read_rows

KEY = "abc-test-123456"


@pytest.mark.parametrize(
    "name", ["api-key", "X-Api-Key", "apiKey", "API key", "OPENAI_KEY", "Proxy-Authorization", "Cookie", "hf_token"]
)
def test_a_secret_is_found_however_its_name_is_written(name):
    assert list(secrets_in([{"scenario": "shop", "headers": {name: KEY}}])) == [KEY]


def test_a_secret_is_found_in_a_list_as_a_number_and_by_its_form():
    by_form = ["sk-" + "a1" * 12, "Bearer " + "b" * 20, "postgres://me:pw@db/shop"]
    data = {"api_keys": [KEY], "credentials": {"pin": 12345678}, "notes": by_form}
    assert list(secrets_in(data)) == [KEY, "12345678", *by_form]


@pytest.mark.parametrize("escape", [str, repr, json.dumps, quote_plus])
def test_a_secret_is_hidden_when_a_server_quotes_it_with_escapes(escape):
    secret = 'p\u00e4"ss\\word/123'
    assert hide(escape(secret), worth_hiding([secret])).strip("'\"") == "[secret]"


def test_ordinary_data_holds_no_secret():
    names = ("max_tokens", "tokenizer", "key", "sort_key", "author", "token_limit", "url")
    assert not any(secrets_in(dict.fromkeys(names, "http://localhost:8000/sk-learn")))


@pytest.mark.parametrize(
    "text",
    [
        f"{{'api_key':'{KEY}'}}",
        f'{{"api-key": {KEY}}}',
        f"{{api_key:{KEY}}}",
        f'{{"password": "x"{KEY}"}}',
        f"api_key={KEY}",
        f'["token: {KEY}"]',
    ],
)
def test_an_error_in_inline_data_never_quotes_a_secret(text):
    with pytest.raises(SetupError) as error:
        read_rows(text, "--reset-data")
    assert "123456" not in str(error.value)


def test_an_error_in_a_file_never_quotes_a_secret(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text(f"task_idx,config\n1,{{'api_key':'{KEY}'}}\n")
    with pytest.raises(SetupError, match="line 2") as error:
        read_rows(str(path), "--reset-data")
    assert "123456" not in str(error.value)
