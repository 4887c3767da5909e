"""What sb3_ext/_sb3.py assumes of SB3. A failure here names what a new version has moved."""

import numpy as np
import stable_baselines3 as sb3
from gymnasium import spaces
from stable_baselines3.common.envs import BitFlippingEnv

from sb3_ext import _sb3


def test_the_private_names_mean_what_they_did():
    env = _sb3.wrap_env(BitFlippingEnv(20, max_steps=5))
    model = sb3.DQN("MultiInputPolicy", env, replay_buffer_class=sb3.HerReplayBuffer, buffer_size=20, seed=0).learn(8)
    assert _sb3.last_step(model) == 8
    assert _sb3.episode_starts(model.replay_buffer).tolist() == [5]
    assert _sb3.stored_dtype(np.float64) == np.float32
    assert _sb3.convert_space(space := spaces.Box(0, 1, (2,))) is space
    assert _sb3.stack_observations([space.sample()] * 3, space).shape == (3, 2)
