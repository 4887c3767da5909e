"""SB3's private names that this package uses, gathered so that a change in SB3 needs mending in one place.

The algorithms use further ones, as subclasses of SB3's classes.
"""

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import patch_gym, subproc_vec_env
from stable_baselines3.her import HerReplayBuffer

# Turns a space of the old Gym into Gymnasium's.
convert_space = patch_gym._convert_space
# Stacks one observation from each environment into a batch.
stack_observations = subproc_vec_env._stack_obs
# Gives the dtype in which a replay buffer stores actions: float32 for float64.
stored_dtype = ReplayBuffer._maybe_cast_dtype
# Makes a `VecEnv` of an environment, with SB3's usual wrappers.
wrap_env = BaseAlgorithm._wrap_env


def last_step(model: BaseAlgorithm) -> int:
    """Return the step count at which the latest call of ``learn`` was to end."""
    return model._total_timesteps


def n_updates(model: BaseAlgorithm) -> int:
    """Return how many updates a model has taken. An on-policy model counts its epochs."""
    return model._n_updates


def episode_starts(buffer: HerReplayBuffer) -> np.ndarray:
    """Return the row at which each environment's unfinished episode began. This is the buffer's array, not a copy."""
    return buffer._current_ep_start
