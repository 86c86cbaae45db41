"""Finds suite files and reads their experiments. Nothing runs unless all of them are valid."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from envusers.analysis.thresholds import parse_thresholds
from envusers.core.errors import SetupError, did_you_mean
from envusers.core.options import flag, split_list
from envusers.core.secrets import without_credentials
from envusers.core.text import one_line
from envusers.launch.warm import WarmProcess
from envusers.servers.commands import DEFAULT_HOST, PORT
from envusers.suite.options import OptionNodes, arguments_of, check_options, read_options, secrets_in_options, whole
from envusers.suite.server import ServerKey, read_server
from envusers.suite.yaml_tree import Node, read_documents

_KEYS = ("run", "options", "thresholds", "matrix", "server", "retries", "stop")
_STOP_KEYS = ("episode_reward_mean", "timesteps_total", "time_total_s")
_LARGEST_MATRIX = 256
_MOST_EXPERIMENTS = 2000
_MOST_RETRIES = 20
_SHOWN_MISTAKES = 20
_LONGEST_LABEL = 40


@dataclass(frozen=True)
class Experiment:
    """One named run. A matrix gives one for each of its cells."""

    name: str
    file: Path
    run: str
    arguments: tuple[str, ...]
    """These are the options for `envusers run`, apart from the host."""
    host: str | None
    server: ServerKey | None
    retries: int
    secrets: tuple[str, ...]


def load_suites(paths: Sequence[str]) -> list[Experiment]:
    """Raises SetupError with every mistake of every file."""
    with WarmProcess() as warm:
        return _load(paths, warm)


def _load(paths: Sequence[str], warm: WarmProcess) -> list[Experiment]:
    mistakes: list[SetupError] = []
    experiments: list[Experiment] = []
    places: dict[str, str] = {}
    for path in _find_files(paths):
        for name, node in _entries(path, mistakes):
            try:
                _reserve_name(name, node, places)
                for experiment in _read_experiment(name, node, path, mistakes, warm):
                    if experiment.name != name:
                        _reserve_name(experiment.name, node, places)
                    experiments.append(experiment)
            except SetupError as error:
                mistakes.append(error)
            if len(places) > _MOST_EXPERIMENTS:
                raise node.mistake(f"that makes more than {_MOST_EXPERIMENTS:,} experiments: run fewer at a time")
    if texts := list(dict.fromkeys(one_line(str(mistake), 800) for mistake in mistakes)):
        heading = [f"{len(texts)} mistakes, so nothing was run:"] if len(texts) > 1 else []
        more = ["..."] if len(texts) > _SHOWN_MISTAKES else []
        raise SetupError("\n  ".join([*heading, *texts[:_SHOWN_MISTAKES], *more]))
    return experiments


def _find_files(paths: Sequence[str]) -> list[Path]:
    files: dict[Path, Path] = {}
    for path in map(Path, paths):
        found = [path]
        if path.is_dir():
            found = sorted(f for f in path.rglob("*") if re.search(r"tests\.ya?ml$", f.name, re.I) and f.is_file())
            if not found:
                raise SetupError(f"there is no *tests.yaml below {path}: rename the suite, or give its own path")
        elif not path.exists():
            hint = did_you_mean(str(path), map(str, path.parent.glob("*")))
            raise SetupError(f"there is no file or folder {str(path)!r}{hint}")
        for file in found:
            files.setdefault(file.resolve(), file)
    return list(files.values())


def _entries(path: Path, mistakes: list[SetupError]) -> list[tuple[str, Node]]:
    entries: list[tuple[str, Node]] = []
    try:
        for document in read_documents(path):
            if not isinstance(document.value, dict):
                raise document.mistake("a suite maps names to experiments: begin with a line such as 'smoke:'")
            entries += document.value.items()
        if not entries:
            raise SetupError(f"{path}: there is no experiment in it")
    except SetupError as error:
        mistakes.append(error)
    return entries


def _reserve_name(name: str, node: Node, places: dict[str, str]) -> None:
    if name in places:
        raise node.mistake(f"the name {name!r} is taken by {places[name]}: rename one")
    places[name] = node.place


def _read_experiment(
    name: str, node: Node, path: Path, mistakes: list[SetupError], warm: WarmProcess
) -> Iterator[Experiment]:
    """Mistakes that leave the rest readable are added to `mistakes`. Others are raised."""
    if not name or name != one_line(name, 120):
        raise node.mistake("an experiment's name is one line of at most 120 characters")
    if node.null or (name.lower() in _KEYS and not isinstance(node.value, dict)):
        raise node.mistake(
            f"{name!r} is not an experiment: give it a name, and indent 'run' and the other keys below it"
        )
    fields, folder = node.fields(f"the experiment {name!r}", _KEYS), path.absolute().parent
    absent = Node("", node.place, plain=True)
    options = read_options(fields.get("options", absent), "options")
    limits, conditions = _read_stop(fields.get("stop", absent))
    matrix = read_options(fields.get("matrix", absent), "matrix")
    for option in limits.keys() & {*options, *matrix}:
        raise limits[option].mistake(f"'stop' sets {flag(option)}, which is also an option: remove one")
    for threshold in fields.get("thresholds", absent).items():
        conditions += split_list(threshold.text("a threshold, in quotes as in 'reset.p95<2s',"))
        try:
            parse_thresholds(split_list(threshold.text("a threshold")))
        except SetupError as error:
            mistakes.append(threshold.mistake(str(error).removeprefix("--")))
    retries = _read_retries(fields["retries"]) if "retries" in fields else 0
    server = read_server(fields["server"], folder) if "server" in fields else None
    for label, cell in _cells(matrix, fields.get("matrix", absent)):
        default = Node("python_env" if "env" in {**options, **cell} else "episodes", node.place)
        run = cell.pop("run", None) or fields.get("run") or default
        merged = _with_host({**options, **cell, **limits}, server, fields.get("server", absent))
        if found := list(check_options(run, merged, folder, warm)):
            mistakes += found
            continue
        arguments = [word for option in merged if option != "host" for word in arguments_of(option, merged[option])]
        arguments += [f"--threshold={condition}" for condition in conditions]
        host = merged["host"].text("--host") if "host" in merged else None
        secrets = tuple(secrets_in_options(merged))
        yield Experiment(name + label, path, run.text("run"), tuple(arguments), host, server, retries, secrets)


def _read_retries(node: Node) -> int:
    if not re.fullmatch(r"\d{1,3}", text := node.text("retries"), re.ASCII) or int(text) > _MOST_RETRIES:
        raise node.mistake(f"retries is a count from 0 to {_MOST_RETRIES}, not {text!r}")
    return int(text)


def _read_stop(node: Node) -> tuple[OptionNodes, list[str]]:
    """Turn RLlib's `stop` rule into options and thresholds."""
    fields = node.fields("stop", _STOP_KEYS)
    texts = {key: whole(value.text(key)) for key, value in fields.items()}
    limits, conditions = {}, []
    for key, option in (("timesteps_total", "stop_after_turns"), ("time_total_s", "run_time")):
        if key in fields:
            if not re.fullmatch(r"0*[1-9]\d{0,11}(\.0*)?", texts[key], re.ASCII):
                raise fields[key].mistake(f"{key} is a whole number above 0, not {texts[key]!r}")
            limits[option] = Node(str(int(float(texts[key]))), fields[key].place)
    if reward := fields.get("episode_reward_mean"):
        conditions.append(f"reward.mean>={texts['episode_reward_mean']}")
        try:
            parse_thresholds(conditions)
        except SetupError:
            raise reward.mistake(f"episode_reward_mean is a number such as 0.5, not {reward.value!r}") from None
    if len(limits) == 2:
        conditions.append(f"turns.per_second>={float(texts['timesteps_total']) / float(texts['time_total_s']):.12g}")
    return limits, conditions


def _cells(matrix: OptionNodes, node: Node) -> Iterator[tuple[str, OptionNodes]]:
    """Yield each combination of the matrix, with the suffix of its name."""
    axes = {name: values.items() for name, values in matrix.items()}
    for name, values in axes.items():
        if not values:
            raise matrix[name].mistake(f"{name} has no values in the matrix: list them, as in [10, 100]")
    if (size := math.prod(map(len, axes.values()))) > _LARGEST_MATRIX:
        raise node.mistake(f"the matrix has {size:,} combinations, and the most is {_LARGEST_MATRIX}: split it")
    for cell in itertools.product(*(enumerate(values, 1) for values in axes.values())):
        chosen = dict(zip(axes, cell, strict=True))
        label = ", ".join(f"{flag(name)[2:]}={_label(name, *value)}" for name, value in chosen.items())
        yield label and f"[{label}]", {name: value for name, (_, value) in chosen.items()}


def _label(name: str, position: int, node: Node) -> str:
    """Return the value itself if it is short and cannot hold a secret, and otherwise its position."""
    text = node.value
    fit = isinstance(text, str) and text == without_credentials(one_line(text, _LONGEST_LABEL)) and "{" not in text
    return str(text) if fit and not any(secrets_in_options({name: node})) else f"#{position}"


def _with_host(options: OptionNodes, server: ServerKey | None, node: Node) -> OptionNodes:
    """Add the host at which the experiment's server will listen."""
    host = options.get("host")
    command = options["server_command"].text("--server-command") if "server_command" in options else ""
    takes_port = PORT in (server.command if server else command)
    if host is not None and (PORT in host.text("--host")) != takes_port:
        raise host.mistake(f"{PORT} must be in both the host and the server command, or in neither")
    if server is None:
        return options
    for option in options.keys() & {"hosts", "server_pid", "server_command"}:
        raise options[option].mistake(f"{flag(option)} cannot go with 'server', which is the one that is tested")
    if host is None and not takes_port:
        raise node.mistake(f"where will the server listen? Put {PORT} in its command, or give 'host' under 'options'")
    return {**options, "host": host or Node(DEFAULT_HOST, node.place)}
