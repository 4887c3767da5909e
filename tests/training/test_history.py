"""`model.history`, against what the environments themselves wrote down."""

import io
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import NormalizeReward, TimeLimit, TransformReward
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize

from sb3_ext import A2C, DQN, SAC, load
from tests.helpers import Counter, Noise, box, small, stop_at


class Noted(gym.Wrapper):
    def __init__(self, notes, action_space=None):
        super().__init__(Noise(action_space=action_space))
        self.notes = notes

    def reset(self, **options):
        self.rewards = []
        return super().reset(**options)

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        self.rewards.append(100 * reward)
        if terminated or truncated:
            self.notes.append((sum(self.rewards), len(self.rewards)))
        return observation, 100 * reward, terminated, truncated, info


def clipped(make):  # As CleanRL wraps them.
    return TransformReward(NormalizeReward(make()), lambda reward: np.clip(reward, -1, 1))


ENVS = {
    "plain": lambda make: make(),
    "no monitor": lambda make: DummyVecEnv([make] * 3),
    "VecNormalize": lambda make: VecNormalize(DummyVecEnv([make] * 2)),
    "VecMonitor outside": lambda make: VecMonitor(VecNormalize(DummyVecEnv([make] * 2))),
    "NormalizeReward": clipped,
    "a monitor under a reward wrapper": lambda make: TransformReward(Monitor(make()), np.sign),
    "vector NormalizeReward": lambda make: gym.wrappers.vector.NormalizeReward(SyncVectorEnv([make] * 2)),
    **{
        mode.name: lambda make, mode=mode: SyncVectorEnv([partial(clipped, make)] * 3, autoreset_mode=mode)
        for mode in AutoresetMode
    },
}


def assert_has(model, notes):
    history = model.history
    assert len(notes) > 3 and history["length"].tolist() == [length for _, length in notes]
    np.testing.assert_allclose(history["return"], [total for total, _ in notes], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ENVS)
def test_it_has_every_episode_in_the_environments_units(name):
    model = small(DQN, ENVS[name](partial(Noted, notes := [])), learning_starts=999, stats_window_size=2).learn(100)
    assert_has(model, notes)
    assert model.history["step"][-1] <= model.num_timesteps
    assert_has(model.learn(30).learn(30, stop_at(999), reset_num_timesteps=False), notes)


@pytest.mark.parametrize("algorithm", [A2C, SAC])
def test_other_classes_keep_it(algorithm):
    env = DummyVecEnv([partial(Noted, notes := [], box())] * 2)
    model = A2C("MlpPolicy", env, n_steps=30, seed=0) if algorithm is A2C else small(SAC, env, learning_starts=99)
    assert_has(model.learn(60), notes)


@settings(max_examples=8)
@given(st.lists(st.tuples(st.integers(1, 12), st.booleans()), min_size=1, max_size=3))
def test_steps_count_over_all_calls_and_through_files(calls):
    model, expected, total, age = small(DQN, env := Counter(length=4), learning_starts=99), [], 0, 0
    for steps, resets in calls:
        model.learn(steps, reset_num_timesteps=resets).save(file := io.BytesIO())
        model, age = load(file, env, force_reset=False), 0 if resets else age
        expected += [total + step for step in range(1, steps + 1) if (age + step) % 4 == 0]
        total, age = total + steps, age + steps
    n = len(expected)
    assert {name: values.tolist() for name, values in model.history.items()} == {
        "step": expected,
        "return": [4] * n,
        "length": [4] * n,
    }


def test_a_lost_life_ends_no_episode_but_a_time_limit_outside_the_monitor_does():
    class Lives(gym.Wrapper):
        over = True

        def step(self, action):
            observation, reward, self.over, _, info = self.env.step(action)
            return observation, reward, self.unwrapped.steps % 2 == 0, False, info

        def reset(self, **options):
            return self.env.reset(**options) if self.over else (np.zeros(1, np.float32), {})

    assert small(DQN, Lives(Monitor(Counter(length=4)))).learn(9).history["return"].tolist() == [4, 4]
    assert small(DQN, TimeLimit(Monitor(Counter()), 3)).learn(7).history["return"].tolist() == [3, 3]


def test_an_attribute_of_the_users_may_have_that_name():
    model = small(DQN)
    model.history = ["mine"]
    model.learn(10).save(file := io.BytesIO())
    assert load(file).history == ["mine"]
