"""What sb3_ext/utils/sb3_internals.py assumes of SB3. A failure here names what a new version has moved."""

import numpy as np
import stable_baselines3 as sb3
from gymnasium import spaces
from stable_baselines3.common.envs import BitFlippingEnv

from sb3_ext.utils import sb3_internals


def test_the_private_names_mean_what_they_did():
    env = sb3_internals.wrap_env(BitFlippingEnv(20, max_steps=5))
    model = sb3.DQN("MultiInputPolicy", env, replay_buffer_class=sb3.HerReplayBuffer, buffer_size=20, seed=0).learn(8)
    assert sb3_internals.last_step(model) == 8
    assert sb3_internals.episode_starts(model.replay_buffer).tolist() == [5]
    assert sb3_internals.stored_dtype(np.float64) == np.float32
    assert sb3_internals.convert_space(space := spaces.Box(0, 1, (2,))) is space
    assert sb3_internals.stack_observations([space.sample()] * 3, space).shape == (3, 2)
