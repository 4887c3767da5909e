"""Small environments whose answers are known, and helpers that the tests share."""

import io
from contextlib import contextmanager
from unittest import mock

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger

from sb3_ext import C51, D4PG, DDPG, DQN, IQN, NAF, QRDQN, SAC, TD3, TQC, Rainbow, load
from sb3_ext.registry import ALGORITHMS
from sb3_ext.settings import DECLARED

DISCRETE = [DQN, C51, QRDQN, IQN, Rainbow]
CONTINUOUS = [NAF, DDPG, TD3, D4PG, SAC, TQC]
CONTINUOUS_IDS = [algorithm.registration.zoo_id for algorithm in CONTINUOUS]
FAMILIES = [DQN, C51, QRDQN, NAF, DDPG]
BRANCHES = spaces.MultiDiscrete([3, 2, 4], start=[-1, 5, 0])


def box(size=1, low=-1.0, high=1.0):
    return spaces.Box(low, high, (size,), np.float32)


class Bandit(gym.Env):
    """One state and one step, which pays ``pay(action, rng)``."""

    observation_space = box()

    def __init__(self, action_space, pay):
        self.action_space, self.pay = action_space, pay

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return np.ones(1, np.float32), float(self.pay(action, self.np_random)), True, False, {}


class Loop(Bandit):
    """The same state for ever, cut by a time limit: a policy's value is its reward / (1 - gamma)."""

    def reset(self, seed=None, options=None):
        self.steps = 0
        return super().reset(seed=seed)

    def step(self, action):
        self.steps += 1
        observation, reward, *_ = super().step(action)
        return observation, reward, False, self.steps == 5, {}


class Counter(gym.Env):
    """Observes how many steps the episode has taken, and pays 1 for each. ``spoil`` may replace a step's result."""

    def __init__(self, action_space=None, length=1000, spoil=None):
        self.observation_space, self.action_space = box(1, 0, 1000), action_space or spaces.Discrete(2)
        self.length, self.spoil, self.actions = length, spoil, []

    def reset(self, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.steps += 1
        self.actions.append(np.array(action))
        observation, reward = np.array([self.steps], np.float32), 1.0
        if self.spoil is not None:
            observation, reward = self.spoil(len(self.actions), observation, reward)
        return observation, reward, self.steps == self.length, False, {}


class Noise(gym.Env):
    """Random observations of any space, with terminations, time limits, and masks for discrete actions."""

    def __init__(self, observation_space=None, action_space=None, strict=False):
        self.observation_space, self.strict = observation_space or box(3), strict
        self.action_space = action_space or spaces.Discrete(3)

    def _observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        sizes = getattr(self.action_space, "nvec", [3])
        self.mask = np.concatenate([np.arange(size) != self.np_random.integers(size + 1) for size in sizes])
        return self.observation_space.sample()

    def action_masks(self):
        return self.mask

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        assert not self.strict or self.mask[action - BRANCHES.start + [0, 3, 5]].all()
        self.steps += 1
        reward = float(np.mean(action)) + self.np_random.normal()
        return self._observe(), reward, self.np_random.random() < 0.08, self.steps == 9, {}


def action_space_for(algorithm):
    return box(2, -2, 3) if issubclass(algorithm, tuple(CONTINUOUS)) else spaces.Discrete(3)


def small(algorithm, env=None, policy="MlpPolicy", **options):
    """A model that starts updating at once and takes no time to."""
    settings = {"seed": 0, "learning_starts": 10, "batch_size": 8, "buffer_size": 500, "train_freq": 1}
    settings["policy_kwargs"] = {"net_arch": [8, 8]}
    if issubclass(algorithm, QRDQN | IQN):
        settings["n_quantiles"] = 5
    if issubclass(algorithm, C51):
        settings.update(n_atoms=11, **({} if options.get("auto_scale") else {"v_min": -100, "v_max": 100}))
    env = Noise(action_space=action_space_for(algorithm)) if env is None else env
    model = algorithm(policy, env, **{**settings, **options})
    model.set_logger(Logger(None, []))
    return model


def reopened(model):
    """Saved and loaded with its buffer, on the same environment."""
    model.save(file := io.BytesIO())
    model.save_replay_buffer(buffer := io.BytesIO())
    resumed = load(file, model.get_env(), force_reset=False)
    resumed.load_replay_buffer(io.BytesIO(buffer.getvalue()))
    return resumed


def weights(model):
    return model.policy.parameters_to_vector()


def logged(model, name):
    return model.logger.name_to_value[name]


class Each(BaseCallback):
    """Calls ``function(callback)`` at each step, and stops training when that returns False."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def _on_step(self):
        return self.function(self) is not False


def stop_at(step):
    return Each(lambda callback: callback.num_timesteps < step)


@contextmanager
def own_registrations():
    """Algorithms that are registered in here are forgotten afterwards."""
    with mock.patch.dict(ALGORITHMS), mock.patch.dict(DECLARED):
        yield
