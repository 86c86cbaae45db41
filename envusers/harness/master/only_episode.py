"""Sets Locust up for --only-episode, and writes the command that plays one episode of a run again."""

import os
import shlex
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from locust.env import Environment

from envusers.core.options import flag, option_words
from envusers.core.secrets import without_credentials
from envusers.core.settings import Settings
from envusers.harness import parent
from envusers.launch.locustfiles import LOCUSTFILES, shortest_name

_LONGEST_COMMAND = 1000
_WITHOUT_EFFECT = {
    *("shape", "rl_steps", "train_time", "hold", "keep", "abort_style", "episodes", "arrival_rate"),
    *("stop_after_turns", "linger", "reset_concurrency", "threshold", "strict", "waive", "max_lag_ms", "gpus"),
    *("server_metrics", "prometheus", "prometheus_selector", "replica_header"),
    *("server_pid", "monitor_url", "stacks", "out", "metrics_port", "web_allow_host", "seed", "only_episode"),
}
"""The options that the command leaves out, because they do not change what a single episode sends."""


def play_with_one_user(environment: Environment, user_classes: Sequence[Any]) -> None:
    """Replace the load that the earlier run's options ask for with one user of each class that plays episodes."""
    options = environment.parsed_options
    assert options is not None
    environment.user_classes, environment.shape_class = list(user_classes), None
    for user_class in user_classes:
        user_class.fixed_count = 1
    options.num_users = options.spawn_rate = len(user_classes)
    options.run_time = None


def episode_command(environment: Environment, settings: Mapping[str, Any], seed: int) -> str | None:
    """Return the command to which `--only-episode N` is added. `settings` must hold no secret.

    There is none for a run that was not started from a command line.
    """
    if (options := environment.parsed_options) is None or not environment.parsed_locustfiles:
        return None
    paths = [Path(path) for path in environment.parsed_locustfiles]
    # A study's probe or locustfile works only inside the study.
    if (parent.asked.spec and parent.asked.spec.probe) or paths[-1].is_relative_to(str(files("envusers") / "studies")):
        return None
    name = shortest_name(",".join(map(str, paths)))
    words = ["envusers", "run", name if name in LOCUSTFILES else ",".join(map(os.path.relpath, paths))]
    words += options.user_classes or []
    if options.host:
        words += ["--host", without_credentials(options.host)]
    for name in ("tags", "exclude_tags"):
        if tags := getattr(options, name):
            words += [flag(name), *tags]
    for name, field in Settings.model_fields.items():
        if name not in _WITHOUT_EFFECT and (value := settings[name]) != field.default:
            words += option_words(name, value)
    # Inline JSON can be pages long.
    command = shlex.join(words)
    return f"{command if len(command) <= _LONGEST_COMMAND else 'envusers run [the same arguments]'} --seed {seed}"
