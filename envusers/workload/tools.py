"""A server's tools, and which of them may do lasting harm."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from envusers.core.text import counted, listed, one_line

_NAMED_TOOLS = 12
_DEEPEST_SCHEMA = 200
_WORD_BREAK = re.compile(r"[\W_\d]+|(?<=[a-z])(?=[A-Z])")
_HARMFUL_NAME = re.compile(
    r"\b(?:(?:delete|purge|destroy|wipe|erase|remove|truncate|terminate)(?!d\b|ed\b)|drop(?! ?down|ped)|shut ?down"
    r"|(?:del|rm|rmdir|unlink|clear|flush|kill|reboot|restart|power ?off)\b)"
)
_HARMFUL_DESCRIPTION = re.compile(
    r"(?P<denied>(?:\bnot|\bnever|\bcannot|n't) (?:\w+ )?)?(?<![\w-])"
    r"(?:(?:delete|drop|purge|destroy|wipe|erase)s?|shuts? ?(?:\w+ ){0,2}down|irreversibl[ey]"
    r"|(?:be|is|are) (?:\w+ly )?(?:deleted|dropped|purged|destroyed|wiped|erased)"
    r"|(?:^|permanently )(?:remove|clear|kill|terminate)s?|(?:remove|clear|kill|terminate)s? (?:all|every\w*))(?![\w-])"
)


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    input_schema: Any
    description: str = ""
    destructive: bool | None = None
    """What the server or its protocol declares about the tool. It is None if they say nothing."""
    output_schema: Any = None
    needs_task: bool = False
    """Whether MCP runs it only as a task, whose result is fetched with a second request."""
    is_from_fastmcp: bool = False

    def __iter__(self) -> Iterator[Any]:
        """With this, `dict(tools)` gives each schema by its tool's name."""
        return iter((self.name, self.input_schema))


def may_do_harm(tool: Tool) -> bool:
    """Whether a generated call of the tool needs the user's consent. Without a declaration, its words decide."""
    if tool.destructive is not None:
        return tool.destructive
    if _HARMFUL_NAME.search(_WORD_BREAK.sub(" ", tool.name).lower()):
        return True
    description = " ".join(tool.description.lower().split())
    return any(not found["denied"] for found in _HARMFUL_DESCRIPTION.finditer(description))


def describe_left_out(names: Collection[str]) -> str:
    """A sentence on the tools that `may_do_harm` has kept out of the generated calls."""
    shown = [one_line(name, 60) for name in sorted(names)[:_NAMED_TOOLS]]
    shown += [f"{len(names) - _NAMED_TOOLS:,} more"] * (len(names) > _NAMED_TOOLS)
    return (
        f"Generated calls leave out {counted(len(names), 'tool')} that may do lasting harm: {listed(shown)}. "
        "If the server's data can be thrown away, give --allow-destructive, or name tools in --tool-weights."
    )


def cut_deep_parts(schema: Any, levels: int = _DEEPEST_SCHEMA) -> Any:
    """Return the schema without the parts that are too deep to encode. No generated value reaches them."""
    if isinstance(schema, dict):
        return {key: cut_deep_parts(part, levels - 1) for key, part in schema.items()} if levels > 0 else {}
    if isinstance(schema, list):
        return [cut_deep_parts(part, levels - 1) for part in schema] if levels >= 0 else []
    return schema
