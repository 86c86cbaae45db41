import random

import pytest

from envusers.core.errors import EnvFailure
from envusers.core.settings import Settings
from envusers.workload.actions import Actions
from envusers.workload.answers import answer_for, expected_calls, move_for

TEXT = {"type": "string"}


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"question": "2+2? Use \\boxed{}.", "expected_answer": 4}, "The answer is \\boxed{4}"),
        ({"prompt": "End with 'Answer: LETTER'", "label": "x", "answer": "C"}, "Answer: C"),
        ({"prompt": "Use <answer></answer>", "reward_model": {"ground_truth": ["a", "b"]}}, "<answer>a</answer>"),
        ({"task_input": {"task_data": {"answer": 0}}}, "0"),
        ({"gold_sql": "SELECT 1"}, "```sql\nSELECT 1\n```"),
        ({"answer": "B", "response": {"output": [{"content": [{"text": "I say A."}]}]}}, "I say A."),
    ],
)
def test_the_rows_own_answer_is_sent_in_the_form_that_the_task_asks_for(row, text):
    assert answer_for(row, {}, random.Random()) == (text, False)


def test_a_generated_answer_has_that_form_too_and_follows_the_seed():
    first, again = (answer_for({}, {"prompt": "Write a Python program."}, random.Random(1)) for _ in range(2))
    assert first == again and first.is_generated and first.text.startswith("```python\nprint(")


def test_a_move_is_one_that_the_text_offers():
    observation, rng = {"observation": "Say <action>hit</action> or <action>stand</action>."}, random.Random(0)
    assert {move_for({}, observation, rng).text for _ in range(20)} == {
        "<action>hit</action>",
        "<action>stand</action>",
    }
    assert move_for({}, {"observation": "Say <move>your move</move>."}, rng).is_generated


def test_expected_calls_are_read_in_each_form():
    row = {
        "expected_action": {"name": "a", "arguments": '{"n": 1}'},
        "expected_answers": [{"name": "b", "arguments": {}}],
    }
    assert expected_calls(row) == [("a", {"n": 1}), ("b", {})]


@pytest.mark.parametrize(
    ("schema", "option", "field"),
    [
        (None, None, "text"),
        ({"properties": {"metadata": TEXT, "n": {"type": "integer"}, "message": TEXT}}, None, "message"),
        ({"properties": {"kind": {**TEXT, "const": "say"}, "say": {"anyOf": [TEXT, {"type": "null"}]}}}, None, "say"),
        ({"properties": {"code": TEXT, "language": TEXT}, "required": ["code"]}, None, "code"),
        ({"properties": {"a": TEXT, "b": TEXT}}, "b", "b"),
    ],
)
def test_a_text_move_goes_into_the_only_string_field_or_the_named_one(schema, option, field):
    assert Actions(schema, Settings(text_field=option), 0).for_text("hi") == {field: "hi"}


def test_a_text_move_is_never_put_into_a_guessed_field():
    with pytest.raises(EnvFailure) as failure:
        Actions({"properties": {"a": TEXT, "b": TEXT}}, Settings(), 0).for_text("hi")
    assert (failure.value.code, failure.value.detail) == ("no_text_field", "its fields are a, b")
