"""Quick ways to fill and read SB3's ``RolloutBuffer`` and sb3-contrib's maskable ones.

The on-policy algorithms keep SB3's buffers, since callbacks and subclasses read them. But those convert tensors at
every step, and loop over the steps in Python, which would take most of a small network's time. The functions here do
the same work on the buffer's arrays. Where the user has replaced a method of the buffer, they call that method.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.buffers import MaskableDictRolloutBuffer, MaskableRolloutBuffer
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer

from sb3_ext.envs.observations import arrays_of, map_observations, select_rows
from sb3_ext.utils.jit import kernel
from sb3_ext.utils.type_aliases import Observations
from sb3_ext.utils.user_code import is_overridden

# Minibatches are gathered together, in about this many bytes of observations. More would save no time.
_BYTES_AT_ONCE = 2**22
# What a full buffer holds for each step of each environment. Only the maskable ones have the last.
_FULL_COLUMNS = (
    "observations",
    "actions",
    "rewards",
    "values",
    "log_probs",
    "advantages",
    "returns",
    "action_masks",
)


class RolloutBatch(NamedTuple):
    """``B`` steps of a rollout, in the order of SB3's ``RolloutBufferSamples``. Off the CPU, they are tensors."""

    observations: Observations
    actions: np.ndarray  # (B, action entries), as floats.
    old_values: np.ndarray  # (B,), and so are the next three.
    old_log_probs: np.ndarray
    advantages: np.ndarray
    returns: np.ndarray
    action_masks: np.ndarray | None  # (B, choices)


def buffer_class_for(observation_space: spaces.Space, with_masks: bool) -> type[RolloutBuffer]:
    """Choose the buffer that SB3 or sb3-contrib would."""
    if isinstance(observation_space, spaces.Dict):
        return MaskableDictRolloutBuffer if with_masks else DictRolloutBuffer
    return MaskableRolloutBuffer if with_masks else RolloutBuffer


def add_step(
    buffer: RolloutBuffer,
    observations: Observations,
    actions: np.ndarray,
    rewards: np.ndarray,
    episode_starts: np.ndarray,
    values: np.ndarray,
    log_probs: np.ndarray,
    action_masks: np.ndarray | None,
    has_users_add: bool,
) -> None:
    """Store one step in a rollout buffer, as its ``add`` does. Each array has a row for each environment.

    :param has_users_add: Whether the user has replaced ``add``. Then that is called, although it is slower.
    """
    if has_users_add:
        masks = {} if action_masks is None else {"action_masks": action_masks}
        tensors = th.from_numpy(values), th.from_numpy(log_probs)
        buffer.add(observations, actions, rewards, episode_starts, *tensors, **masks)  # type: ignore[arg-type]
        return

    row = buffer.pos
    if isinstance(observations, dict):
        for key, column in buffer.observations.items():  # type: ignore[attr-defined]
            column[row] = observations[key].reshape(column.shape[1:])
    elif observations.ndim == 1:  # The buffer gives a discrete observation an axis.
        buffer.observations[row] = observations.reshape(buffer.observations.shape[1:])
    else:
        buffer.observations[row] = observations
    buffer.actions[row] = actions.reshape(buffer.n_envs, -1)
    buffer.rewards[row] = rewards
    buffer.episode_starts[row] = episode_starts
    buffer.values[row] = values.ravel()
    buffer.log_probs[row] = log_probs
    if action_masks is not None:
        buffer.action_masks[row] = action_masks  # type: ignore[attr-defined]
    buffer.pos = row + 1
    buffer.full = buffer.pos == buffer.buffer_size


def compute_advantages(buffer: RolloutBuffer, last_values: np.ndarray, dones: np.ndarray) -> None:
    """Do what the buffer's ``compute_returns_and_advantage`` does.

    :param last_values: ``(n_envs, 1)``: the values of the states after the last step.
    :param dones: ``(n_envs,)``: whether the last step ended an episode.
    """
    columns = buffer.rewards, buffer.values, buffer.episode_starts, buffer.advantages
    is_usual = all(
        column.shape == (buffer.buffer_size, len(dones)) and column.dtype == np.float32 for column in columns
    )
    if not is_usual or is_overridden(buffer, "compute_returns_and_advantage"):
        buffer.compute_returns_and_advantage(last_values=th.from_numpy(last_values), dones=dones)
        return
    decay = buffer.gamma * buffer.gae_lambda
    last = last_values.astype(np.float32).reshape(len(dones)), dones.astype(np.float32)
    _generalized_advantages(*columns, *last, np.float32(buffer.gamma), np.float32(decay))
    buffer.returns = buffer.advantages + buffer.values


@kernel
def _generalized_advantages(
    rewards: np.ndarray,
    values: np.ndarray,
    episode_starts: np.ndarray,
    advantages: np.ndarray,
    last_values: np.ndarray,
    dones: np.ndarray,
    gamma: np.float32,
    decay: np.float32,
) -> None:
    """Fill ``advantages`` with discounted sums of TD errors (GAE, Schulman et al. 2016), from the last step back."""
    n_steps, n_envs = rewards.shape
    for env in range(n_envs):
        next_value = last_values[env]
        goes_on = np.float32(1) - dones[env]
        advantage = np.float32(0)
        for step in range(n_steps - 1, -1, -1):
            td_error = rewards[step, env] + gamma * next_value * goes_on - values[step, env]
            advantage = td_error + decay * goes_on * advantage
            advantages[step, env] = advantage
            next_value = values[step, env]
            goes_on = np.float32(1) - episode_starts[step, env]


def replace_steps(buffer: RolloutBuffer, slots: list[tuple[int, int]]) -> None:
    """Overwrite some steps of a full buffer with copies of others, drawn at random.

    That leaves those steps out of an update without changing its expected value or the size of any minibatch.

    :param slots: Pairs of a step's row and its environment.
    """
    rows, envs = np.transpose(slots)
    is_kept = np.ones(buffer.rewards.shape, bool)
    is_kept[rows, envs] = False
    kept_rows, kept_envs = is_kept.nonzero()
    drawn = np.random.randint(len(kept_rows), size=len(slots))
    for name in _FULL_COLUMNS:
        if hasattr(buffer, name):
            for column in arrays_of(getattr(buffer, name)):
                column[rows, envs] = column[kept_rows[drawn], kept_envs[drawn]]


def minibatches(buffer: RolloutBuffer, batch_size: int | None, with_masks: bool) -> Iterator[RolloutBatch]:
    """Go once through a full buffer in a random order, with the minibatches that its ``get`` would give.

    :param batch_size: None makes the whole rollout one batch.
    """
    if batch_size is None or is_overridden(buffer, "get", "_get_samples"):
        for samples in buffer.get(batch_size):
            yield _as_batch(samples, with_masks)
        return
    n_samples = buffer.buffer_size * buffer.n_envs
    bytes_per_batch = batch_size * sum(column.nbytes for column in arrays_of(buffer.observations)) // n_samples
    n_at_once = max(_BYTES_AT_ONCE // max(bytes_per_batch, 1), 1)
    for samples in buffer.get(n_at_once * batch_size):
        observations, *columns, masks = _as_batch(samples, with_masks)
        for start in range(0, len(samples.returns), batch_size):
            rows = slice(start, start + batch_size)
            some_masks = None if masks is None else masks[rows]
            yield RolloutBatch(select_rows(observations, rows), *[column[rows] for column in columns], some_masks)  # type: ignore[call-arg]


def _as_batch(samples: tuple, with_masks: bool) -> RolloutBatch:
    """Take the fields of any of SB3's kinds of samples. On the CPU they become arrays, which are quicker to slice."""

    def field(name: str) -> np.ndarray:
        return map_observations(lambda tensor: tensor.numpy() if tensor.is_cpu else tensor, getattr(samples, name))

    return RolloutBatch(
        observations=field("observations"),
        actions=field("actions"),
        old_values=field("old_values"),
        old_log_probs=field("old_log_prob"),
        advantages=field("advantages"),
        returns=field("returns"),
        action_masks=field("action_masks") if with_masks else None,
    )
