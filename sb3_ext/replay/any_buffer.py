"""What a model needs from its replay buffer, written for the built-in buffer and any other of SB3's, such as HER's.

The first half turns the result of a buffer's own ``sample`` into a ``Batch``. The second half reads and edits the
arrays that all SB3 buffers have, whose shape is ``(rows, n_envs, ...)``.
"""

import math
import warnings
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.her import HerReplayBuffer

from sb3_ext.envs.actions import actions_for
from sb3_ext.envs.observations import all_finite, arrays_of, map_observations
from sb3_ext.replay.batch import Batch
from sb3_ext.replay.buffer import ReplayBuffer
from sb3_ext.utils.patching import Proxy
from sb3_ext.utils.type_aliases import Observations, Random
from sb3_ext.utils.user_code import is_overridden

# SB3's buffers that the built-in one can replace.
PLAIN_BUFFERS = (buffers.ReplayBuffer, buffers.DictReplayBuffer, buffers.NStepReplayBuffer)
# A stored continuous action is in [-1, 1]. This bound leaves room for rounding.
_LARGEST_SCALED_ACTION = 1.001


# ---- Drawing through a buffer's own `sample`


def has_built_in_sampling(buffer: buffers.ReplayBuffer) -> bool:
    """Whether ``buffer`` is the built-in one, and neither a subclass nor a patch has replaced its sampling."""
    return isinstance(buffer, ReplayBuffer) and not is_overridden(buffer, "sample", "_get_samples")


def batch_from_samples(
    buffer: buffers.ReplayBuffer, batch_size: int, env: VecNormalize | None, gamma: float, needs_raw: bool
) -> Batch:
    """Draw a batch through the buffer's own ``sample``, and check every array, since kernels check no bounds.

    :param env: The wrapper whose statistics normalise the batch.
    :param gamma: The discount, for samples that bring no ``discounts``.
    :param needs_raw: Whether the batch's raw observations must really be raw. The batch is then normalised here, and
        not by the buffer.
    """
    samples = _call_sample(buffer, batch_size, None if needs_raw else env)
    reader = _SamplesReader(samples, source=f"`{type(buffer).__name__}.sample`")

    observation_shape = get_obs_shape(buffer.observation_space)
    observations = reader.checked("observations", samples.observations, observation_shape)
    next_observations = reader.checked("next_observations", samples.next_observations, observation_shape)
    rewards = reader.scalars("rewards")
    weights = reader.scalars("weights", default=1)
    discounts = (1 - reader.scalars("dones")) * reader.scalars("discounts", default=gamma)
    actions = reader.actions(buffer.action_space)

    batch = Batch(observations, actions, rewards, next_observations, discounts, weights)
    batch.indices = getattr(samples, "indices", None)
    batch.raw_observations = observations
    batch.raw_next_observations = next_observations
    if needs_raw and env is not None:
        batch.observations = env.normalize_obs(observations)
        batch.next_observations = env.normalize_obs(next_observations)
        batch.rewards = env.normalize_reward(rewards)
    return batch


def _call_sample(buffer: buffers.ReplayBuffer, batch_size: int, env: VecNormalize | None) -> Any:
    """Call the buffer's ``sample``. For HER's buffer, check the rewards that the environment computes meanwhile."""
    if not isinstance(buffer, HerReplayBuffer) or buffer.env is None:
        return buffer.sample(batch_size, env=env)
    goal_env = buffer.env
    buffer.env = _RewardCheckingEnv(goal_env)  # type: ignore[assignment]
    try:
        return buffer.sample(batch_size, env=env)
    finally:
        buffer.env = goal_env


class _RewardCheckingEnv(Proxy):
    """Stands in for the environment of HER's buffer, which would put whatever ``compute_reward`` gives in its batch."""

    def env_method(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Call the environment's method. Raise unless ``compute_reward`` gives one finite number for each goal."""
        results = self.wrapped.env_method(name, *args, **kwargs)
        if name != "compute_reward" or not args:
            return results
        rewards = np.asarray(results[0], np.float32)
        n_goals = len(args[0])
        if rewards.shape not in ((n_goals,), (n_goals, 1)):
            raise ValueError(
                f"`compute_reward` gave shape {rewards.shape} for a batch of {n_goals} goals, where {(n_goals,)} is "
                "needed. Reduce over `axis=-1` only."
            )
        if not all_finite(rewards):
            raise ValueError("`compute_reward` gave a NaN or infinite reward. It must be finite for any pair of goals.")
        return [rewards, *results[1:]]


class _SamplesReader:
    """Reads the fields of SB3's ``ReplayBufferSamples`` as NumPy arrays, and checks their shapes and values.

    :param source: What gave the samples, for error messages.
    """

    def __init__(self, samples: Any, source: str):
        self.samples = samples
        self.source = source
        self.size = len(samples.actions)
        if not self.size:
            raise ValueError(f"{source} gave no transitions, and an update needs at least one")

    def checked(self, name: str, values: Any, shape: Any) -> Any:
        """Return ``values`` as a finite array ``(B, *shape)``, or as a dict of those if ``shape`` is a dict."""
        if isinstance(shape, dict):
            if not isinstance(values, dict) or values.keys() != shape.keys():
                raise ValueError(f"{self.source} gave `{name}` that are not a dict with the keys {list(shape)}")
            return {key: self.checked(f"{name}[{key!r}]", part, shape[key]) for key, part in values.items()}

        array = values.detach().cpu().numpy() if isinstance(values, th.Tensor) else np.asarray(values)
        size = self.size
        needed_shape = (size, *shape)
        is_one_number_each = math.prod(shape) == 1 and array.shape in ((size,), (size, 1))
        if array.shape != needed_shape and not is_one_number_each:
            raise ValueError(f"{self.source} gave `{name}` of shape {array.shape} where {needed_shape} is needed")
        if not all_finite(array):
            raise ValueError(f"{self.source} gave NaN or infinite `{name}`, which would ruin the networks' weights")
        return array.reshape(needed_shape)

    def scalars(self, name: str, default: float | None = None) -> np.ndarray:
        """Return a field that has one number for each sample, ``(B,)``. A ``default`` makes the field optional."""
        values = getattr(self.samples, name, None)
        if values is None and default is not None:
            return np.full(self.size, default, np.float32)
        return self.checked(name, values, ()).astype(np.float32)

    def actions(self, space: spaces.Space) -> np.ndarray:
        """Return the actions as a network takes them, after checking that they are within ``space``."""
        converter = actions_for(space)
        stored = self.checked("actions", self.samples.actions, (get_action_dim(space),))
        if isinstance(space, spaces.Box):
            largest = np.abs(stored).max()
            if largest > _LARGEST_SCALED_ACTION:
                raise ValueError(
                    f"{self.source} gave an action of size {largest}, but a buffer's actions must be scaled to "
                    "[-1, 1], as by the policy's `scale_action`"
                )
        else:
            stored = converter.from_env(stored, self.size, self.source)
        return converter.for_networks(stored)


# ---- Reading and editing a buffer's arrays


def sample_observations(buffer: buffers.ReplayBuffer, count: int, rng: Random) -> Observations:
    """Draw ``count`` raw observations uniformly, whatever their priorities."""
    n_filled = buffer.size() * buffer.n_envs
    slots = (rng.random(count) * n_filled).astype(np.int64)
    if isinstance(buffer, ReplayBuffer):
        return buffer._observations_at(slots)
    rows, envs = np.divmod(slots, buffer.n_envs)
    return map_observations(lambda array: array[rows, envs], buffer.observations)


def oldest_first(buffer: buffers.ReplayBuffer) -> tuple[np.ndarray, Any, np.ndarray]:
    """List the buffer's valid rows in the order of time.

    :return: The rows, the array (or dict of arrays) that holds their next observations, and their rows in that array.
    """
    rows = np.roll(np.arange(buffer.size()), -buffer.pos)
    if hasattr(buffer, "next_observations"):
        return rows, buffer.next_observations, rows
    # With `optimize_memory_usage`, SB3 keeps a next observation in the following row of `observations`. In a full
    # buffer, the newest has so overwritten the observation of the oldest row.
    if buffer.full:
        rows = rows[1:]
    return rows, buffer.observations, (rows + 1) % buffer.buffer_size


def open_episodes_stand_at(buffer: buffers.ReplayBuffer, observations: Observations) -> bool:
    """Whether every unfinished episode in the buffer stands at ``observations``, so that collecting can continue it."""
    if not buffer.size() or not hasattr(buffer, "next_observations"):
        return True
    newest_row = buffer.pos - 1
    is_unfinished = buffer.dones[newest_row] == 0

    def matches(stored: Any, current: np.ndarray) -> bool:
        newest = stored[newest_row]
        is_equal = newest == current.reshape(newest.shape).astype(newest.dtype)
        return is_equal[is_unfinished].all()

    return all(arrays_of(map_observations(matches, buffer.next_observations, observations)))


def cut_episodes(buffer: buffers.ReplayBuffer) -> None:
    """End the unfinished episodes as a time limit would, so that no return runs on into what is stored next."""
    if isinstance(buffer, HerReplayBuffer):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # SB3 warns that the cut may be unwanted. Here it is needed.
            buffer.truncate_last_trajectory()
    elif buffer.size():
        newest_row = buffer.pos - 1
        is_unfinished = buffer.dones[newest_row] == 0
        buffer.timeouts[newest_row, is_unfinished] = 1
