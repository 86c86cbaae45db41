import json

import pytest

from envusers.inputs.rollouts.options import RolloutOptions
from envusers.inputs.rollouts.reading import LogReading


@pytest.fixture
def write(tmp_path):
    """Write records as JSONL, or bytes as they are."""

    def write(name, *records):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = (r if isinstance(r, bytes) else json.dumps(r, ensure_ascii=False).encode() + b"\n" for r in records)
        path.write_bytes(b"".join(lines))
        return path

    return write


@pytest.fixture
def read():
    """The episodes of logs, and their summary."""

    def read(*paths, **options):
        reading = LogReading(paths, RolloutOptions(**options))
        return list(reading.episodes()), reading.summary

    return read
