from collections import Counter

from envusers.analysis.stacks import Frame, Stacks
from envusers.core.findings import outcome_of
from envusers.runs.page import Section, write_page
from envusers.runs.report_stacks import flame_graph

HANDLE, READ, WRITE = Frame("/app/a.py", 1, "handle"), Frame("/app/a.py", 5, "read"), Frame("/app/b.py", 9, "write")


def test_boxes_sit_side_by_side_below_their_caller():
    samples = Counter({(HANDLE, WRITE): 20, (HANDLE, READ): 50, (HANDLE,): 5, (WRITE,): 25})
    boxes = flame_graph(Stacks(samples, Counter({(HANDLE, READ): 50}))).boxes
    assert [(box.label, box.level, box.left, box.width, box.state) for box in boxes] == [
        ("handle (a.py:1)", 0, 0, 0.75, "computing"),
        ("read (a.py:5)", 1, 0, 0.5, "computing"),
        ("write (b.py:9)", 1, 0.5, 0.2, "waiting"),
        ("write (b.py:9)", 0, 0.75, 0.25, "waiting"),
    ]


def test_a_frames_name_stays_text(tmp_path):
    graph = flame_graph(Stacks(Counter({(Frame('/"><img src=x>.py', 1, "<module>"),): 10})))
    write_page(tmp_path / "page.html", "", outcome_of([]), "", [], [Section("", [graph])])
    page = (tmp_path / "page.html").read_text()
    assert "&lt;module&gt;" in page and "<img src=x>" not in page
