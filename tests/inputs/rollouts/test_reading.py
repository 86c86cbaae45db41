"""Files as they come, the options, the store and the command."""

import gzip
import json
import os
import pickle
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from servers import wait_for

from envusers.cli.main import main
from envusers.core.errors import SetupError
from envusers.inputs.rollouts import records
from envusers.inputs.rollouts.episodes import LoggedEpisode
from envusers.inputs.rollouts.reading import summarize_logs
from envusers.inputs.rollouts.store import RolloutStore

EPISODE = {
    "reset": {"note": "private\u2028words"},
    "calls": [{"name": "add", "arguments": {"n": 2}, "think_s": 4.1}, {"action": {"move": 3}}],
    "reward": 1.0,
    "group": "3",
}
LINE = json.dumps(EPISODE, ensure_ascii=False).encode() + b"\n"


@pytest.mark.parametrize(
    "content",
    [
        LINE * 2,
        gzip.compress(LINE * 2),
        b"\xef\xbb\xbf\n" + LINE.replace(b"\n", b"\r\n\r\n") + LINE.rstrip(),
        json.dumps([EPISODE] * 2).encode(),
        json.dumps([EPISODE] * 2, indent=2).encode(),
        json.dumps(EPISODE, indent=2).encode() * 2,
    ],
    ids=["jsonl", "gzip", "windows", "array", "indented array", "indented objects"],
)
def test_each_way_to_save_a_log_gives_the_same_episodes(write, read, content):
    episodes, summary = read(write("log", content))
    assert ([episode.to_plain() for episode in episodes], summary.problems) == ([EPISODE] * 2, [])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINE[:-20], "line 1: the line is cut short"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "line 1: the file is a Git LFS pointer"),
        (b'\n{"spans": ["private"]}\n', "line 2: this is not the layout"),
        (b"", "line 1: the file is empty"),
        (LINE.decode().encode("utf-16"), "line 1: it is not UTF-8"),
        (gzip.compress(LINE)[:30], "line 1: the compressed data is cut"),
        (b"[" * 100_000, "line 1: the line nests too deeply"),
        (b'{"calls": [{"name": "a", "args": {}}]}', "line 1: call 1 has the key 'args'; write it as 'arguments'"),
        (b'{"calls": [], "reward": "private"}', "line 1: the `reward` of the episode must be a finite number"),
        (b'{"calls": [{"name": "a", "think_s": -1}]}', "line 1: the `think_s` of call 1 must be"),
        (b'{"calls": [{}]}', "line 1: call 1 must be an object with `name`"),
    ],
    ids=range(11),
)
def test_a_file_without_episodes_is_refused_with_its_name_and_line(write, read, content, message):
    with pytest.raises(SetupError) as raised:
        read(path := write("log.jsonl", content))
    assert str(raised.value).startswith(f"{path}, {message}")
    assert "private" not in str(raised.value).replace(str(path), "")


def test_bad_lines_are_named_and_the_others_are_kept(write, read, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_BYTES", 1000)
    paths = write("a.jsonl", LINE, b"{oops}\n", LINE, LINE[:-9]), write("b.jsonl", LINE, LINE, b'"' * 2000)
    episodes, summary = read(*paths)
    assert [episode.line for episode in episodes] == [1, 3, 1, 2]
    places = [problem.partition(": ")[0] for problem in summary.problems]
    assert places == [f"{paths[0]}, line 2", f"{paths[0]}, line 4", f"{paths[1]}, line 3"]


def test_a_folder_is_read_in_step_order_and_without_repeats(write, read, tmp_path):
    for name in ("10/all/log.jsonl", "2/all/log.jsonl", "2/effective/log.jsonl"):
        write(name, {"prompt": [], "completion": [], "example_id": 0, "reward": int(name.partition("/")[0])})
    write("metadata.json", {"model": "m"})
    write("train.log", b"step 1\n")
    episodes, summary = read(tmp_path, tmp_path / "2/all/log.jsonl")
    assert ([episode.reward for episode in episodes], summary.groups, summary.problems) == ([2, 10], 2, [])
    assert "metadata.json" in summary.notes[0]


def test_tasks_and_rewards_come_from_where_the_user_says(write, read):
    log = write("log.jsonl", *({"calls": [], "reward": 9, "meta": {"id": n, "env": n / 2}} for n in (2, 0, 5)))
    tasks = str(write("tasks.csv", b"id,size\n2,20\n0,10\n"))
    episodes, summary = read(log, reset_data=tasks, join_on="meta.id=id", reward_field="meta.env")
    assert [(e.reset, e.reward) for e in episodes] == [
        ({"id": 2, "size": 20}, 1),
        ({"id": 0, "size": 10}, 0),
        (None, 2.5),
    ]
    assert "No row of --reset-data has the key of 1 of 3 episodes." in summary.missing()
    assert read(log, reset_data=tasks, join_on="meta.id=@row")[0][1].reset == {"id": 2, "size": 20}
    for options, message in [
        ({"reset_data": tasks}, "name the key that pairs them"),
        ({"reset_data": tasks, "join_on": "id"}, "no logged episode has the 'id'"),
        ({"reset_data": tasks, "join_on": "meta.id"}, "row 1 of --reset-data has no 'meta.id'"),
        ({"join_on": "id"}, "give those rows with --reset-data"),
        ({"reward_field": "meta"}, "is not a number in any"),
    ]:
        with pytest.raises(SetupError, match=message):
            read(log, **options)


def test_the_store_puts_groups_together_and_outlives_the_log(write):
    log = write(
        "log.jsonl", *({"calls": [], "reward": n, "group": g} for n, g in enumerate(["a", None, "b", "a", "b"]))
    )
    with RolloutStore([log]) as store:
        log.unlink()
        episodes = [LoggedEpisode.from_plain(store.episode_at(position)) for position in range(len(store))]
        assert [(e.reward, e.line) for e in episodes] == [(0, 1), (3, 4), (1, 2), (2, 3), (4, 5)]
        assert [store.group_at(position) for position in (1, 2, 3)] == [range(2), range(2, 3), range(3, 5)]
        assert list(store.groups()) == [range(2), range(2, 3), range(3, 5)]
    assert not os.path.exists(store.path)


READ_AND_WAIT = """
import pickle, sys
from envusers.inputs.rollouts.store import RolloutStore
store = RolloutStore(sys.argv[1:])
pickle.dump(store, sys.stdout.buffer)
print(flush=True)
input()
"""


def test_a_pickled_store_works_in_another_process_and_a_killed_reader_leaves_no_file(write):
    log = write("log.jsonl", *({"calls": [], "reward": n} for n in range(2000)))
    command = [sys.executable, "-c", READ_AND_WAIT, log]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:
        with pickle.load(reader.stdout) as copy:
            assert (len(copy), copy.episode_at(1999)["reward"]) == (2000, 1999)
            assert len(pickle.dumps(copy)) < 2000
        assert os.stat(copy.path).st_mode & 0o777 == 0o600
        reader.kill()
    wait_for(lambda: not os.path.exists(copy.path))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"calls": [{"name": "a"}] * 11}, "over 10 calls"),
        ({"input": "", "output": '<tool_call>{"name": "a"}</tool_call>' * 11}, "over 10 calls"),
        ({"calls": [{"name": "a"}] * 20}, "over 20 objects"),
    ],
)
def test_an_episode_past_the_limits_is_refused(write, read, monkeypatch, record, message):
    monkeypatch.setattr("envusers.inputs.rollouts.formats.calls.MAX_CALLS", 10)
    monkeypatch.setattr(records, "MAX_RECORD_OBJECTS", 20)
    with pytest.raises(SetupError, match=message):
        read(write("log.jsonl", record))


def test_the_command_describes_and_exports(write, tmp_path, capsys):
    log = write("log.jsonl", LINE, {"input": "", "output": '<tool_call>{"name": "get"}</tool_call>'}, LINE, LINE[:9])
    exported = tmp_path / "own.jsonl.gz"
    assert main(["rollouts", str(log), "--export", str(exported)]) == 0
    text = capsys.readouterr().out
    assert [words for words in ("2  add", "task is missing for 1 of 3", "line 4", "Wrote 3") if words not in text] == []
    assert "words" not in text
    described = []
    for path in (log, exported):
        assert main(["rollouts", str(path), "--json"]) == 0
        described.append(json.loads(capsys.readouterr().out))
    assert [(d["format"], d["episodes"], d["calls"]) for d in described] == [("envusers", 3, 5)] * 2
    assert described[0]["digest"] == described[1]["digest"]
    before = log.read_bytes()
    assert (main(["rollouts", str(log), "--export", str(log)]), log.read_bytes()) == (2, before)


KEY_NAMES = """calls name arguments action messages prompt completion role content tool_calls function response output
type trajectory scenario steps source schema_version tool_trace task traces nodes message input extra actions sessionId
id reward info tools"""
KEYS = st.sampled_from(KEY_NAMES.split())
WORDS = st.sampled_from(["assistant", "user", "tool", "agent", "function_call", "tool_use", "ATIF-v1.0", "\ud800", "{"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=6),
    max_leaves=12,
)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.dictionaries(KEYS, VALUES, min_size=4, max_size=12))
def test_a_record_of_any_shape_is_an_episode_or_a_named_problem(tmp_path_factory, record):
    path = tmp_path_factory.getbasetemp() / "odd.jsonl"
    path.write_bytes(LINE + json.dumps(record).encode())
    summary = summarize_logs([path])
    assert summary.episodes >= 1
    assert all(problem.startswith(f"{path}, line 2: ") for problem in summary.problems)
