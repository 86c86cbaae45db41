from envusers.studies.sweep.files import RAW, TABLE, SweepFiles


def test_a_row_starts_on_its_own_line_when_an_editor_has_removed_the_last_newline(tmp_path):
    SweepFiles(tmp_path).add([{"n": 1}], {"n": 1})
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes().rstrip())
    SweepFiles(tmp_path).add([{"n": 2}], {"n": 2})
    assert (tmp_path / RAW).read_text().splitlines() == ['{"n":1}', '{"n":2}']
    assert (tmp_path / TABLE).read_text().splitlines()[1:] == ["1", "2"]
