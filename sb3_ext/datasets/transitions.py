"""Checking recorded arrays against a model's spaces, and bringing them into one form, ``Transitions``.

Logs come in two layouts. With ``next_observations``, each row is a whole transition, and the rows may be in any order.
Without, each row's next observation is in the row below.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.preprocessing import maybe_transpose

from sb3_ext.datasets.sources import NamedArrays, path_in_errors, read_arrays
from sb3_ext.datasets.table_transitions import TableTransitions, layout_of
from sb3_ext.envs import masking
from sb3_ext.envs.actions import Actions, DiscreteActions
from sb3_ext.envs.observations import all_finite, arrays_of, select_rows
from sb3_ext.memory.traces import Filter
from sb3_ext.utils.checks import nearest
from sb3_ext.utils.type_aliases import Observations

# Logs count as shuffled if a larger share of their rows are breaks (see `Transitions.n_breaks`). Logs in episode order
# have a break only where the end of an episode is not marked.
_MAX_BREAK_SHARE = 0.1


class Transitions(NamedTuple):
    """``N`` checked transitions. Each array has a row for each."""

    observations: Observations
    #: As a replay buffer stores them, and not in the environment's units.
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: Observations
    terminated: np.ndarray
    #: True wherever the next row does not continue this one, unless the episode terminated. Then it may be either.
    truncated: np.ndarray
    #: ``(N, 2, n_actions)``: the action masks before and after the step.
    masks: np.ndarray | None
    #: How often the next row does not start where this one ended, though the source marks no end of an episode.
    n_breaks: int = 0
    #: How many steps were taken and did not terminate, but are left out because they have no next observation.
    n_lost: int = 0

    def starts(self) -> np.ndarray:
        """Mark the first row of each episode, ``(N,)``. Raises a ``ValueError`` if the rows are shuffled."""
        if self.n_breaks > _MAX_BREAK_SHARE * len(self.rewards):
            raise ValueError(
                "The rows of `demonstrations` are not in episode order: too few start where the one before ended. "
                "Sort them, and mark the ends of episodes in `terminations` or `truncations`."
            )
        dones = self.terminated | self.truncated
        return np.append(True, dones[:-1])

    def with_traces(self, memory: Filter) -> "Transitions":
        """Add memory traces to the observations, as a model with ``memory`` would have while collecting them."""
        states = memory.along(self.observations, self.actions, self.starts())[1:]
        no_starts = np.zeros(len(self.rewards), bool)
        next_states = memory.advanced(states, no_starts, self.next_observations)
        return self._replace(
            observations=memory.inputs(self.observations, states),
            next_observations=memory.inputs(self.next_observations, next_states),
        )


def checked_transitions(
    source: object, observation_space: spaces.Space, action_format: Actions, use_masking: bool
) -> Transitions:
    """Read anything that ``demonstrations=`` takes, and raise a ``ValueError`` unless it fits these spaces.

    :param use_masking: Whether the source must have action masks. Otherwise they are ignored.
    """
    arrays = read_arrays(source)
    row_labels = source.rows if isinstance(source, TableTransitions) else None
    if isinstance(source, ReplayBuffer):  # It holds actions without any structure.
        action_format = action_format.flat
    elif layout_of(source) is not None:
        arrays["actions"] = action_format.from_table(arrays["actions"])
    with path_in_errors(source):
        transitions = _from_arrays(arrays, observation_space, action_format, use_masking, row_labels)
    if isinstance(source, TableTransitions):
        return transitions._replace(n_lost=source.n_lost)
    return transitions


def _from_arrays(
    arrays: NamedArrays,
    observation_space: spaces.Space,
    action_format: Actions,
    use_masking: bool,
    row_labels: Sequence[object] | None,
) -> Transitions:
    """Do the work of ``checked_transitions``.

    :param row_labels: What error messages call the rows. By default they are numbered from 0.
    """
    if use_masking and masking.is_observed(observation_space, action_format.space):
        arrays = {**_masks_in_observations(arrays), **arrays}
    # A misspelt `next_observations` counts too, and gets an error. Ignoring it would pair rows that may be shuffled.
    has_next = any(name.startswith("next") for name in arrays)
    has_sb3_dones = "dones" in arrays and "terminations" not in arrays
    require_arrays(arrays, _required_names(has_sb3_dones, has_next, use_masking))
    n_rows = np.size(arrays["rewards"])
    if n_rows == 0:
        raise ValueError("`demonstrations` holds no transitions")
    if row_labels is None or len(row_labels) != n_rows:
        row_labels = range(n_rows)

    observations = _checked_observations(arrays["observations"], observation_space, n_rows, "observations")
    actions = action_format.from_env(arrays["actions"], n_rows, "`demonstrations`", row_labels)
    rewards = checked_array(arrays["rewards"], (n_rows,), "rewards")
    terminated, truncated = _checked_episode_ends(arrays, n_rows, has_sb3_dones)
    masks = None
    if use_masking and isinstance(action_format, DiscreteActions):
        names = ["action_masks", "next_action_masks"] if has_next else ["action_masks"]
        masks = np.stack([checked_array(arrays[name], (n_rows, action_format.n), name) for name in names], axis=1) != 0
        _check_actions_are_allowed(action_format.for_networks(actions), masks[:, 0], row_labels)

    if not has_next:  # The observations stand in for the next ones until the rows are paired.
        return _pair_with_rows_below(
            Transitions(observations, actions, rewards, observations, terminated, truncated, masks)
        )
    next_observations = _checked_observations(
        arrays["next_observations"], observation_space, n_rows, "next_observations"
    )
    return _truncate_at_breaks(
        Transitions(observations, actions, rewards, next_observations, terminated, truncated, masks)
    )


def _masks_in_observations(arrays: NamedArrays) -> NamedArrays:
    """Return the action masks that ``Dict`` observations hold, under the names of the masks' own arrays."""
    masks = {}
    for prefix in ("", "next_"):
        observations = arrays.get(f"{prefix}observations")
        if isinstance(observations, dict) and masking.KEY in observations:
            masks[f"{prefix}action_masks"] = observations[masking.KEY]
    return masks


def _required_names(has_sb3_dones: bool, has_next: bool, use_masking: bool) -> list[str]:
    names = ["observations", "actions", "rewards", "dones" if has_sb3_dones else "terminations"]
    if use_masking:
        names.append("action_masks")
    if has_next:
        names.append("next_observations")
    if has_next and use_masking:
        names.append("next_action_masks")
    return names


def _truncate_at_breaks(transitions: Transitions) -> Transitions:
    """Truncate wherever the next row does not start where this one ended, so that n-step returns stop there."""
    is_break = np.zeros(len(transitions.rewards) - 1, bool)
    parts = zip(arrays_of(transitions.observations), arrays_of(transitions.next_observations), strict=True)
    for observations, next_observations in parts:
        differs = observations[1:] != next_observations[:-1]
        is_break |= differs.any(axis=tuple(range(1, differs.ndim)))

    is_marked = (transitions.terminated | transitions.truncated)[:-1]
    return transitions._replace(
        truncated=transitions.truncated | np.append(is_break, True),  # Nothing continues the last row.
        n_breaks=int(np.count_nonzero(is_break & ~is_marked)),
    )


def _pair_with_rows_below(logs: Transitions) -> Transitions:
    """Take each row's next observation and next mask from the row below.

    The last row of an episode that was truncated has no outcome, so it serves only as a next observation.
    """
    has_next_row = np.append(~logs.truncated[:-1], False)
    is_step = logs.terminated | has_next_row
    rows = np.flatnonzero(is_step)
    if len(rows) == 0:
        raise ValueError("`demonstrations` holds no transitions: an episode needs two rows, or one that terminates")
    # Nothing is bootstrapped after a termination, so its own row can stand in.
    next_rows = np.where(logs.terminated[rows], rows, rows + 1)
    masks = None
    if logs.masks is not None:
        masks = np.concatenate([logs.masks[rows], logs.masks[next_rows]], axis=1)
    return Transitions(
        observations=select_rows(logs.observations, rows),
        actions=logs.actions[rows],
        rewards=logs.rewards[rows],
        next_observations=select_rows(logs.observations, next_rows),
        terminated=logs.terminated[rows],
        truncated=~is_step[next_rows],
        masks=masks,
        n_lost=len(is_step) - len(rows),
    )


# ---- Checking single arrays


def require_arrays(arrays: NamedArrays, names: Iterable[str]) -> None:
    """Raise a ``ValueError`` for the first of ``names`` that ``arrays`` lacks."""
    for name in names:
        if name not in arrays:
            present = sorted(key for key in arrays if not key.endswith("_space"))
            raise ValueError(f"`demonstrations` has no `{name}`, only {present}.{nearest(name, present)}")


def checked_array(values: object, shape: tuple[int, ...] | None, name: str) -> np.ndarray:
    """Convert ``values`` to an array of finite numbers, or raise a ``ValueError`` that calls them ``name``.

    :param shape: The shape to require, or None for any. An extra last axis of size 1 is dropped.
    """
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError(f"`demonstrations`: the rows of `{name}` differ in shape") from None
    if shape is None:
        shape = array.shape
    if array.shape not in (shape, (*shape, 1)):
        raise ValueError(f"`demonstrations`: `{name}` has shape {array.shape} where {shape} is needed")
    if array.dtype.kind not in "biuf" or not all_finite(array):
        raise ValueError(f"`demonstrations`: `{name}` must hold finite numbers only, and no NaN")
    return array.reshape(shape)


def _checked_episode_ends(arrays: NamedArrays, n_rows: int, has_sb3_dones: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return which rows terminate and which are truncated, each as booleans ``(N,)``."""
    name = "dones" if has_sb3_dones else "terminations"
    terminated = checked_array(arrays[name], (n_rows,), name) != 0
    truncated = checked_array(arrays.get("truncations", np.zeros(n_rows)), (n_rows,), "truncations") != 0
    if has_sb3_dones:  # SB3's `dones` include the time limits.
        terminated &= ~truncated
    return terminated, truncated


def _check_actions_are_allowed(indices: np.ndarray, masks: np.ndarray, row_labels: Sequence[object]) -> None:
    """Raise a ``ValueError`` if an action is forbidden by its own mask.

    :param indices: For each row, the action's index into the mask, or one index for each branch of the action.
    :param masks: ``(N, n_actions)``.
    """
    n_rows = len(masks)
    is_allowed = masks[np.arange(n_rows)[:, None], indices.reshape(n_rows, -1)].all(axis=1)
    if not is_allowed.all():
        label = row_labels[np.flatnonzero(~is_allowed)[0]]
        raise ValueError(f"`demonstrations` holds an action that its `action_masks` forbid, in row {label}")


def _checked_observations(values: object, space: spaces.Space, n_rows: int, name: str) -> Any:
    """Convert ``values`` to a batch of ``n_rows`` observations in the dtype of ``space``, or raise a ``ValueError``."""
    if isinstance(space, spaces.Dict):
        if not isinstance(values, Mapping) or set(values) != set(space.spaces):
            raise ValueError(f"`demonstrations`: `{name}` must be a dict with the keys {list(space.spaces)}")
        return {key: _checked_observations(values[key], space[key], n_rows, f"{name}/{key}") for key in space.spaces}
    if isinstance(values, np.ndarray) and values.ndim == 4:  # Images may have their channels last.
        values = maybe_transpose(values, space)
    array = checked_array(values, (n_rows, *(space.shape or ())), name)

    # Float observations may leave their bounds, as those of many environments do at the last step.
    if np.dtype(space.dtype).kind != "f":
        low, high = _integer_bounds(space)
        is_out_of_bounds = ((array < low) | (array > high)).any()
        has_fractions = array.dtype.kind == "f" and (array % 1).any()
        if is_out_of_bounds or has_fractions:
            raise ValueError(f"`demonstrations`: `{name}` holds values outside {space}")
    return array.astype(space.dtype, copy=False)


def _integer_bounds(space: spaces.Space) -> tuple[ArrayLike, ArrayLike]:
    """Return the lowest and the highest values in a space of integers."""
    if isinstance(space, spaces.Discrete):
        return space.start, space.start + space.n - 1
    if isinstance(space, spaces.MultiDiscrete):
        return space.start, space.start + space.nvec - 1
    if isinstance(space, spaces.Box):
        return space.low, space.high
    return 0, 1  # MultiBinary.
