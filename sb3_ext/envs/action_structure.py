"""Taking the actions of a ``Dict`` or ``Tuple`` space apart, and putting them together again.

The innermost spaces are the *parts*. Each is a *choice* (``Discrete``, ``MultiDiscrete`` or ``MultiBinary``) or an
*amount* (``Box``), and its key is its path, such as ``"on"``, ``"0"`` or ``"pump/load"``. As in Gymnasium, a batch of
actions has the space's own structure, with a row for each action in each part. ``actions.py`` turns the parts into the
flat arrays that networks and buffers hold.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_ext.envs.flattening import parts_of
from sb3_ext.envs.space_checks import UnsupportedSpaceError

DISCRETE_SPACES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
STRUCTURED_SPACES = (spaces.Dict, spaces.Tuple)


def has_only_choices(space: spaces.Space) -> bool:
    """Whether an action space is discrete, or all its parts are."""
    return all(isinstance(part, DISCRETE_SPACES) for _, part in parts_of(space))


def check_same_order(models_space: object, other_space: object, other: str = "the environment") -> None:
    """Raise if two ``Dict`` spaces have the same keys in another order, which Gymnasium would count as equal.

    The order decides which of a network's outputs, and which entries of a mask, belong to each part.
    """
    if not (isinstance(models_space, STRUCTURED_SPACES) and isinstance(other_space, STRUCTURED_SPACES)):
        return
    models_keys = [key for key, _ in parts_of(models_space)]
    other_keys = [key for key, _ in parts_of(other_space)]
    if models_keys != other_keys and sorted(models_keys) == sorted(other_keys):
        raise ValueError(
            f"The model's action has its parts in the order {models_keys}, and that of {other} in {other_keys}. Give "
            "both spaces one order. A `Dict` keeps that of a list of pairs."
        )


class DictBatch(dict):
    """A batch of ``Dict`` actions. ``batch[i]`` gives one of them, because SB3's own ``DummyVecEnv`` asks that way."""

    def __missing__(self, key: object) -> Any:
        if not isinstance(key, int):
            raise KeyError(key)
        return action_at(self, key)


def action_at(batch: Any, index: int) -> Any:
    """Take one action out of a batch, which may be an array or have a structure."""
    if isinstance(batch, Mapping):
        return {key: action_at(part, index) for key, part in batch.items()}
    if isinstance(batch, tuple):
        return tuple(action_at(part, index) for part in batch)
    return batch[index]


def stack_actions(actions: Sequence[Any]) -> Any:
    """Make a batch of single actions, which may be arrays or have a structure."""
    first = actions[0]
    if isinstance(first, Mapping):
        return {key: stack_actions([action[key] for action in actions]) for key in first}
    if isinstance(first, tuple) and not all(np.isscalar(part) for part in first):  # Numbers may be a `Box`'s entries.
        return tuple(stack_actions(parts) for parts in zip(*actions, strict=True))
    return np.asarray(actions)


class ActionStructure:
    """The parts of a ``Dict`` or ``Tuple`` action space, by key and in the space's order."""

    def __init__(self, space: spaces.Space):
        self.space = space
        parts = list(parts_of(space))
        self.parts: dict[str, Any] = dict(parts)
        if not parts or len(self.parts) < len(parts):
            raise UnsupportedSpaceError(f"The action space {space} needs at least one part, and a key for each")
        for key, part in parts:
            _check_part(key, part)
        self.sizes = [int(np.prod(part.shape)) for part in self.parts.values()]  # The entries of each part.

    def split(self, actions: object, source: str) -> list[Any]:
        """Return what an action, or a batch, has for each part. The values themselves are not checked.

        :param source: What gave the actions, as the subject of an error message.
        """
        if isinstance(actions, Mapping) and actions.keys() == self.parts.keys():  # An .npz file has them by path.
            return [actions[key] for key in self.parts]
        try:
            return list(_values_of_parts(self.space, actions))
        except LookupError:
            raise ValueError(
                f"{source} gave {actions!r:.200}, which does not have the structure of {self.space}. Give that "
                "structure once, with a row for each observation in each of its parts."
            ) from None

    def flat_dict(self, actions: object, source: str) -> dict[str, Any]:
        """Return an action, or a batch, as a dict by the parts' keys, as recordings hold it. ``split`` accepts that."""
        return dict(zip(self.parts, self.split(actions, source), strict=True))

    def join(self, values: Sequence[np.ndarray], is_batch: bool = True) -> Any:
        """Build a batch in the space's structure from each part's ``(B, entries)`` values, or else a single action."""
        shaped = []
        for part, rows in zip(self.parts.values(), values, strict=True):
            rows = rows.astype(part.dtype).reshape(-1, *part.shape)
            if isinstance(part, spaces.Box):  # Rounding may have passed a bound.
                rows = np.minimum(np.maximum(rows, part.low), part.high)
            shaped.append(rows if is_batch else rows[0])
        return _nest(self.space, iter(shaped), DictBatch if is_batch else dict)

    def entries(self, actions: object, source: str) -> np.ndarray:
        """Lay the parts of a batch side by side, as a table has them: ``(B, entries)``."""
        parts = zip(self.split(actions, source), self.sizes, strict=True)
        return np.hstack([np.reshape(values, (-1, size)) for values, size in parts])

    def by_key(self, entries: np.ndarray) -> dict[str, np.ndarray]:
        """Undo ``entries``, without checking or rounding any value. ``split`` accepts the result."""
        return dict(zip(self.parts, self.cut(entries), strict=True))

    def cut(self, entries: np.ndarray) -> list[np.ndarray]:
        """Cut ``(B, entries)`` into the columns of each part."""
        return np.split(entries, np.cumsum(self.sizes)[:-1], axis=1)


def _check_part(key: str, part: spaces.Space) -> None:
    is_amount = isinstance(part, spaces.Box) and part.is_bounded() and np.issubdtype(part.dtype, np.floating)
    if not (is_amount or isinstance(part, DISCRETE_SPACES)) or 0 in (part.shape or ()):
        raise UnsupportedSpaceError(
            f"The part `{key}` of the action space is {part}. Each part must be a Discrete, a MultiDiscrete, a "
            "MultiBinary, or a Box of floats with finite bounds, and must have at least one entry."
        )


def _values_of_parts(space: spaces.Space, value: Any) -> Iterator[Any]:
    """Yield the value of each part. Raise a ``LookupError`` if ``value`` does not have the space's structure."""
    if isinstance(space, spaces.Dict):
        if not isinstance(value, Mapping) or value.keys() != space.spaces.keys():
            raise LookupError
        for key, child in space.items():
            yield from _values_of_parts(child, value[key])
    elif isinstance(space, spaces.Tuple):
        if isinstance(value, np.ndarray) and value.ndim == 2:  # From `stack_actions`: a column for each part.
            value = list(value.T)
        if not isinstance(value, tuple | list) or len(value) != len(space):
            raise LookupError
        for child, child_value in zip(space, value, strict=True):
            yield from _values_of_parts(child, child_value)
    else:
        yield value


def _nest(space: spaces.Space, values: Iterator[np.ndarray], dict_class: type[dict]) -> Any:
    """Put the parts' values, which come in order, into the space's structure."""
    if isinstance(space, spaces.Dict):
        return dict_class({key: _nest(child, values, dict) for key, child in space.items()})
    if isinstance(space, spaces.Tuple):
        return tuple(_nest(child, values, dict) for child in space)
    return next(values)
