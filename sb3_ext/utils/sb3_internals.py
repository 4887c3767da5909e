"""The private names of SB3 that are used outside the algorithms, which subclass it."""

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import patch_gym, subproc_vec_env
from stable_baselines3.her import HerReplayBuffer

convert_space = patch_gym._convert_space
stack_observations = subproc_vec_env._stack_obs
stored_dtype = ReplayBuffer._maybe_cast_dtype
wrap_env = BaseAlgorithm._wrap_env


def last_step(model: BaseAlgorithm) -> int:
    """Where the latest call of ``learn`` was to end."""
    return model._total_timesteps


def episode_starts(buffer: HerReplayBuffer) -> np.ndarray:
    """The row at which each environment's open episode began. It is the buffer's own array."""
    return buffer._current_ep_start
