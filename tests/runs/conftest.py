import html
import json
import re
import shutil
from pathlib import Path

import pytest

from envusers.cli.main import main


class Saved:
    """A copy of the run in `format1/`, for a test to change."""

    def __init__(self, path):
        self.path = Path(shutil.copytree(Path(__file__).parent / "format1", path))

    def read(self, name):
        text = (self.path / name).read_text()
        return [json.loads(line) for line in text.splitlines()] if name.endswith("l") else json.loads(text)

    def write(self, name, data):
        (self.path / name).write_text(
            "".join(json.dumps(row) + "\n" for row in (data if name.endswith("l") else [data]))
        )

    def update(self, name, **changes):
        self.write(name, {**self.read(name), **changes})

    def report(self):
        assert main(["report", str(self.path)]) == 0
        return Page(self.path / "report.html")


class Page:
    """The words of a page, and its charts by title."""

    def __init__(self, path):
        body = path.read_text().partition("<body>")[2].partition("</main>")[0]
        data = re.compile(r'<script type="application/json">(.*?)</script>')
        self.all_charts = [(chart["title"], chart) for chart in map(json.loads, data.findall(body))]
        self.charts = dict(self.all_charts)
        body = re.sub(r'<span class="option">(.*?)</span>|</?code>', r"\1", body)
        self.text = " ".join(html.unescape(re.sub(r"<[^>]+>", " ", data.sub("", body))).split())

    def series(self, title, name):
        return next(series for series in self.charts[title]["series"] if series["name"] == name)


@pytest.fixture
def saved(tmp_path):
    return Saved(tmp_path / "a")


@pytest.fixture
def other(tmp_path):
    return Saved(tmp_path / "b")


@pytest.fixture
def read_page():
    return Page
