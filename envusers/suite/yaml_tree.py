"""Reads YAML as a tree in which each node knows its line, and a scalar stays the text that was typed.

YAML 1.1 reads `1:30` as 90, `no` as false and `007` as 7, but `1e3` as text. Here, the key decides the type.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson
import yaml

from envusers.core.errors import SetupError, did_you_mean
from envusers.core.text import one_line

_LARGEST_FILE = 2**20
_MOST_VALUES = 200_000
_MOST_TEXT = 16 * 2**20
_DEEPEST = 40
_PLAIN = "plain"
_TAGS = (_PLAIN, *(f"tag:yaml.org,2002:{name}" for name in ("str", "seq", "map")))
_NULLS = ("", "~", "null", "Null", "NULL")
_JSON_NUMBER = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d+)?([eE][-+]?\d{1,2})?", re.ASCII)


@dataclass(frozen=True)
class Node:
    value: "str | list[Node] | dict[str, Node]"
    place: str
    """This is `file:line`. The value of a key has the key's line."""
    plain: bool = False
    """Whether it is a scalar without quotes."""

    def mistake(self, problem: str) -> SetupError:
        return SetupError(f"{self.place}: {problem}")

    @property
    def null(self) -> bool:
        return self.plain and self.value in _NULLS

    def text(self, what: str) -> str:
        if not isinstance(self.value, str) or self.null:
            raise self.mistake(f"{what} needs one value")
        return self.value

    def items(self) -> list["Node"]:
        """A single value counts as a list of one."""
        return [] if self.null else self.value if isinstance(self.value, list) else [self]

    def fields(self, what: str, known: tuple[str, ...] | None = None) -> dict[str, "Node"]:
        """Return a mapping's keys in lower case and with underscores. `known` lists the only valid ones."""
        if self.null:
            return {}
        if not isinstance(self.value, dict):
            raise self.mistake(f"{what} must be 'key: value' pairs, with a space after each colon")
        fields: dict[str, Node] = {}
        for typed, node in self.value.items():
            key = typed.strip().lower().lstrip("-").replace("-", "_")
            if key in fields:
                raise node.mistake(f"{typed!r} is given twice, first at {fields[key].place}: remove one")
            if known is not None and key not in known:
                hint = did_you_mean(key, known) or f"; use {', '.join(known)}"
                raise node.mistake(f"unknown key {typed!r} in {what}{hint}")
            fields[key] = node
        return fields

    def data(self) -> Any:
        """Convert to JSON data. Only what JSON itself would read as a number, a boolean or null becomes one."""
        if isinstance(self.value, dict):
            return {key: node.data() for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.data() for node in self.value]
        if self.null:
            return None
        if self.plain and (self.value.lower() in ("true", "false") or _JSON_NUMBER.fullmatch(self.value)):
            return orjson.loads(self.value.lower())
        return self.value


class _Composer(yaml.BaseLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and implicit[0]:
            return _PLAIN
        return super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]


def read_documents(path: Path) -> list[Node]:
    """Return the file's documents that are not empty. Nothing is constructed from tags. Raises SetupError."""
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
        if len(content) > _LARGEST_FILE:
            raise SetupError(f"{path}: a suite is at most 1 MiB: move reset data and actions to files of their own")
        builder = _Builder(path)
        documents = [builder.build(root, root, 0) for root in yaml.compose_all(content, _Composer)]
    except OSError as error:
        raise SetupError(f"{path}: cannot be read ({error.strerror})") from None
    except RecursionError:
        raise SetupError(f"{path}: it is nested too deeply") from None
    except yaml.reader.ReaderError as error:
        raise SetupError(f"{path}: not text at position {error.position} ({error.reason}): save it as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = one_line(", ".join(filter(None, (error.context, error.problem))))
        hint = "use spaces, since YAML forbids tabs" if "'\\t'" in problem else "check the indentation and the quotes"
        if error.problem_mark and "\xa0" in (error.problem_mark.buffer or ""):
            hint = "the file holds no-break spaces, as text copied from a web page does: replace them with plain ones"
        raise SetupError(f"{path}:{line}: not valid YAML ({problem}): {hint}") from None
    return [document for document in documents if not document.null]


class _Builder:
    """Expands aliases and merges, within bounds."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._values = self._characters = 0

    def build(self, node: yaml.Node, named_by: yaml.Node, depth: int) -> Node:
        place = f"{self._path}:{named_by.start_mark.line + 1}"
        self._values += 1
        self._characters += len(node.value)
        if self._values > _MOST_VALUES or self._characters > _MOST_TEXT or depth > _DEEPEST:
            raise SetupError(f"{place}: too large or too deep once aliases are expanded: does one contain itself?")
        if node.tag not in _TAGS:
            raise SetupError(f"{place}: the tag {one_line(node.tag)!r} is not allowed: write a plain value")
        if isinstance(node, yaml.SequenceNode):
            return Node([self.build(item, item, depth + 1) for item in node.value], place)
        if isinstance(node, yaml.MappingNode):
            return Node(dict(self._pairs(node, depth + 1)), place)
        if re.search("[\0\ud800-\udfff]", node.value):
            raise SetupError(f"{place}: the text holds an escape that is not a valid character: remove it")
        return Node(node.value, place, node.tag == _PLAIN)

    def _pairs(self, mapping: yaml.MappingNode, depth: int) -> Iterator[tuple[str, Node]]:
        """Merged pairs come first, so that the mapping's own replace them."""
        own: dict[str, Node] = {}
        for key, value in mapping.value:
            name, node = self.build(key, key, depth), self.build(value, key, depth)
            if not isinstance(name.value, str):
                raise name.mistake('a key must be text; put a value that starts with a brace, as "{port}", in quotes')
            if name.value in own:
                raise node.mistake(f"{name.value!r} is given twice, first at {own[name.value].place}: remove one")
            own[name.value] = node
        for merged in reversed(own.pop("<<").items() if "<<" in own else []):
            if not isinstance(merged.value, dict):
                raise merged.mistake("<< merges a mapping, as in <<: *common")
            yield from merged.value.items()
        yield from own.items()
