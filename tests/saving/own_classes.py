"""A user's classes. The samples in format_2 name them, so they stay in this module, under these names."""

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_ext import DQN
from sb3_ext.exploration import Explorer
from sb3_ext.replay import ReplayBuffer


class Mine(DQN):
    pass


class Squashed(BaseFeaturesExtractor):
    def __init__(self, space, body=None):
        super().__init__(space, 4)
        self.layer = body or th.nn.Linear(3, 4)

    def forward(self, observations):
        return self.layer(observations).tanh()


class Cooling(Explorer):
    acts = 0

    def act(self, step):
        self.acts += 1
        return np.argmax(self.acts * step.q_values() + step.rng.gumbel(size=(step.n_envs, 3)), axis=1)


class Counting(ReplayBuffer):
    adds = 0

    def add(self, *step):
        self.adds += 1
        super().add(*step)
