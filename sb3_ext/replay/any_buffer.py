"""What a model asks of its buffer, for ours and for any other SB3 buffer, such as HER's."""

import warnings
from typing import Any

import numpy as np
from stable_baselines3.common import buffers
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.her import HerReplayBuffer

from sb3_ext._spaces import Observations, Random, actions_for, arrays_of, map_observations
from sb3_ext.replay.batch import Batch
from sb3_ext.replay.buffer import ReplayBuffer

# SB3's buffers that ours can stand in for.
PLAIN_BUFFERS = (buffers.ReplayBuffer, buffers.DictReplayBuffer, buffers.NStepReplayBuffer)


def samples_as_ours(buffer: buffers.ReplayBuffer) -> bool:
    """False once a subclass or a patch has replaced the sampling, which then must be the one that runs."""
    kind = type(buffer)
    return (
        kind.sample is ReplayBuffer.sample
        and kind._get_samples is ReplayBuffer._get_samples
        and "sample" not in vars(buffer)
    )


def batch_from_samples(
    buffer: buffers.ReplayBuffer, batch_size: int, env: VecNormalize | None, gamma: float, needs_raw: bool
) -> Batch:
    """Draw through the buffer's own ``sample``."""

    def numpy(values: Any) -> Any:
        return map_observations(lambda tensor: tensor.detach().cpu().numpy(), values)

    def flat(tensor: Any) -> np.ndarray:
        return numpy(tensor).ravel().astype(np.float32)

    samples: Any = buffer.sample(batch_size, env=None if needs_raw else env)
    raw, next_raw, rewards = numpy(samples.observations), numpy(samples.next_observations), flat(samples.rewards)
    discounts = getattr(samples, "discounts", None)
    discounts = (1 - flat(samples.dones)) * (np.float32(gamma) if discounts is None else flat(discounts))
    weights = flat(samples.weights) if hasattr(samples, "weights") else np.ones_like(rewards)
    actions = actions_for(buffer.action_space).for_networks(numpy(samples.actions))
    batch = Batch(raw, actions, rewards, next_raw, discounts, weights, getattr(samples, "indices", None), raw, next_raw)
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
