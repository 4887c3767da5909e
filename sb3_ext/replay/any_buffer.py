"""What a model asks of its buffer, for ours and for any other SB3 buffer, such as HER's."""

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

# SB3's buffers that ours can stand in for.
PLAIN_BUFFERS = (buffers.ReplayBuffer, buffers.DictReplayBuffer, buffers.NStepReplayBuffer)


def samples_as_ours(buffer: buffers.ReplayBuffer) -> bool:
    """False once a subclass or a patch has replaced the sampling, which then must be the one that runs."""
    return isinstance(buffer, ReplayBuffer) and not is_overridden(buffer, "sample", "_get_samples")


class _CheckedRewards(Proxy):
    """Stands in for the environment of HER's buffer, which joins whatever ``compute_reward`` gives to its batch."""

    def env_method(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        results = self.wrapped.env_method(name, *args, **kwargs)
        if name != "compute_reward" or not args:
            return results
        rewards, count = np.asarray(results[0], np.float32), len(args[0])
        if rewards.shape not in ((count,), (count, 1)):
            raise ValueError(
                f"`compute_reward` gave shape {rewards.shape} for a batch of {count} goals, where {(count,)} is "
                "needed. Reduce over `axis=-1` only."
            )
        if not all_finite(rewards):
            raise ValueError("`compute_reward` gave a NaN or infinite reward")
        return [rewards, *results[1:]]


def _samples_of(buffer: buffers.ReplayBuffer, batch_size: int, env: VecNormalize | None) -> Any:
    if not isinstance(buffer, HerReplayBuffer) or buffer.env is None:
        return buffer.sample(batch_size, env=env)
    buffer.env = checking = _CheckedRewards(buffer.env)  # type: ignore[assignment]
    try:
        return buffer.sample(batch_size, env=env)
    finally:
        buffer.env = checking.wrapped


def batch_from_samples(
    buffer: buffers.ReplayBuffer, batch_size: int, env: VecNormalize | None, gamma: float, needs_raw: bool
) -> Batch:
    """Draw through the buffer's own ``sample``. Kernels check no bounds, so every array is checked here."""
    samples = _samples_of(buffer, batch_size, None if needs_raw else env)
    source, count = f"`{type(buffer).__name__}.sample`", len(samples.actions)
    if not count:
        raise ValueError(f"{source} gave no transitions")

    def checked(name: str, values: Any, shape: Any) -> Any:
        if isinstance(shape, dict):
            if not isinstance(values, dict) or values.keys() != shape.keys():
                raise ValueError(f"{source} gave `{name}` that are no dict with the keys {list(shape)}")
            return {key: checked(f"{name}[{key!r}]", part, shape[key]) for key, part in values.items()}
        array = values.detach().cpu().numpy() if isinstance(values, th.Tensor) else np.asarray(values)
        is_scalar = math.prod(shape) == 1 and array.shape in ((count,), (count, 1))
        if array.shape != (count, *shape) and not is_scalar:
            raise ValueError(f"{source} gave `{name}` of shape {array.shape} where {(count, *shape)} is needed")
        if not all_finite(array):
            raise ValueError(f"{source} gave NaN or infinite `{name}`")
        return array.reshape(count, *shape)

    def numbers(name: str, default: float | None = None) -> np.ndarray:
        values = getattr(samples, name, None)
        if values is None and default is not None:
            return np.full(count, default, np.float32)
        return checked(name, values, ()).astype(np.float32)

    shape, space = get_obs_shape(buffer.observation_space), buffer.action_space
    raw, next_raw = (checked(name, getattr(samples, name), shape) for name in ("observations", "next_observations"))
    rewards, weights = numbers("rewards"), numbers("weights", 1)
    discounts = (1 - numbers("dones")) * numbers("discounts", gamma)
    kind, stored = actions_for(space), checked("actions", samples.actions, (get_action_dim(space),))
    if not isinstance(space, spaces.Box):
        stored = kind.from_env(stored, count, source)
    elif (largest := np.abs(stored).max()) > 1.001:
        raise ValueError(f"{source} gave an action of size {largest}, where a buffer's are scaled to [-1, 1]")
    indices, actions = getattr(samples, "indices", None), kind.for_networks(stored)
    batch = Batch(raw, actions, rewards, next_raw, discounts, weights)
    batch.indices, batch.raw_observations, batch.raw_next_observations = indices, raw, next_raw
    if needs_raw and env is not None:
        batch.observations, batch.next_observations = env.normalize_obs(raw), env.normalize_obs(next_raw)
        batch.rewards = env.normalize_reward(rewards)
    return batch


def sample_observations(buffer: buffers.ReplayBuffer, count: int, rng: Random) -> Observations:
    """Raw observations, drawn uniformly."""
    slots = (rng.random(count) * (buffer.size() * buffer.n_envs)).astype(np.int64)
    if isinstance(buffer, ReplayBuffer):
        return buffer._observations_at(slots)
    return map_observations(lambda array: array[np.divmod(slots, buffer.n_envs)], buffer.observations)


def oldest_first(buffer: buffers.ReplayBuffer) -> tuple[np.ndarray, Any, np.ndarray]:
    """The valid rows in the order of time, and the array and rows that hold their next observations."""
    rows = np.roll(np.arange(buffer.size()), -buffer.pos)
    if hasattr(buffer, "next_observations"):
        return rows, buffer.next_observations, rows
    # With `optimize_memory_usage`, the next row holds it, and the oldest row is overwritten.
    rows = rows[buffer.full :]
    return rows, buffer.observations, (rows + 1) % buffer.buffer_size


def leads_to(buffer: buffers.ReplayBuffer, observations: Observations) -> bool:
    """Whether every episode left open in the buffer stands at ``observations``."""
    if not buffer.size() or not hasattr(buffer, "next_observations"):
        return True
    still_open = buffer.dones[buffer.pos - 1] == 0

    def matches(stored: Any, current: np.ndarray) -> np.ndarray:
        last = stored[buffer.pos - 1]
        return (last == current.reshape(last.shape).astype(last.dtype))[still_open]

    return all(array.all() for array in arrays_of(map_observations(matches, buffer.next_observations, observations)))


def cut_episodes(buffer: buffers.ReplayBuffer) -> None:
    """End the open episodes as a time limit would, so that no return runs on into what is stored next."""
    if isinstance(buffer, HerReplayBuffer):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It warns of a cut that may be unwanted; this one is needed.
            buffer.truncate_last_trajectory()
    elif buffer.size():
        buffer.timeouts[buffer.pos - 1, buffer.dones[buffer.pos - 1] == 0] = 1
