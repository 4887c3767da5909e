"""Environments and a callback for the distributed tests."""

import os

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback


class Tagged(gym.Env):
    """Shows a tag that is drawn for each episode, and the step within it. The reward is the tag."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, action_space=None, length=50, fail=None):
        self.action_space = spaces.Discrete(2) if action_space is None else action_space
        self.length, self.fail = length, fail

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.tag, self.t = self.np_random.random(), 0
        return np.float32([self.tag, 0]), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.t += 1
        reward = self.fail() if self.fail is not None and self.t == 3 else self.tag
        return np.float32([self.tag, self.t / 100]), reward, False, self.t == self.length, {"pid": os.getpid()}


class AtStep(BaseCallback):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def _on_step(self):
        return self.function(self) is not False


def assert_returns_stay_in_their_episodes(model):
    """For a model of Tagged with ``gamma=1``. Also fails if returns are mostly cut short."""
    samples = model.replay_buffer.sample(5000)
    (tags, start), (last_tags, end) = samples.observations.numpy().T, samples.next_observations.numpy().T
    lengths = np.round(100 * (end - start))
    np.testing.assert_array_equal(tags, last_tags)
    np.testing.assert_allclose(samples.rewards.ravel(), tags * lengths, rtol=1e-5)
    assert np.median(lengths) == model.n_steps
    assert not samples.dones.any()
