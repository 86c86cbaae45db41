"""Writes the tables of `docs/options.md` from the declarations of the options. `make docs` runs this."""

import re
from pathlib import Path

from envusers.core.options import flag
from envusers.core.settings import Settings

PAGE = Path(__file__).parent.parent / "docs/options.md"
_FIRST_OF_A_TABLE = ("min_turns", "shape", "hosts", "threshold")
_TABLE = re.compile(r"(?<=\| Option \| Meaning \|\n\|---\|---\|\n)(?:\|.*\n)+")
_CODE = re.compile(r"`[^`]*`|--[a-z][a-z-]+|[\w./]*[*<][\w<>=/-]*")


def with_current_tables(page):
    tables = []
    for name, keywords in Settings.arguments():
        if name in _FIRST_OF_A_TABLE:
            tables.append("")
        option = f"{flag(name)} {keywords.get('metavar', '')}".strip().replace("|", "\\|")
        meaning = _CODE.sub(lambda code: f"`{code[0].strip('`')}`", keywords["help"].replace("%%", "%"))
        tables[-1] += f"| `{option}` | {meaning} |\n"
    between = _TABLE.split(page)
    return "".join(text + table for text, table in zip(between, [*tables, ""], strict=True))


if __name__ == "__main__":
    PAGE.write_text(with_current_tables(PAGE.read_text()))
