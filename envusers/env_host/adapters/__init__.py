"""The adapters, each of which plays the envs of one framework."""

import importlib
from importlib.metadata import entry_points
from typing import Any

from .base import Adapter, BadEnv
from .plain import adapter_for_name

ENTRY_POINT = "envusers.env_adapters"
_BUILT_IN = {
    "gymnasium": ("frameworks", "Gymnasium"),
    "gem": ("frameworks", "Gem"),
    "textarena": ("frameworks", "TextArena"),
    "skyrl": ("frameworks", "SkyRL"),
    "verifiers": ("verifiers", "adapter_for_version"),
}


def adapter_for(spec: str, kwargs: dict[str, Any]) -> Adapter:
    """Import the env that `--env` names. Raises BadEnv, or whatever the import raises."""
    prefix, _, name = spec.partition(":")
    if not prefix or not name:
        raise BadEnv(f"write it as FILE.py:NAME, MODULE:NAME, or one of {':ID, '.join(_BUILT_IN)}:ID")
    if prefix in _BUILT_IN:
        module, member = _BUILT_IN[prefix]
        make = getattr(importlib.import_module(f".{module}", __package__), member)
    elif registered := entry_points(group=ENTRY_POINT, name=prefix):
        make = next(iter(registered)).load()
    else:
        return adapter_for_name(spec, kwargs)
    adapter: Adapter = make(name, kwargs)
    return adapter
