"""The examples in the docs work, and the references are complete."""

import itertools
import json
import re
import shlex
import sys

import pytest
from reference import current_pages
from running import FAST, ROOT

from envusers.cli.main import main
from envusers.core.catalogue import LATENCY_STATISTICS, METRICS
from envusers.core.errors import FAILURE_KINDS
from envusers.core.options import flag
from envusers.core.records import OPERATIONS, OUTCOMES, EpisodeRecord, FailureRecord
from envusers.core.results import CallSummary, RunDescription, StepSummary, Summary, TimeRow
from envusers.core.server_figures import PEAK_FIGURES, SERVER_FIGURES
from envusers.core.settings import Settings

PAGES = {path.name: path for path in (*sorted(ROOT.glob("docs/*.md")), ROOT / "README.md", ROOT / "CONTRIBUTING.md")}
PAGES["benchmarks"] = ROOT / "benchmarks/README.md"
INDEX = PAGES["index"] = ROOT / "docs/README.md"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.S | re.M)


def commands():
    """The words after `envusers` in every shell example."""
    lines = (line for page in PAGES for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines())
    found = (re.search(r"(?:^|[ /])envusers (\w+ .*?)(?: &)?$", line) for line in lines if not line.startswith("#"))
    return [shlex.split(match[1], comments=True) for match in found if match]


@pytest.mark.parametrize(
    ("page", "number"), [(p, n) for p in ("README.md", "users.md") for n in range(len(blocks(p, "python")))]
)
def test_locustfiles_run_against_the_bundled_server(cli, page, number):
    run = cli.run(cli.write("example.py", blocks(page, "python")[number]), "-u", 2, *FAST)
    assert (run.code, run.summary["episodes"]["ok"], run.summary["agent_errors"]) == (0, 2, 0)


def test_every_run_command_has_valid_options(cli):
    """They ask for thousands of sessions and for other machines, so they are checked and not played."""
    check = cli.write(
        "check.py",
        """
        import json, sys

        from envusers import OpenEnvUser
        from locust.argument_parser import get_parser
        from envusers.analysis.thresholds import parse_thresholds
        from envusers.launch.command import locust_command
        from envusers.core.settings import Settings
        from envusers.workload.schedule import choose_schedule

        for words in json.loads(sys.argv[1]):
            options = get_parser().parse_args(locust_command([w for w in words if not w.endswith(".py")])[4:])
            settings = Settings.from_options(vars(options))
            parse_thresholds(settings.threshold)
            schedule = choose_schedule(settings, seed=0, timed=bool(options.run_time), steered=not options.headless)
            schedule.check_size(options.num_users or 1)
        """,
    )
    runs = [words[1:] for words in commands() if words[0] == "run"]
    assert len(runs) > 10
    assert cli.spawn(sys.executable, check, json.dumps(runs)).wait().code == 0


def test_every_other_command_has_the_options_that_the_docs_give_it(capsys):
    def help_of(name):
        with pytest.raises(SystemExit, match=r"^0$"):
            sys.exit(int(main([name, "--help"])))
        return capsys.readouterr().out

    for name, *words in (words for words in commands() if words[0] != "run"):
        known = help_of(name) + (help_of("run") if (ROOT / "envusers/studies" / name).is_dir() else "")
        assert [word for word in words if re.fullmatch(r"--[\w-]+", word) and word not in known] == []


def test_the_examples_from_python_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOCUST_MAX_LAG_MS", "0")
    names = {}
    exec("\n".join(blocks("python.md", "python")), names)
    assert len(names["episodes"]) == 16


def test_the_help_leads_with_the_first_commands_and_lists_them_all(capsys):
    main([])
    listed = re.findall(r"^  (\w+)  +\w", capsys.readouterr().out, re.M)
    assert listed[:3] == ["check", "run", "preflight"]
    modules = {path.stem for path in ROOT.glob("envusers/cli/*.py") if "\ndef main(" in path.read_text()}
    studies = {path.parent.name for path in ROOT.glob("envusers/studies/*/study.py")}
    assert set(listed) == {"serve", *modules, *studies} - {"main"}


def test_the_help_shows_the_usual_options_first(capsys):
    def groups_of(name):
        assert main([name, "--help"]) == 0
        paragraphs = capsys.readouterr().out.split("\n\n")
        return [found for text in paragraphs if (found := re.findall(r"^  (?:-\w(?: \S+)?, )?(--[\w-]+)", text, re.M))]

    needed = {"--host", "--env", "--server-command", "--replay", "--reset-data", "--group-size"}
    usual, *rest = groups_of("run")
    assert len(usual) == 12 and needed < set(usual)
    listed = [*usual, *itertools.chain(*rest)]
    assert all(listed.count(flag(name)) == 1 for name in Settings.model_fields)
    own, of_runs = groups_of("soak")
    assert "--waves" in own and needed < set(of_runs)
    assert not {"--group-size", "--env"} & set(itertools.chain(*groups_of("sweep")))


def test_the_generated_reference_is_current():
    assert [path.name for path, text in current_pages() if path.read_text() != text] == [], "run `make docs`"


def test_the_page_on_files_names_every_key():
    named = set(re.findall(r"`(\w+)`", PAGES["files.md"].read_text()))
    types = (RunDescription, Summary, CallSummary, StepSummary, TimeRow, EpisodeRecord, FailureRecord)
    keys = {*(key for each in types for key in each.__annotations__), *PEAK_FIGURES, *(f.key for f in SERVER_FIGURES)}
    assert keys - named == set()


def test_the_reference_names_every_metric():
    names = set(re.findall(r"`(\w+\.\w+)`", "".join(re.findall(r"^\| `[^|]*", PAGES["metrics.md"].read_text(), re.M))))
    for word, values in {
        "OPERATION": OPERATIONS,
        "STAT": LATENCY_STATISTICS,
        "OUTCOME": OUTCOMES,
        "KIND": FAILURE_KINDS,
    }.items():
        names = {name.replace(word, value) for name in names for value in values}
    assert names == set(METRICS)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere_and_the_index_lists_every_page():
    broken = []
    for path in PAGES.values():
        for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", path.read_text()):
            target = path.parent / (link or path.name)
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{path.name}: {link}#{anchor}")
    assert broken == []
    assert [
        path.name for path in ROOT.glob("docs/*.md") if path != INDEX and f"({path.name})" not in INDEX.read_text()
    ] == []
