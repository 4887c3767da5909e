"""Refusing spaces that cannot work, with an error that names the cause, before they fail deep inside SB3 or torch."""

import warnings

import numpy as np
from gymnasium import spaces
from torch import nn

from sb3_ext.envs.flattening import as_plain, parts_of

# Gymnasium's own spaces whose values have no fixed shape. They are refused wherever they occur.
_SPACES_WITHOUT_SHAPE = (spaces.Text, spaces.Sequence, spaces.Graph, spaces.OneOf)


class UnsupportedSpaceError(ValueError, AssertionError):
    """A space cannot be used. This is also an ``AssertionError``, which is what code written for SB3 expects."""


def check_storable(space: spaces.Space | None) -> None:
    """Check that the observations of ``space`` can be kept in arrays.

    A part of a custom kind that is no array, such as MiniGrid's mission text, is left out with a warning, as long as
    some other part remains.
    """
    if not isinstance(space, spaces.Space):
        return
    parts = dict(parts_of(space))
    unreadable = {key: part for key, part in parts.items() if as_plain(part) is None}
    is_nothing_left = len(unreadable) == len(parts)
    for key, part in unreadable.items():
        if isinstance(part, _SPACES_WITHOUT_SHAPE) or is_nothing_left:
            raise UnsupportedSpaceError(
                f"The observation space has a {type(part).__name__}, whose values are not arrays of a fixed shape. "
                "Encode them as such arrays in a wrapper, or drop them with Gymnasium's `FilterObservation`."
            )
        warnings.warn(
            f"The model does not see `{key}` in the observations, since a {type(part).__name__} is not an array. If "
            "the best action depends on it, encode it as an array in a wrapper.",
            stacklevel=2,
        )


def check_for_built_in_networks(
    observation_space: spaces.Space, action_space: spaces.Space, counts_from_start: bool
) -> None:
    """Raise an ``UnsupportedSpaceError`` for spaces that the built-in networks and SB3's cannot handle.

    :param counts_from_start: Whether the networks accept discrete observations whose ``start`` is not 0.
    """
    if isinstance(observation_space, spaces.Dict):
        for part in observation_space.values():
            _check_readable(part, counts_from_start)
        _check_keys(list(observation_space))
    else:
        _check_readable(observation_space, counts_from_start)

    # SB3 needs the `n` of a `MultiBinary` to be a number, and not a shape.
    has_shape_for_n = isinstance(action_space, spaces.MultiBinary) and not isinstance(action_space.n, int)
    if _is_empty_or_discrete_grid(action_space) or has_shape_for_n:
        raise UnsupportedSpaceError(
            f"The action space {action_space} must have at least one entry, and if it is discrete, all its entries in "
            "one flat row, as in `MultiDiscrete([3, 3])` or `MultiBinary(4)`. Reshape actions in an `ActionWrapper`."
        )


def _is_empty_or_discrete_grid(space: spaces.Space) -> bool:
    """Whether ``space`` has no entries, or is a ``MultiDiscrete`` that does not have exactly one axis."""
    return 0 in (space.shape or ()) or (isinstance(space, spaces.MultiDiscrete) and len(space.shape) != 1)


def _check_readable(space: spaces.Space, counts_from_start: bool) -> None:
    """Raise unless a features extractor can read this observation space, or this part of a ``Dict``."""
    is_scalar = isinstance(space, spaces.Box) and not space.shape
    has_unsupported_start = np.any(getattr(space, "start", 0)) and not counts_from_start
    if _is_empty_or_discrete_grid(space) or is_scalar or has_unsupported_start:
        raise UnsupportedSpaceError(
            f"This policy cannot read the observation space {space}. Gymnasium's `FlattenObservation` wrapper turns it "
            "into one that works."
        )


def _check_keys(keys: list[str]) -> None:
    """Raise unless the keys of a ``Dict`` space can name submodules, as they must in SB3's ``CombinedExtractor``."""
    reserved = ("", *dir(nn.ModuleDict()))
    if not keys or any(not isinstance(key, str) or "." in key or key in reserved for key in keys):
        raise UnsupportedSpaceError(
            f"Each key of the observation space becomes the name of a torch module, which does not work for {keys}. "
            "Use at least one key, and only strings that have no dot and are not attributes of a module, as `keys` "
            "and `type` are."
        )
