"""Converting actions between their three forms.

- The *environment's* form is that of its action space.
- The *stored* form is what a replay buffer holds. Discrete actions are numbered as in the environment. Continuous
  actions are flat, and scaled to [-1, 1], as SB3 stores them.
- The *networks'* form of a continuous action is the stored one. That of a discrete action is a *column*: an index into
  a network's outputs, or into an action mask.

Each entry of a ``MultiDiscrete`` or ``MultiBinary`` action is a *branch*, and has columns of its own. For
``MultiDiscrete([2, 3])``, columns 0 and 1 are the choices of the first branch, and columns 2 to 4 those of the second.

The stored form of a ``Dict`` or ``Tuple`` action is flat as well: that of a ``MultiDiscrete`` if the action has only
choices, and otherwise that of a ``Box``. A converter's ``space`` is that flat space, which networks and buffers get.

``actions_for`` gives the converter for a space, and all converters have the same main methods. Shapes: ``B`` actions
in a batch, ``A`` columns, ``N`` branches, ``D`` entries of a continuous action.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from sb3_ext.envs.action_structure import DISCRETE_SPACES, STRUCTURED_SPACES, ActionStructure, has_only_choices
from sb3_ext.envs.flattening import parts_of
from sb3_ext.envs.observations import all_finite
from sb3_ext.envs.space_checks import UnsupportedSpaceError
from sb3_ext.utils.jit import kernel
from sb3_ext.utils.type_aliases import Observations

# A continuous action may exceed its range by this share of the larger bound, which allows for rounding in float32.
_BOUND_TOLERANCE = 1e-5


def branch_sizes(space: Any) -> list[int]:
    """List how many choices each branch of a discrete action space has. ``Discrete`` has one branch."""
    if isinstance(space, STRUCTURED_SPACES):
        return [size for _, part in parts_of(space) for size in branch_sizes(part)]
    if isinstance(space, spaces.MultiBinary):
        return [2] * int(np.prod(space.shape))
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    return space.nvec.ravel().tolist()


class _Converter:
    """What all converters have. The defaults suit a space that is neither a ``Dict`` nor a ``Tuple``."""

    space: Any
    structure: ActionStructure | None = None

    @property
    def flat(self) -> Any:
        """The converter for ``space``, which takes and gives actions without their structure, as a policy does."""
        return self

    def nested(self, actions: np.ndarray) -> Any:
        """Give an action of ``space``, or a batch, the structure that the environment's actions have."""
        return actions

    def from_table(self, entries: np.ndarray) -> object:
        """Turn the action columns of a table, ``(B, entries)``, into what ``from_env`` takes."""
        return entries if self.structure is None else self.structure.by_key(entries)

    def to_table(self, actions: Any) -> np.ndarray:
        """Turn the environment's actions into numbers in the order of a table's action columns."""
        return actions if self.structure is None else self.structure.entries(actions, "`predict`")


class DiscreteActions(_Converter):
    """The converter for a ``Discrete`` space, and the base of that for several branches."""

    shape: tuple[int, ...] = ()  # Of one action: `()` here, and `(N,)` with branches.

    def __init__(self, space: spaces.Space):
        self.space = space
        self.sizes = branch_sizes(space)
        self.n = sum(self.sizes)  # The number of columns.
        # With branches, these two are arrays `(N,)`.
        self.first: Any = 0  # The first column of each branch.
        self.start: Any = int(space.start) if isinstance(space, spaces.Discrete) else 0  # Action = column + start.

    def to_env(self, stored: np.ndarray) -> np.ndarray:
        """Convert stored actions to the environment's form."""
        return stored

    def for_networks(self, stored: np.ndarray) -> np.ndarray:
        """Convert stored actions to columns: ``(B,)``, or ``(B, N)`` with branches."""
        actions = stored.reshape(-1, *self.shape).astype(np.int64, copy=False)
        if self.shape or self.start:  # Otherwise, spare each update a subtraction of 0.
            return actions - self.start
        return actions

    def best(self, scores: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """Find the column of the best allowed action. ``(B, A), (B, A) -> (B,)``."""
        if masks is not None:
            scores = np.where(masks, scores, -np.inf)
        return scores.argmax(axis=1)

    def choose(self, scores: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """Return the best allowed actions for ``scores`` ``(B, A)``, in the stored form."""
        columns = self.best(scores, masks)
        if self.shape or self.start:
            return columns + self.start
        return columns

    def random(self, rng: np.random.Generator, n: int, masks: np.ndarray | None = None) -> np.ndarray:
        """Draw ``n`` actions uniformly from those that ``masks`` ``(n, A)`` allow, in the stored form."""
        if masks is not None:
            return self.choose(rng.random(masks.shape), masks)
        if self.shape:
            choices = rng.integers(self.sizes, size=(n, *self.shape))
            return choices + self.first + self.start
        if type(self.space).sample is not spaces.Discrete.sample:  # The user's space has its own way to sample.
            return np.array([self.space.sample() for _ in range(n)])
        if n == 1:  # This is the draw that `Discrete.sample` would make.
            return np.array([rng.integers(self.n) + self.start])
        # With a size, `rng.integers` takes longer than a small network does to choose.
        columns = (rng.random(n) * self.n).astype(np.int64)
        return columns + self.start if self.start else columns

    def from_env(self, actions: object, n: int, source: str, rows: Sequence[object] | None = None) -> np.ndarray:
        """Check that ``actions`` are ``n`` valid actions of the environment, and convert them to the stored form.

        :param source: What gave the actions, as the subject of an error message.
        :param rows: A label for each action, for error messages, if they come from a table.
        """
        needed_shape = (n, *self.shape)
        accepted_shapes = [needed_shape]
        if len(self.sizes) == 1:
            accepted_shapes += [(n, 1), (n,)]
        array = _as_finite_array(actions, accepted_shapes, source).reshape(needed_shape)

        choices = array - self.start - self.first  # Counted from 0 in each branch.
        is_wrong_entry = (array != np.round(array)) | (choices < 0) | (choices >= self.sizes)
        is_wrong = is_wrong_entry.reshape(n, -1).any(axis=1)
        if is_wrong.any():
            raise _outside_space_error(self.space, array, int(is_wrong.argmax()), source, rows)
        return array.astype(np.int64)


class BranchedActions(DiscreteActions):
    """The converter for ``MultiDiscrete`` and ``MultiBinary``, in which each branch chooses among its own columns."""

    def __init__(self, space: spaces.Space):
        super().__init__(space)
        sizes = np.array(self.sizes)
        self.shape = sizes.shape
        self.first = sizes.cumsum() - sizes
        lowest_actions = np.ravel(getattr(space, "start", 0)).astype(np.int64)
        self.start = lowest_actions - self.first

    @cached_property
    def table(self) -> np.ndarray:
        """The columns of each branch, ``(N, largest size)``. A shorter branch is padded with its last column."""
        last_choices = np.array(self.sizes)[:, None] - 1
        choices = np.minimum(np.arange(max(self.sizes)), last_choices)
        return self.first[:, None] + choices

    def to_env(self, stored: np.ndarray) -> np.ndarray:
        """Convert stored actions to the dtype of the environment's space."""
        return stored.astype(self.space.dtype, copy=False)

    def best(self, scores: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """Find the column of each branch's best allowed choice. ``(B, A), (B, A) -> (B, N)``."""
        if masks is not None:
            scores = np.where(masks, scores, -np.inf)
        return scores.take(self.table, axis=1).argmax(axis=2) + self.first


@kernel
def _map_and_clip(actions: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Compute ``clip(offset + factor * actions, low, high)`` for ``(B, D)``. ``table`` has those four as its rows.

    This runs at every step, where NumPy would take several times as long for so few numbers. A NaN stays a NaN.
    """
    offset, factor, low, high = table
    result = np.empty(actions.shape, table.dtype)
    for row in range(len(actions)):
        for entry in range(len(low)):
            value = offset[entry] + factor[entry] * actions[row, entry]
            if value < low[entry]:
                value = low[entry]
            elif value > high[entry]:
                value = high[entry]
            result[row, entry] = value
    return result


class BoxActions(_Converter):
    """The converter for a ``Box`` space."""

    def __init__(self, space: spaces.Box):
        self.space = space
        self.low = space.low.ravel()
        self.high = space.high.ravel()
        # Each bound is halved first, so that huge bounds do not overflow.
        self.half_range = 0.5 * self.high - 0.5 * self.low
        self.centre = 0.5 * self.high + 0.5 * self.low
        # 1 / half_range. An entry with low == high has only one value, which is stored as 0.
        self.inverse = np.divide(1, self.half_range, out=np.zeros_like(self.half_range), where=self.half_range > 0)

    def to_env(self, stored: np.ndarray) -> np.ndarray:
        """Convert stored actions to the environment's units, within its bounds. ``(B, D) -> (B, *space.shape)``."""
        actions = self._apply(self._unscaling_table, stored)
        return actions.astype(self.centre.dtype, copy=False).reshape(-1, *self.space.shape)

    def clip(self, actions: np.ndarray) -> np.ndarray:
        """Clip one action or a batch, in the environment's units, to the bounds."""
        return self._apply(self._clipping_table, actions).reshape(actions.shape)

    def _apply(self, table: np.ndarray, actions: np.ndarray) -> np.ndarray:
        rows = np.asarray(actions, table.dtype).reshape(-1, self.low.size)
        return _map_and_clip(rows, table)

    @cached_property
    def _unscaling_table(self) -> np.ndarray:
        return self._table(self.centre, self.half_range)

    @cached_property
    def _clipping_table(self) -> np.ndarray:
        return self._table(np.zeros_like(self.centre), np.ones_like(self.centre))

    def _table(self, offset: np.ndarray, factor: np.ndarray) -> np.ndarray:
        """Build a table for ``_map_and_clip``, in one of the two float types that compiled code has."""
        dtype = np.float32 if np.can_cast(self.centre.dtype, np.float32) else np.float64
        return np.array([offset, factor, self.low, self.high], dtype)

    def scale(self, actions: np.ndarray) -> np.ndarray:
        """Convert the environment's actions to the stored form ``(B, D)``, without checking or clipping them."""
        return ((actions.reshape(-1, self.low.size) - self.centre) * self.inverse).astype(np.float32)

    def for_networks(self, stored: np.ndarray) -> np.ndarray:
        """Convert stored actions to float32."""
        return stored.astype(np.float32, copy=False)

    def choose(self, outputs: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """Return an actor's ``outputs`` ``(B, D)``, which are actions in the stored form already."""
        return outputs

    def random(self, rng: np.random.Generator, n: int, masks: np.ndarray | None = None) -> np.ndarray:
        """Draw ``n`` actions uniformly, in the stored form."""
        return (2 * rng.random((n, self.low.size)) - 1).astype(np.float32)

    def from_env(self, actions: object, n: int, source: str, rows: Sequence[object] | None = None) -> np.ndarray:
        """Check ``n`` actions and convert them to the stored form, as ``DiscreteActions.from_env`` does."""
        accepted_shapes = [(n, *self.space.shape), (n, self.low.size)]
        if self.low.size == 1:
            accepted_shapes.append((n,))
        array = _as_finite_array(actions, accepted_shapes, source).reshape(n, -1)

        tolerance = _BOUND_TOLERANCE * np.maximum(np.abs(self.low), np.abs(self.high))
        is_wrong = ((array < self.low - tolerance) | (array > self.high + tolerance)).any(axis=1)
        if is_wrong.any():
            raise _outside_space_error(self.space, array, int(is_wrong.argmax()), source, rows)
        return self.scale(array).clip(-1, 1)


class StructuredChoices(BranchedActions):
    """The converter for a ``Dict`` or ``Tuple`` that has only choices. Each entry of a part is a branch."""

    structure: ActionStructure

    def __init__(self, space: spaces.Space):
        self.structure = ActionStructure(space)
        starts = np.concatenate([_flat_part(part).start for part in self.structure.parts.values()])
        super().__init__(spaces.MultiDiscrete(branch_sizes(space), start=starts))

    @cached_property
    def flat(self) -> BranchedActions:
        return BranchedActions(self.space)

    def nested(self, actions: np.ndarray) -> Any:
        return self.structure.join(self.structure.cut(np.atleast_2d(actions)), is_batch=actions.ndim == 2)

    def to_env(self, stored: np.ndarray) -> Any:
        return self.nested(stored)

    def from_env(self, actions: object, n: int, source: str, rows: Sequence[object] | None = None) -> np.ndarray:
        return np.hstack(_stored_parts(self.structure, self._parts, actions, n, source, rows))

    @cached_property
    def _parts(self) -> list["Actions"]:
        return _converters_of_parts(self.structure)


class MixedActions(BoxActions):
    """The converter for a ``Dict`` or ``Tuple`` whose actions the networks see as a ``Box``.

    An amount keeps its entries and their bounds. A choice gets an entry from -1 to 1 for each of its options, and the
    option with the largest entry is taken.
    """

    structure: ActionStructure

    def __init__(self, space: spaces.Space):
        self.structure = ActionStructure(space)
        self._parts = _converters_of_parts(self.structure)
        self.spans: list[slice] = []  # The entries of each part.
        self.choice_spans: list[tuple[int, int]] = []  # The start and the end of each single choice's options.
        lows = []
        highs = []
        end = 0
        for part in self._parts:
            start = end
            if isinstance(part, BoxActions):
                lows.append(part.low)
                highs.append(part.high)
                end += part.low.size
            else:
                lows.append(np.full(part.n, -1, np.float32))
                highs.append(np.full(part.n, 1, np.float32))
                for n_options in part.sizes:
                    self.choice_spans.append((end, end + n_options))
                    end += n_options
            self.spans.append(slice(start, end))
        low = np.concatenate(lows)
        super().__init__(spaces.Box(low, np.concatenate(highs), dtype=low.dtype.type))

    @cached_property
    def flat(self) -> BoxActions:
        return BoxActions(self.space)

    def nested(self, actions: np.ndarray) -> Any:
        rows = np.atleast_2d(actions)
        values = []
        for part, span in zip(self._parts, self.spans, strict=True):
            values.append(part.choose(rows[:, span], None))  # An amount's converter returns what it is given.
        return self.structure.join(values, is_batch=actions.ndim == 2)

    def to_env(self, stored: np.ndarray) -> Any:
        return self.nested(super().to_env(stored))

    def from_env(self, actions: object, n: int, source: str, rows: Sequence[object] | None = None) -> np.ndarray:
        stored_parts = _stored_parts(self.structure, self._parts, actions, n, source, rows)
        columns = []
        for part, stored in zip(self._parts, stored_parts, strict=True):
            columns.append(stored if isinstance(part, BoxActions) else 2 * action_vectors(part, stored) - 1)
        return np.hstack(columns, dtype=np.float32)

    def as_taken(self, stored: np.ndarray) -> np.ndarray:
        """Return stored actions ``(B, D)`` with 1 for each option that was taken, and -1 for the other options."""
        taken = stored.copy()
        for start, end in self.choice_spans:
            is_taken = stored[:, start:end].argmax(axis=1)[:, None] == np.arange(end - start)
            taken[:, start:end] = np.where(is_taken, 1, -1)
        return taken


Actions: TypeAlias = DiscreteActions | BoxActions


def _flat_part(part: Any) -> Any:
    """Return a space of one axis that has the entries of a part of a ``Dict`` or ``Tuple``."""
    if isinstance(part, spaces.Box):
        return spaces.Box(part.low.ravel(), part.high.ravel(), dtype=part.dtype.type)
    sizes = branch_sizes(part)
    return spaces.MultiDiscrete(sizes, start=np.resize(getattr(part, "start", 0), len(sizes)))


def _converters_of_parts(structure: ActionStructure) -> list[Actions]:
    return [actions_for(_flat_part(part)) for part in structure.parts.values()]


def _stored_parts(
    structure: ActionStructure,
    converters: list[Actions],
    actions: object,
    n: int,
    source: str,
    rows: Sequence[object] | None,
) -> list[np.ndarray]:
    """Check each part of ``n`` structured actions, and convert it to its own stored form."""
    stored = []
    all_values = structure.split(actions, source)
    for (key, part), converter, values in zip(structure.parts.items(), converters, all_values, strict=True):
        source_of_part = f"{source}, in the part `{key}`,"
        size = int(np.prod(part.shape))
        shapes = [(n, *part.shape), (n, size), *([(n,)] if size == 1 else [])]
        array = _as_finite_array(values, shapes, source_of_part).reshape(n, size)
        stored.append(converter.from_env(array, n, source_of_part, rows))
    return stored


def discrete_actions(space: spaces.Space) -> DiscreteActions:
    """Make the converter for an action space that is known to have only choices."""
    if isinstance(space, STRUCTURED_SPACES):
        return StructuredChoices(space)
    return DiscreteActions(space) if isinstance(space, spaces.Discrete) else BranchedActions(space)


def actions_for(space: spaces.Space, needs_box: bool = False) -> Actions:
    """Make the converter for an action space.

    :param needs_box: Whether the networks must see a ``Dict`` or ``Tuple`` as a ``Box`` even if it has only choices.
    """
    if isinstance(space, STRUCTURED_SPACES):
        return MixedActions(space) if needs_box or not has_only_choices(space) else StructuredChoices(space)
    if isinstance(space, DISCRETE_SPACES):
        return discrete_actions(space)
    if isinstance(space, spaces.Box):
        return BoxActions(space)
    raise UnsupportedSpaceError(
        f"Only discrete, Box, Dict and Tuple action spaces are supported, not {space}. Give the environment a "
        "`gymnasium.ActionWrapper` that offers one of those."
    )


def action_vectors(converter: Actions, stored: np.ndarray) -> np.ndarray:
    """Convert stored actions to vectors for regressions and distances: ``(B, D)`` in [-1, 1] or one-hot ``(B, A)``."""
    values = converter.for_networks(stored).reshape(len(stored), -1)
    if isinstance(converter, MixedActions):
        values = converter.as_taken(values)
    if isinstance(converter, BoxActions):
        return values.astype(float)
    one_hot = np.zeros((len(stored), converter.n))
    np.put_along_axis(one_hot, values, 1, axis=1)
    return one_hot


def observation_vectors(space: spaces.Space, observations: Observations) -> np.ndarray:
    """Convert a batch of observations to one vector each, ``(B, size)``. Discrete parts are one-hot, as actions are."""
    if isinstance(observations, dict):
        assert isinstance(space, spaces.Dict)
        return np.hstack([observation_vectors(space[key], observations[key]) for key in space])
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return observations.reshape(len(observations), -1)
    return action_vectors(actions_for(space), observations)


def _as_finite_array(actions: object, accepted_shapes: list[tuple[int, ...]], source: str) -> np.ndarray:
    """Convert ``actions`` to finite float64 numbers in one of ``accepted_shapes``. An error names the first shape."""
    try:
        array = np.asarray(actions, dtype=np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"{source} gave {actions!r:.200}, which is not an array of actions") from None
    if array.shape not in accepted_shapes:
        raise ValueError(
            f"{source} gave actions of shape {array.shape} where {accepted_shapes[0]} is needed: one action for each "
            "observation"
        )
    if not all_finite(array):
        raise ValueError(f"{source} gave a NaN or infinite action")
    return array


def _outside_space_error(
    space: spaces.Space, actions: np.ndarray, index: int, source: str, rows: Sequence[object] | None
) -> ValueError:
    """Make the error that says that ``actions[index]`` is not in ``space``."""
    where = "" if rows is None else f", in row {rows[index]}"
    return ValueError(f"{source} gave the action {actions[index]}, which is outside {space}{where}")
