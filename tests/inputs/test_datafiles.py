import orjson
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from envusers.core.errors import SetupError
from envusers.inputs.datafiles import MAX_FILE_BYTES, read_rows, read_think_times

ROWS = [{"scenario": "shop", "task_idx": 0, "weight": 0.5}, {"scenario": "café", "task_idx": 1, "weight": 2.25}]
CLEAN = "scenario,task_idx,weight\nshop,0,0.5\ncafé,1,2.25\n"


@pytest.fixture
def saved(tmp_path):
    def save(content, name="data.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(tmp_path / name)

    return save


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", ",,\n,,,,\n"),
        CLEAN.replace(",0,", ",0.0,"),
        "Reset data\n" + CLEAN,
        "Reset data, March,\nExported:,2025-03-01,\n\n" + CLEAN,
        "# for the nightly run\n" + CLEAN,
        "sep=;\r\nScenario;TASK_IDX; Weight \r\nshop;0;0,5\r\ncafé;1;2,25",
        'Scenario,Task Idx,Weight\nshop,0,"0,5"\ncafé,1,"2,25"\n',
        CLEAN.replace("café", "scenario,task_idx,weight\ncafé"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(saved, content):
    assert repr(read_rows(saved(content, "DATA.CSV"), "--reset-data")) == repr(ROWS)


def test_json_reads_the_same_inline_and_from_files(saved):
    array = orjson.dumps(ROWS, option=orjson.OPT_INDENT_2).decode()
    lines = "\ufeff" + "\r\n\r\n".join(orjson.dumps(row).decode() for row in ROWS)
    for source in (array, saved(array, "rows.JSON"), saved(lines, "rows.jsonl"), saved(lines, "rows.txt")):
        assert read_rows(source, "--action") == ROWS
    assert read_rows(' {"Move": "e4"}', "--action") == [{"Move": "e4"}]


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("id\n007\n12\n13\n14", [{"id": "007"}, {"id": "12"}, {"id": "13"}, {"id": "14"}]),
        ("taskIdx,MaxTurns\n1,2", [{"taskIdx": 1, "max_turns": 2}]),
        ("hard,n\nTRUE,\nfalse,-2", [{"hard": True}, {"hard": False, "n": -2}]),
        ('args,n\n"{""q"": [1]}",1', [{"args": {"q": [1]}, "n": 1}]),
        ("note\n[urgent] call", [{"note": "[urgent] call"}]),
        ("message\nhi\nhello, world\nbye", [{"message": "hi"}, {"message": "hello, world"}, {"message": "bye"}]),
        ("phone,ip\n+4912345678,192.168.100.200", [{"phone": "+4912345678", "ip": "192.168.100.200"}]),
        ("n;m\n1.234,5;1,234\n2;0,5", [{"n": 1234.5, "m": 1.234}, {"n": 2, "m": 0.5}]),
        ("Task list\n\nScenario\nshop\nbank", [{"scenario": "shop"}, {"scenario": "bank"}]),
        ("Task Name\nshop\nbank", [{"task_name": "shop"}, {"task_name": "bank"}]),
        ("task_idx;;\n1;;\n2;;", [{"task_idx": 1}, {"task_idx": 2}]),
    ],
)
def test_columns_are_named_and_typed(saved, content, rows):
    assert read_rows(saved(content), "--reset-data") == rows


@pytest.mark.parametrize(
    ("cells", "line"),
    [("$1.5 $2", 2), ("1 50%", 3), ("\uff11 \uff12", 2), ("1 many", 3), ("1 2", None), ("007 12", None), ("a b", None)],
)
def test_a_column_that_looks_like_numbers_and_is_text_gets_a_note(saved, cells, line):
    notes = []
    read_rows(saved("id,n\n" + "".join(f"x,{cell}\n" for cell in cells.split())), "--action", note=notes.append)
    expected = f"--action: the column 'n' is sent as text, because line {line} has no plain number in it."
    assert notes == ([expected] if line else [])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "no rows follow"),
        ("shop,0\nshop,1\n", "line 1: 'shop,0' is not a header"),
        ("0\n1\n", "line 1: '0' has no header"),
        ("a,A\n1,2\n", "second column named 'a'"),
        ("a,b\nx,1,5\n", "line 2: '5' is in column 3, which has no name"),
        ("a;b\nx;1.234\n", "line 2: '1.234' may mean 1.234 or 1234"),
        ("a;b\nx;1.5\ny;1,5\n", "line 3: '1,5' has another decimal mark"),
        ("a,b\nx,1\ny,NaN\n", "line 3: 'NaN' is in a column of numbers"),
        ("n\n1\n2\n3\n1O\n", "line 5: '1O' is in a column of numbers"),
        ("a,b\nx,1\nTotal,1\n", "line 3: 'Total' looks like a row of totals"),
        ("a,b\nx,1\nExported today\n", "line 3: 'Exported today' is one value"),
        ("message\nhello, world\nbye, now\n", "line 1: 'message' may be a title or the header"),
        ('a,b\n1,2\nx,"open\ny,2\n', "line 3 is not valid CSV"),
        ("a\n{'q': 1}\n", "line 2: .* is not valid JSON"),
        ("a\n" + "9" * 5000, "line 2: .* is too large"),
        ('{"a": 1}\n{"a": }', "line 2, column 7: not valid JSON"),
        ('{"a": 1, "a": 2}', "'a' twice"),
        ("[1]", "row 1 is 1; each row must be an object"),
        ('{"a": NaN}', "row 1 holds NaN"),
        ('{"a": 18446744073709551616}', "over 64 bits"),
        ('{"a": ' + "9" * 5000 + "}", "thousands of digits"),
        ('{"a": "\\ud800"}', "not valid Unicode"),
        ('{"a":' * 100 + "1" + "}" * 100, "deeper than 64"),
        ("[" * 100_000, "deeper than 64"),
        (CLEAN.encode("cp1252"), "UTF-8 CSV"),
        (CLEAN.encode("utf-16"), "UTF-8 CSV"),
        (b"PK\x03\x04\x14\x00", "UTF-8 CSV"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_mistakes_in_rows_are_named(saved, content, message):
    with pytest.raises(SetupError, match=f"^--reset-data .*data.csv': .*{message}"):
        read_rows(saved(content), "--reset-data")


def test_missing_and_oversized_files_are_refused(tmp_path):
    with pytest.raises(SetupError, match="cannot read the file"):
        read_rows(str(tmp_path / "none.csv"), "--action")
    with open(tmp_path / "big.csv", "wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(SetupError, match="over 64 MiB"):
        read_rows(file.name, "--action")


def test_json_that_a_shell_has_mangled_is_not_taken_for_a_path():
    with pytest.raises(SetupError, match="double quotes"):
        read_rows("{scenario:shop}", "--reset-data")


@pytest.mark.parametrize(
    "content",
    [
        "0.8\n2.5\n14\n",
        "\ufeff0,8\r\n\r\n2,5\r\n14",
        "800 ms\n2.5s\n14\n",
        "[0.8, 2.5, 14]",
        "Think times, run 3\n0.8\n2.5\n14\n",
        "Measured on Monday\nThink (ms)\n800\n2500\n14000\n",
        "think_s\n0,8\n2,5\n14\n",
        "0,8;;\n2,5;;\n14;;\n",
        "turn,model,gap\n1,a,0.8\n2,b,2.5\n3,a,14\n",
        "Latency;thinkMs\n9;800\n9;2500\n9;14000\n",
        "items,seconds\n9,0.8\n9,2.5\n9,14\n",
    ],
)
def test_think_times_read_the_same_however_they_were_saved(saved, content):
    assert read_think_times(saved(content)) == [0.8, 2.5, 14]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[]", "is empty"),
        ("[1, true]", "item 2 is true"),
        ("1\n-2\n", "line 2: '-2' is not from 0"),
        ("1\nsoon\n", "line 2: 'soon' is not a time"),
        ("think_s\nsoon\n1\n", "line 2: 'soon' is not a time"),
        ("1,234\n2,345\n", "line 1: '1,234' may mean"),
        ("a,b\n5,6\n7,8\n", r"which of the columns \(a, b\)"),
        ("turn,model\n1,a\n2,b\n", "which of the columns"),
        ("think_us\n800\n", "convert it to seconds"),
    ],
)
def test_mistakes_in_think_times_are_named(saved, content, message):
    with pytest.raises(SetupError, match=f"^--think .*{message}"):
        read_think_times(saved(content))


PIECES = st.sampled_from([*',;\t\n\n\r" .{[]-#', "a", "B c", "1", "007", "1,234", "1e999", "true", "sep=", "think_ms"])


@settings(derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(PIECES, max_size=20).map("".join))
def test_any_content_is_read_or_refused_in_one_line(saved, content):
    for read in (read_think_times, lambda path: read_rows(path, "--action")):
        try:
            assert orjson.loads(orjson.dumps(read(saved(content))))
        except SetupError as error:
            assert "\n" not in str(error)
