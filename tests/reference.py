"""Writes the manual's tables of options and findings from the code. `make docs` runs this."""

import re
from pathlib import Path

from envusers.server_fixture.options import build_parser

from envusers.cli.main import COMMANDS
from envusers.cli.run import help_parser
from envusers.cli.study import study_parser
from envusers.core.finding_codes import CODES
from envusers.studies.base import study_named

ROOT = Path(__file__).parent.parent
_GENERATED = re.compile(r"(?<=<!--generated:by-make-docs-->\n).*(?=<!--generated:end-->\n)", re.S)
_CODE = re.compile(r"`[^`]*`|(?<![\w-])--?[a-z][a-z-]*|[\w./]*[*<][\w<>=/-]*|\{\w*\}")
_SEVERITIES = {"fail": "Failures", "invalid": "Invalid, or cannot tell", "warning": "Warnings", "note": "Notes"}


def section(heading, subject, rows):
    """Rows are pairs of names and plain text."""
    lines = [heading, "", f"| {subject} | Meaning |", "|---|---|"]
    for names, text in rows:
        cells = ", ".join(f"`{name}`" for name in names), _CODE.sub(lambda code: f"`{code[0].strip('`')}`", text)
        lines.append("| {} | {} |".format(*(cell.replace("|", "\\|") for cell in cells)))
    return "\n".join(lines) + "\n\n" if len(lines) > 4 else ""


def option_section(heading, group):
    def row(action):
        value = "" if action.nargs == 0 else action.metavar or "|".join(action.choices or [action.dest.upper()])
        *others, last = action.option_strings
        return [*others, f"{last} {value}".strip()], action.help.replace("%%", "%") + " Required." * action.required

    return section(heading, "Option", (row(it) for it in group._group_actions if it.dest != "help"))


def groups_of(parser):
    return parser._action_groups[2:]  # The first two are argparse's own.


def options():
    yield from (option_section(f"## {group.title}", group) for group in groups_of(help_parser()))
    for name in COMMANDS:
        if (ROOT / "envusers/studies" / name / "study.py").exists():
            yield option_section(f"## {name}", groups_of(study_parser(study_named(name)))[0])
    yield f"## serve\n\nThese are for [the bundled server](server.md), also in `--fixture`. {build_parser().epilog}\n\n"
    yield from (option_section(f"### {group.title.capitalize()}", group) for group in groups_of(build_parser()))


def findings():
    for severity, title in _SEVERITIES.items():
        rows = [([code], CODES[code].meaning) for code in sorted(CODES) if CODES[code].severity == severity]
        yield section(f"## {title}", "Code", rows)


def current_pages():
    """Each generated page's path, with the text that it should have."""
    for write in (options, findings):
        path = ROOT / "docs" / f"{write.__name__}.md"
        before, after = _GENERATED.split(path.read_text())
        yield path, "".join([before, "\n", *write(), after])


if __name__ == "__main__":
    for path, text in current_pages():
        path.write_text(text)
