"""Checks that a result file still has every key that release dc7a5f1 wrote in it."""

import functools
from pathlib import Path

import yaml


@functools.cache
def _released():
    return yaml.safe_load((Path(__file__).parent / "release/data/keys.yaml").read_text())


def _objects_at(value, steps):
    if isinstance(value, list):
        for item in value:
            yield from _objects_at(item, steps)
    elif isinstance(value, dict) and not steps:
        yield value
    elif isinstance(value, dict):
        for child in value.values() if steps[0] == "*" else [value.get(steps[0])]:
            yield from _objects_at(child, steps[1:])


def assert_has_released_keys(name, document):
    """`name` is a section of `release/data/keys.yaml`. For a JSONL file, `document` is the list of its lines."""
    missing = []
    for path, keys in _released()[name].items():
        found = set().union(*_objects_at(document, path.split(".")[1:]))
        missing += [f"{path}.{key}" for key in keys if key not in found]
    assert not missing, f"{name} lacks keys that the release wrote: {', '.join(missing)}"
