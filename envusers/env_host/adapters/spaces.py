"""Draws actions from Gymnasium's spaces, and turns JSON back into their members."""

import contextlib
import copy
import random
import sys
from collections.abc import Mapping
from typing import Any


def seeded_copy(space: Any, rng: random.Random) -> Any:
    """The space may belong to the class, and the env may draw from it too, so its own generator is left alone."""
    # Seeding replaces a simple space's generator, and changes the parts of a composite one.
    own = copy.copy(space) if hasattr(space, "n") or hasattr(space, "low") else copy.deepcopy(space)
    own.seed(rng.getrandbits(32))
    return own


def sample(space: Any, *holders_of_masks: Any) -> Any:
    """Draw an action. The `action_mask` of the info or of the observation is obeyed."""
    for holder in holders_of_masks:
        if isinstance(holder, Mapping) and (mask := holder.get("action_mask")) is not None:
            # A mask in a form of the env's own is no fault of the env.
            with contextlib.suppress(AssertionError, TypeError, ValueError, AttributeError, KeyError):
                return space.sample(mask if isinstance(mask, tuple | dict) else sys.modules["numpy"].int8(mask))
    return space.sample()


def member(space: Any, value: Any) -> Any:
    parts = getattr(space, "spaces", None)
    if isinstance(parts, Mapping) and isinstance(value, dict):
        return {name: member(parts.get(name), item) for name, item in value.items()}
    if isinstance(parts, tuple) and isinstance(value, list) and len(value) == len(parts):
        return tuple(map(member, parts, value))
    if isinstance(value, list) and getattr(space, "dtype", None) is not None:
        return sys.modules["numpy"].asarray(value, space.dtype)
    return value
