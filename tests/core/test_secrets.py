import json
import re
from urllib.parse import quote_plus

import pytest

from envusers.core.errors import SetupError
from envusers.core.secrets import (
    as_stored,
    digested,
    hide,
    log_scrubber,
    masks_for_values,
    scrub,
    secrets_in,
    worth_hiding,
)
from envusers.inputs.datafiles import read_rows

KEY = "abc-test-123456"


@pytest.mark.parametrize(
    "name",
    [
        *("api-key", "X-Api-Key", "apiKey", "API key", "OPENAI_KEY", "Proxy-Authorization", "Cookie", "hf_token"),
        *("db_pass", "pwd", "auth", "wandb_key", "geminiKey", "accessToken"),
    ],
)
def test_a_secret_is_found_however_its_name_is_written(name):
    assert list(secrets_in([{"scenario": "shop", "headers": {name: KEY}}])) == [KEY]


def test_a_secret_is_found_in_a_list_as_a_number_and_by_its_form():
    key = "sk-" + "a1" * 12
    notes = [f"export A={key} && run", "Bearer " + "b2" * 10, "postgres://me:p%40ssword@db/shop", "DB_PASS=in-a-line"]
    data = {"api_keys": [KEY], "credentials": {"pin": 12345678}, "notes": notes}
    assert set(secrets_in(data)) == {KEY, "12345678", key, "b2" * 10, "p%40ssword", "p@ssword", "in-a-line"}


@pytest.mark.parametrize(
    "text",
    [
        'RuntimeError: {"reset": {"pwd": "S"}}',
        json.dumps(json.dumps({"gemini_key": "S", "n": 1})),
        "KeyError in {'auth': 'S', 'task': 3}",
        "could not connect to postgres://shop:S@db:5432/shop",
        'INFO: 10.0.0.1:5 - "GET /ws?any_name=S&x=1 HTTP/1.1" 200',
        "ran: export WANDB_API_KEY=S && train",
        "ran: serve --auth-token S --port 1",
        "Authorization: Bearer S",
        "x-api-key: S",
        "Settings(password='S', retries=3)",
    ],
)
def test_a_secret_that_we_were_never_given_is_masked_wherever_it_stands(text):
    assert scrub(re.sub(r"\bS\b", KEY, text)) == re.sub(r"\bS\b", "[secret]", text)


@pytest.mark.parametrize(
    "text",
    [
        "invalid token: expired",
        "KeyError: 'order_17'",
        "Missing key: 'order_id'",
        "password: Field required [type=missing, input_value={'max_tokens': 100}]",
        "check ENVUSERS_TOKEN, or give --auth-token --port 1 at http://host:8000/ws?a=1",
        "{'api_key': None, 'sort_key': 'created_at'} Basic authentication failed",
    ],
)
def test_ordinary_errors_are_left_whole(text):
    assert scrub(text) == text


def test_a_value_of_the_data_is_masked_whatever_its_key_and_even_without_its_middle():
    values = masks_for_values(
        [{"scenario": "shop_1234", "split": "train", "zzz": "opensesameplease", "n": ["x-12345"]}]
    )
    assert scrub("no shop_1234 in train for opensesameplease, x-12345", (), values) == (
        "no shop_1234 in train for [value of zzz], [value of n]"
    )
    assert scrub("input_value={'zzz': 'opense...please'}", (), values) == "input_value={'zzz': '[secret]...[secret]'}"


def test_digested_data_hides_its_values_and_still_tells_them_apart():
    rows = [{"seed": 1, "zzz": KEY}, {"seed": 1, "zzz": "another-one"}]
    first, second, again = digested([*rows, rows[0]], masks_for_values(rows))
    assert first == again != second and first["seed"] == 1 and KEY not in str(first)


def test_a_servers_log_loses_the_secrets_of_the_run_and_of_its_variables():
    clean = log_scrubber(
        [{"zzz": "from-the-data"}], ["from-the-host"], {"MY_TOKEN": "from-a-variable", "PWD": "/srv/app"}
    )
    assert (
        clean("/srv/app: from-the-data from-the-host from-a-variable\n")
        == "/srv/app: [value of zzz] [secret] [secret]\n"
    )


def test_options_are_stored_without_inline_data_or_credentials():
    rows = [{"zzz": KEY, "task": 1}, {"other": 2}]
    stored = as_stored(
        {
            "reset_data": json.dumps(rows),
            "action": "actions.jsonl",
            "hosts": f"a:1?x={KEY}, https://me:{KEY}@b/env",
            "fixture": "--auth-token sesame --workers 2",
            "agent_error": ["not found: .*?", "bad"],
        }
    )
    assert re.fullmatch(r"\[JSON with the keys zzz, task, other; digest \w{8}\]", digest := stored.pop("reset_data"))
    assert digest == as_stored(json.dumps(rows, indent=1)) != as_stored(json.dumps(rows).replace(KEY, "x"))
    assert stored == {
        "action": "actions.jsonl",
        "hosts": "a:1, https://b/env",
        "fixture": "--auth-token [secret] --workers 2",
        "agent_error": ["not found: .*?", "bad"],
    }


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
