"""Each format gives the policy's own calls, and what the log knows of the task, the reward and the time."""

import json
import re
import sys

import pytest

from envusers.core.errors import SetupError
from envusers.inputs.rollouts.argument_types import type_arguments
from envusers.inputs.rollouts.digests import digest_result, results_differ
from envusers.inputs.rollouts.episodes import LoggedCall
from envusers.inputs.rollouts.records import zipfile
from envusers.inputs.rollouts.tool_names import ServerTools

ADD = ("add", {"n": 2})


def calls_of(episode):
    return [(call.name, call.arguments) for call in episode.calls]


def assistant(*calls, **more):
    return {"role": "assistant", "tool_calls": list(calls), **more}


def function(name="add", arguments='{"n": 2}', id="c"):
    return {"id": id, "function": {"name": name, "arguments": arguments}}


def tool(content, id=None):
    return {"role": "tool", "content": content, "tool_call_id": id}


def item(name="add", arguments='{"n": 2}', id="c"):
    return {"type": "function_call", "call_id": id, "name": name, "arguments": arguments}


def output(text, id="c"):
    return {"type": "function_call_output", "call_id": id, "output": text}


def gym(*items, prompt="Add two.", **more):
    request = {"input": [item("earlier"), {"role": "user", "content": prompt}]}
    return {"responses_create_params": request, "response": {"output": list(items)}, "reward": 1, **more}


def verl(text, prompt="user\nAdd two.", **more):
    return {"input": prompt, "output": text, "score": 1, "step": 1, **more}


TAG = '<tool_call>{"name": "add", "arguments": {"n": 2}}</tool_call>'
XML = "<tool_call>\n<function=add>\n<parameter=n>\n2\n</parameter>\n</function>\n</tool_call>"
RESULT = "\nuser\n<tool_response>\n7\n</tool_response>\nassistant\n"
SCHEMA = {"name": "add", "parameters": {"properties": {"n": {"type": "integer"}}}}
USE = {"type": "tool_use", "id": "c", "name": "add", "input": {"n": 2}}
USED = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "7"}]}
STEP = {
    "source": "agent",
    "tool_calls": [{"tool_call_id": "c", "function_name": "add", "arguments": {"n": 2}}],
    "observation": {"results": [{"content": "7"}]},
}
SAMPLE = {
    "id": "a",
    "epoch": 1,
    "target": "7",
    "scores": {"match": {"value": "P"}},
    "messages": [
        assistant({"id": "b", "function": "earlier", "arguments": {}}, source="input"),
        assistant({"id": "c", "function": "add", "arguments": {"n": 2}}),
        tool("7", "c") | {"id": "message", "function": "add"},
    ],
}
OLDER_EVENTS = [
    {"id": 0, "source": "user", "action": "message", "args": {"content": "Add."}},
    {
        "id": 1,
        "source": "agent",
        "action": "call_tool_mcp",
        "args": {},
        "tool_call_metadata": {
            "tool_call_id": "c",
            "model_response": {"choices": [{"message": assistant(function("other", id="b"), function())}]},
        },
    },
    {"id": 2, "source": "agent", "observation": "mcp", "cause": 1, "content": "7", "extras": {}},
    {"id": 3, "source": "agent", "action": "finish", "args": {}, "message": "Done."},
]
SDK_EVENTS = [
    {"kind": kind, "timestamp": f"2026-01-01T00:00:0{2 * number}", "source": source, "tool_call_id": "c", **more}
    for number, (kind, source, more) in enumerate(
        [
            ("MessageEvent", "user", {"llm_message": {"content": "Add."}}),
            ("ActionEvent", "agent", {"tool_name": "add", "action": {"n": 2, "kind": "AddAction"}}),
            ("ObservationEvent", "environment", {"observation": {"content": [{"type": "text", "text": "7"}]}}),
            ("ActionEvent", "agent", {"tool_name": "finish", "action": {"message": "Done."}}),
        ]
    )
]


@pytest.mark.parametrize(
    ("name", "reward", "record"),
    [
        (
            "openai_chat",
            1,
            {
                "prompt": [assistant(function("earlier"))],
                "completion": [assistant(json.dumps(function())), tool("7"), {"role": "assistant", "tool_calls": None}],
                "reward": 1,
            },
        ),
        ("openai_chat", None, {"messages": [assistant({"name": "add", "arguments": {"n": 2}}), tool("7")]}),
        ("openai_chat", None, [{"role": "assistant", "content": TAG}, tool("7")]),
        (
            "verifiers_traces",
            0.75,
            {
                "task": {},
                "traces": [
                    {
                        "nodes": [
                            {"message": assistant(function("earlier"))},
                            {"message": assistant(function()), "sampled": True},
                            {"message": tool("7", "c")},
                        ],
                        "rewards": {"won": {"score": 1, "weight": 0.5}, "short": {"score": 0.25, "weight": 1}},
                    }
                ],
            },
        ),
        ("trl", 0.5, {"step": 1, "prompt": "", "completion": TAG + RESULT, "advantage": -1, "env_reward": 0.5}),
        ("nemo_gym", 1, gym(item(), output("7"))),
        ("nemo_gym", 1, gym([item()], [item(), output("7")])),
        ("verl", 1, verl(TAG + RESULT, prompt=TAG)),
        ("verl", 1, verl(XML + RESULT, prompt=f"<tools>\n{json.dumps(SCHEMA)}\n</tools>")),
        (
            "anthropic",
            None,
            {
                "messages": [
                    {"role": "assistant", "content": [USE | {"type": "server_tool_use"}, USE]},
                    {"role": "user", "content": [USED]},
                ]
            },
        ),
        ("atif", None, {"schema_version": "ATIF-v1.6", "steps": [STEP | {"is_copied_context": True}, STEP]}),
        (
            "tau_bench",
            1,
            {"task_id": 0, "reward": 1, "info": {"reward_info": {}}, "traj": [assistant(function()), tool("7", "c")]},
        ),
        (
            "tau2_bench",
            1,
            {
                "simulations": [
                    {
                        "termination_reason": "user_stop",
                        "reward_info": {"reward": 1},
                        "messages": [
                            assistant({"id": "c", "name": "add", "arguments": {"n": 2}}),
                            {"role": "tool", "id": "c", "content": "7"},
                            {"role": "user", "tool_calls": [{"id": "u", "name": "reboot", "arguments": {}}]},
                            {"role": "tool", "id": "u", "content": "8"},
                        ],
                    }
                ]
            },
        ),
        ("inspect", 0.5, {"eval": {}, "samples": [SAMPLE]}),
        ("openhands", 1, {"history": OLDER_EVENTS, "report": {"resolved": True}}),
        ("openhands", None, OLDER_EVENTS),
        ("openhands", None, SDK_EVENTS),
        (
            "skyrl",
            1,
            {
                "input_prompt": TAG,
                "output_response": f"{TAG}<|im_end|>\n<|im_start|>user\n<tool_response>7</tool_response><|im_end|>",
                "score": [0, 0.25, 0.75],
            },
        ),
        (
            "openenv",
            1,
            {
                "messages": [assistant(function("never_ran"))],
                "tool_trace": [{"tool_name": "add", "arguments": {"n": 2}, "result": {"data": 7, "error": None}}],
                "reward": 1,
            },
        ),
    ],
)
def test_a_format_is_detected_and_gives_only_the_call_of_the_policy(write, read, name, reward, record):
    [episode], summary = read(write("log.jsonl", record))
    assert (summary.format, calls_of(episode), episode.reward, episode.cut) == (name, [ADD], reward, False)
    assert results_differ(episode.calls[0].result_digest, 7) is False


def test_parallel_calls_share_a_turn_and_results_find_them_by_id(write, read):
    turn = assistant(function(id="a"), function("bad", "{n: 2", id="b"), function("get", "", id="c"))
    messages = [turn, tool("Error: no such row", "c"), tool("not JSON", "b"), tool("7", "a")]
    record = {"prompt": [], "completion": messages, "example_id": 4, "info": {"row": 4}, "generation_ms": 1500}
    [episode], summary = read(write("results.jsonl", record))
    assert [(c.name, c.same_turn, c.refused) for c in episode.calls] == [("add", False, False), ("get", True, True)]
    assert (episode.reset, episode.group, episode.duration_s) == ({"row": 4}, "4", 1.5)
    assert (summary.malformed_calls, summary.refused_calls, summary.turns.total) == (1, 1, 1)


@pytest.mark.parametrize(
    ("text", "calls", "malformed", "unrun", "cut"),
    [
        (TAG + TAG + RESULT, 1, 0, 1, False),
        ('<tool_call>{"name": add}</tool_call>' + TAG + RESULT, 1, 1, 0, False),
        (TAG + RESULT + '<tool_call>{"name": "a', 1, 1, 0, True),
        (TAG + RESULT + TAG, 2, 0, 0, True),
        (TAG + RESULT.replace("7", TAG), 1, 0, 0, False),
        ('<tool_call>{"name": "say", "arguments": {"text": "</tool_call>"}}</tool_call>', 1, 0, 0, False),
        ("<tool_call>add<arg_key>n</arg_key><arg_value>2</arg_value></tool_call>", 1, 0, 0, False),
        ("<tool_call><function=add><parameter=n>2</tool_call>", 1, 0, 0, False),
    ],
)
def test_tags_are_counted_and_never_repaired(write, read, text, calls, malformed, unrun, cut):
    [e], _ = read(write("1.jsonl", verl(text)))
    assert (len(e.calls), e.malformed_calls, e.unrun_calls, e.cut) == (calls, malformed, unrun, cut)


def test_verl_groups_by_uid_or_else_by_prompt(write, read):
    records = [verl("", uid="a_b_0_0"), verl("", "other", uid="a_b_1_0"), verl(""), verl(""), verl("", "other")]
    groups = [episode.group for episode in read(write("1.jsonl", *records))[0]]
    assert [groups.index(group) for group in groups] == [0, 0, 2, 2, 4]


def test_xml_arguments_without_a_schema_stay_text_and_are_reported(write, read):
    [episode], summary = read(write("1.jsonl", verl(XML)))
    assert (calls_of(episode), summary.untyped_calls) == ([("add", {"n": "2"})], 1)
    assert type_arguments(episode.calls[0], SCHEMA["parameters"]).arguments == {"n": 2}


@pytest.mark.parametrize(
    ("text", "schema", "value"),
    [
        ("007", {"type": "string"}, "007"),
        ("True", {"type": "boolean"}, True),
        ("[1, 2]", {"anyOf": [{"type": "array"}, {"type": "null"}]}, [1, 2]),
        ("2.5", {"type": "integer"}, "2.5"),
        ("2", {}, "2"),
    ],
)
def test_text_gets_only_a_type_that_it_spells(text, schema, value):
    call = type_arguments(LoggedCall("a", {"x": text}, untyped=True), {"properties": {"x": schema}})
    assert call.arguments == {"x": value}


def test_nemo_gym_takes_tasks_from_its_inputs_file(write, read, tmp_path):
    keys = [{"_ng_task_index": task, "_ng_rollout_index": 0} for task in (0, 1)]
    write("run_materialized_inputs.jsonl", keys[0] | {"start": 3}, keys[1] | {"start": 6})
    write("run_failures.jsonl", gym(item()))
    cut = gym(item(), output("7"), item(id="d"), **keys[0])
    cut["response"]["incomplete_details"] = {"reason": "max_output_tokens"}
    write("run.jsonl", gym({"role": "assistant", "content": "It is 8."}, **keys[1]), cut)
    episodes, _ = read(tmp_path)
    assert [(e.reset["start"], e.group, e.final_answer, len(e.calls), e.unrun_calls, e.cut) for e in episodes] == [
        (6, "1", "It is 8.", 0, 0, False),
        (3, "0", None, 1, 1, True),
    ]


def test_nemo_gym_says_that_a_task_of_its_inputs_file_cannot_be_sent(write, read):
    keys = {"_ng_task_index": 0, "_ng_rollout_index": 0}
    write("run_materialized_inputs.jsonl", keys | {"start": float("nan")})
    [episode], summary = read(write("run.jsonl", gym(**keys)))
    assert episode.reset is None
    assert ["such as NaN" in sentence for sentence in summary.caveats] == [True]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": [{"role": "Assistant", "content": [USE]}]}, '`role` is not "assistant"'),
        ({"messages": [{"role": "model", "tool_calls": [{"name": "add"}]}]}, '`role` is not "assistant"'),
        ({"schema_version": "ATIF-v1.6", "steps": [STEP | {"source": "Agent"}]}, '`source` is not "agent"'),
    ],
)
def test_calls_under_an_unknown_role_are_named_and_not_dropped_silently(write, read, record, cause):
    episodes, summary = read(write("log.jsonl", {"calls": []}, record))
    [problem] = summary.problems
    assert (len(episodes), "line 2: " in problem, cause in problem) == (1, True, True)


def test_nemo_gym_without_inputs_says_so_and_is_joined_on_the_prompt(write, read):
    log = write("run.jsonl", gym(prompt="b"), gym(prompt="a"))
    rows = [{"responses_create_params": {"input": [{"content": text}]}, "start": text} for text in "ab"]
    assert any("only the prompt" in sentence for sentence in read(log)[1].missing())
    episodes, summary = read(log, reset_data=str(write("tasks.jsonl", *rows)))
    assert [episode.reset["start"] for episode in episodes] == ["b", "a"]
    assert not any("only the prompt" in sentence for sentence in summary.missing())


def test_nemo_gym_tells_tasks_with_one_prompt_apart_and_rebuilds_one_that_is_not_among_the_rows(write, read):
    rows = [{"responses_create_params": {"input": [{"content": "a"}]}, "start": start} for start in (1, 2)]
    records = [gym(prompt="a") | {"start": 2}, gym(prompt="a") | {"_ng_task_index": 0}, gym(prompt="b") | {"start": 3}]
    tasks = str(write("tasks.jsonl", *rows))
    episodes, _ = read(write("run.jsonl", *records), reset_data=tasks)
    assert [episode.reset["start"] for episode in episodes] == [2, 1, 3]
    assert episodes[2].reset.keys() == rows[0].keys()
    with pytest.raises(SetupError, match="other tasks"):
        read(write("other.jsonl", gym(prompt="b")), reset_data=tasks)


def test_nemo_gym_keeps_the_reasoning_for_the_verifier(write, read):
    [episode], _ = read(write("run.jsonl", gym({"type": "reasoning", "summary": [{"text": "Hm."}]}, item())))
    assert episode.reasoning == "Hm."


def test_agent_world_model_unwraps_its_calls_and_reads_the_verdict_beside_them(write, read, tmp_path):
    wrapped = {"name": "call_tool", "arguments": {"tool_name": "mcp_tool_add", "arguments": '{"n": 2}'}}
    steps = [{"tool_calls": [{"name": "list_tools"}]}, {"tool_calls": [wrapped]}, {"content": "Done."}]
    write("a/trajectory.json", json.dumps({"scenario": "shop", "task_id": 3, "trajectory": steps}, indent=2).encode())
    write("a/verify.code.json", {"reward_type": "complete"})
    [e], summary = read(tmp_path)
    assert (summary.format, calls_of(e), e.reward, e.final_answer) == ("awm", [ADD], 1, "Done.")
    assert e.reset == {"scenario": "shop", "task_idx": 3}


def test_a_harbor_trial_is_joined_with_its_result_and_its_continuation(write, read, tmp_path):
    steps = [{"source": "user", "timestamp": "2026-01-01T00:00:00Z"}, STEP | {"timestamp": "2026-01-01T00:00:04Z"}]
    first = {"schema_version": "ATIF-v1.6", "steps": steps, "continued_trajectory_ref": "trajectory.cont-1.json"}
    write("trial/agent/trajectory.json", first)
    write("trial/agent/trajectory.cont-1.json", {"schema_version": "ATIF-v1.6", "steps": [STEP]})
    write("trial/result.json", {"task_name": "sum", "verifier_result": {"rewards": {"tests": 0.5}}})
    [e], _ = read(tmp_path)
    assert (calls_of(e), e.reset, e.reward, e.calls[0].think_s) == ([ADD, ADD], {"task_name": "sum"}, 0.5, 4)


def test_a_transcript_of_one_message_a_line_is_one_episode(write, read):
    def line(role, content, second):
        message = {"role": role, "content": content}
        return {"type": role, "sessionId": "s", "timestamp": f"2026-01-01T00:00:0{second}Z", "message": message}

    lines = [line("user", "Add.", 0), line("assistant", [USE], 3), line("user", [USED | {"is_error": True}], 4)]
    [e], summary = read(write("session.jsonl", {"type": "summary"}, *lines))
    assert (calls_of(e), e.calls[0].think_s, e.calls[0].refused, summary.problems) == ([ADD], 3, True, [])


@pytest.mark.parametrize(
    ("name", "record"),
    [
        ("swe_agent", {"trajectory": [{"action": "ls", "observation": "a.py"}], "history": [assistant(function())]}),
        (
            "mini_swe_agent",
            {"messages": [{"extra": {"actions": [{"command": "ls"}]}}, {"extra": {"raw_output": "a.py\n"}}]},
        ),
        (
            "mini_swe_agent",
            [
                {"role": "system", "content": "```mswea_bash_command\nexample\n```"},
                {"role": "assistant", "content": "```mswea_bash_command\nls\n```"},
                {"role": "user", "content": "<returncode>0</returncode>\n<output>\na.py\n</output>"},
            ],
        ),
    ],
)
def test_shell_commands_become_calls_of_bash(write, read, name, record):
    [episode], summary = read(write("task.traj", json.dumps(record, indent=2).encode()))
    assert (summary.format, calls_of(episode)) == (name, [("bash", {"command": "ls"})])
    assert episode.calls[0].result_digest == digest_result("a.py")
    assert episode.calls[0].own_shell is (name == "mini_swe_agent")


def test_parquet_is_read_with_its_extra_and_names_the_extra_without_it(read, tmp_path, monkeypatch):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    row = {"step": 1, "prompt": "Add.", "completion": [assistant(function())], "advantage": 0.0, "env": 1, "judge": 0.5}
    parquet.write_table(arrow.Table.from_pylist([row, row]), path := tmp_path / "completions_00001.parquet")
    assert [episode.reward for episode in read(path)[0]] == [None, None]
    episodes, summary = read(path, reward_field="env")
    assert ([(calls_of(e), e.reward) for e in episodes], summary.groups) == ([([ADD], 1)] * 2, 1)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(SetupError, match=r"envusers\[parquet\]"):
        read(path)


@pytest.mark.parametrize(
    ("logged", "live", "differs"),
    [
        ('{"a": 2.0, "b": 1}\n', {"b": 1, "a": 2}, False),
        ("7", {"content": [{"type": "text", "text": "7"}], "isError": False}, False),
        ('{"a": 2}', {"a": 3}, True),
        ("a long ...(truncated)", "anything", None),
    ],
)
def test_results_are_compared_by_what_they_say(logged, live, differs):
    assert results_differ(digest_result(logged), live) is differs


def says(text, role="assistant"):
    return {"role": role, "content": text}


GAME = [says("crane"), says("no", "user"), says("story")]
CHAT_ML = "crane<|im_end|>\n<|im_start|>user\nno<|im_end|>\n<|im_start|>assistant\nstory<|im_end|>"


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [says("earlier")], "completion": GAME},
        {"calls": [{"text": "crane"}, {"text": "story"}]},
        gym(*GAME),
        verl("crane\nuser\nno\nassistant\nstory"),
        {"task": {}, "nodes": [{"message": message, "sampled": True} for message in GAME]},
        {"input_prompt": "", "output_response": CHAT_ML},
    ],
)
def test_in_a_log_without_tool_calls_each_reply_is_a_move(write, read, record):
    [episode], summary = read(write("log.jsonl", record))
    assert ([call.text for call in episode.calls], episode.final_answer) == (["crane", "story"], "story")
    assert (summary.to_plain()["text_moves"], summary.turns.total) == (2, 2)


def test_in_a_log_with_a_tool_call_a_reply_is_only_an_answer(write, read):
    answers = [{"messages": [says(text)]} for text in "abc"]
    with_call = {"messages": [assistant(function()), tool("7"), says("It is 7.")]}
    episodes, summary = read(write("log.jsonl", *answers[:2], with_call, answers[2]))
    assert [(len(e.calls), e.final_answer) for e in episodes] == [(0, "a"), (0, "b"), (1, "It is 7."), (0, "c")]
    assert summary.text_moves == 0


def test_the_openenv_taskset_of_verifiers_gives_its_reset_and_actions(write, read):
    nodes = [{"message": says(text), "sampled": True} for text in ('```json\n{"move": 3}\n```', " crane\n")]
    record = {"task": {"data": {"use_docker": False, "reset": {"seed": 4}}}, "traces": [{"nodes": nodes}]}
    [e], _ = read(write("traces.jsonl", record))
    assert (e.reset, e.calls) == ({"seed": 4}, [LoggedCall(action={"move": 3}), LoggedCall(text="crane")])


@pytest.mark.parametrize("keeps_tokens", [True, False])
@pytest.mark.parametrize(
    "text",
    [
        "<seed:tool_call><function=add><parameter=n>2</parameter><parameter=to>a, b</parameter></function>",
        '<minimax:tool_call><invoke name="add"><parameter name="n">2</parameter><parameter name="to">a, b</parameter>'
        "</invoke></minimax:tool_call>",
        '<DSMLinvoke name="add"><DSMLparameter name="n" string="false">2</DSMLparameter>'
        '<DSMLparameter name="to" string="true">a, b</DSMLparameter></DSMLinvoke>',
        "<|start|>assistant<|channel|>commentary to=functions.add <|constrain|>json<|message|>"
        '{"n": 2, "to": "a, b"}<|call|><|start|>functions.add to=assistant<|channel|>commentary<|message|>{}<|end|>',
        '<|tool_call_begin|>functions.add:0<|tool_call_argument_begin|>{"n": 2, "to": "a, b"}<|tool_call_end|>'
        "## Return of functions.add:0\n{}",
        '<|tool_call>call:add{n:2,to:<|"|>a, b<|"|>}<tool_call|>',
    ],
)
def test_the_calls_of_other_model_families_are_read_with_or_without_special_tokens(write, read, text, keeps_tokens):
    text = text.replace("DSML", "\uff5cDSML\uff5c" * keeps_tokens)
    text = text if keeps_tokens else re.sub(r"<\|[^>]*>|<tool_call\|>", "", text)
    [episode], summary = read(write("1.jsonl", verl(f"{text} Once more. {text}")))
    assert (calls_of(episode), summary.turns.total) == ([("add", {"n": 2, "to": "a, b"})] * 2, 2)


def test_an_eval_archive_of_inspect_is_read_and_a_damaged_one_is_named(read, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "log.eval", "w", zipfile.ZIP_ZSTANDARD) as archive:
        archive.writestr("header.json", "{}")
        for epoch in (1, 2):
            archive.writestr(f"samples/a_epoch_{epoch}.json", json.dumps(SAMPLE | {"epoch": epoch}))
    assert [(calls_of(e), e.group, e.line) for e in read(tmp_path)[0]] == [([ADD], "a", 1), ([ADD], "a", 2)]
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(SetupError, match="cut or damaged"):
        read(path)


def test_a_folder_of_openhands_events_is_one_episode(write, read, tmp_path):
    for number, event in enumerate(SDK_EVENTS):
        write(f"conversation/events/event-{number:05}-ab-{9 - number}.json", event)
    [e], _ = read(tmp_path)
    assert (calls_of(e), e.calls[0].think_s, e.final_answer) == ([ADD], 2, "Done.")


def test_the_steps_of_a_harbor_trial_are_one_episode_in_their_order(write, read, tmp_path):
    for name in ("build", "plan"):
        step = {"source": "agent", "tool_calls": [{"function_name": name}]}
        write(f"trial/steps/{name}/agent/trajectory.json", {"schema_version": "ATIF-v1.6", "steps": [step]})
    result = {"task_name": "sum", "verifier_result": {"rewards": {"reward": 0.5}}}
    write("trial/result.json", result | {"step_results": [{"step_name": "plan"}, {"step_name": "build"}]})
    [e], _ = read(tmp_path)
    assert ([call.name for call in e.calls], e.reset, e.reward) == (["plan", "build"], {"task_name": "sum"}, 0.5)


def test_the_log_of_the_agent_world_model_server_has_its_task_and_verdict(write, read):
    steps = [
        {"action": "list_tools"},
        {"action": "call_tool", "tool_name": "add", "arguments": {"n": 2}, "success": True, "result": "7"},
        {"action": "verify", "arguments": {"verifier_mode": "code"}, "reward": 1},
    ]
    [e], _ = read(write("trajectory.json", {"scenario": "shop", "task_idx": 3, "trajectory": steps}))
    assert calls_of(e) == [ADD, ("verify", {"verifier_mode": "code"})]
    assert (e.reset, e.reward) == ({"scenario": "shop", "task_idx": 3}, 1)


@pytest.mark.parametrize(
    ("logged", "accepted", "served"),
    [
        ("mcp__shop__get_cart", [], "get_cart"),
        ("shop_get_cart", ["shop_cart"], "get_cart"),
        ("empty_cart", [], "empty_cart"),
        ("empty_cart", ["empty_cart", "cart"], "empty_cart"),
        ("bash_command", [], "bash"),
        ("mark_task_complete", [], None),
    ],
)
def test_a_logged_name_finds_its_tool_and_never_another(logged, accepted, served):
    assert ServerTools({"cart", "get_cart", "bash"}, accepted).name_for(logged) == served


@pytest.mark.parametrize(("keys", "arguments"), [("ls\n", {"command": "ls"}), ("", None), ("C-c", None)])
def test_keystrokes_become_a_command_if_they_are_one(keys, arguments):
    served = ServerTools({"bash"}, []).call_for(LoggedCall("bash_command", {"keystrokes": keys, "duration": 1}))
    assert (served and served.arguments) == arguments


def test_a_task_with_only_an_answer_is_one_move(write, read):
    [episode], _ = read(write("log.jsonl", {"reset": {"task_idx": 3}, "final_answer": "B", "reward": 1}))
    assert (episode.calls, episode.final_answer) == ([LoggedCall(text="B")], "B")
