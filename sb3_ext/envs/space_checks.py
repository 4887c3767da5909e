"""Spaces that cannot work, refused by name before they fail somewhere inside SB3 or torch."""

import warnings
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import nn

from sb3_ext.envs.flattening import as_plain, parts_of

_FLATTEN = "Gymnasium's `FlattenObservation` wrapper turns it into one that works."


class UnsupportedSpaceError(ValueError, AssertionError):
    """Also an ``AssertionError``, which is what code written for SB3 expects."""


def _parts(space: spaces.Space) -> list[Any]:
    return list(space.spaces.values()) if isinstance(space, spaces.Dict) else [space]


def check_storable(space: spaces.Space | None) -> None:
    parts = dict(parts_of(space)) if isinstance(space, spaces.Space) else {}
    unread = {key: part for key, part in parts.items() if as_plain(part) is None}
    for key, part in unread.items():
        if isinstance(part, spaces.Text | spaces.Sequence | spaces.Graph | spaces.OneOf) or len(unread) == len(parts):
            raise UnsupportedSpaceError(
                f"The observation space has a {type(part).__name__}, which is no array of one shape. Encode it as one "
                "in a wrapper, or drop it with Gymnasium's `FilterObservation`."
            )
        warnings.warn(
            f"The model does not see `{key}` in the observations, since a {type(part).__name__} is no array. If the "
            "best action depends on it, encode it as one in a wrapper.",
            stacklevel=2,
        )


def check_for_built_in_networks(observation_space: Any, action_space: Any, counts_from_start: bool) -> None:
    """:param counts_from_start: Whether the networks take discrete observations that do not count from 0."""

    def is_odd(space: Any) -> bool:
        return 0 in (space.shape or ()) or (isinstance(space, spaces.MultiDiscrete) and len(space.shape) != 1)

    for part in _parts(observation_space):
        is_scalar = isinstance(part, spaces.Box) and not part.shape
        if is_odd(part) or is_scalar or (np.any(getattr(part, "start", 0)) and not counts_from_start):
            raise UnsupportedSpaceError(f"This policy cannot read the observation space {part}. {_FLATTEN}")
    if isinstance(observation_space, spaces.Dict):
        keys, taken = list(observation_space), dir(nn.ModuleDict())
        if not keys or any(not isinstance(key, str) or "." in key or key in ("", *taken) for key in keys):
            raise UnsupportedSpaceError(
                f"The keys of the observation space name torch modules, which {keys} cannot: rename them, to text "
                "that has no dot and is no attribute of a module."
            )
    if is_odd(action_space) or (isinstance(action_space, spaces.MultiBinary) and not isinstance(action_space.n, int)):
        raise UnsupportedSpaceError(f"The action space {action_space} must have entries, in one flat row if discrete")
