"""The wrappers that start episodes later."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from stable_baselines3.common.env_util import make_vec_env

from sb3_ext import DQN
from sb3_ext.wrappers import DelayedStart, StartWhen
from tests.envs.test_masking import Strict
from tests.helpers import BRANCHES, Counter, Noise, small


def starts(env, seed, n=200):
    return [env.reset(seed=None if episode else seed)[0].item() for episode in range(n)]


def test_delays_cover_their_range_and_repeat_with_the_seed():
    first, second = (DelayedStart(Counter(), max_steps=5, min_steps=2) for _ in range(2))
    assert starts(first, 0) == starts(second, 0) != starts(second, 1)
    assert data_equivalence(first.unwrapped.actions, second.unwrapped.actions[: len(first.unwrapped.actions)])
    assert set(starts(first, 0)) == {2, 3, 4, 5}


def test_the_delay_is_not_recorded():
    env = DelayedStart(Counter(length=6), 4, policy=lambda _: 1, min_steps=4)
    model = small(DQN, env).learn(6)
    assert model.replay_buffer.observations[:6].ravel().tolist() == [4, 5] * 3
    assert [episode["r"] for episode in model.ep_info_buffer] == [2, 2, 2]
    assert np.all(env.unwrapped.actions[:4])


def test_an_episode_that_ends_during_the_delay_starts_anew_within_bounds():
    assert set(starts(DelayedStart(Counter(length=3), 9), 0)) == {0, 1, 2}
    with pytest.raises(RuntimeError, match="ended before the agent could start"):
        DelayedStart(Counter(length=3), 9, min_steps=3).reset()


@pytest.mark.parametrize("max_steps, expected", [(100, 7), (4, 4)])
def test_start_when(max_steps, expected):
    observation, info = StartWhen(Counter(), lambda o: o[0] >= 7, max_steps, policy=small(DQN, Counter())).reset()
    assert observation == info["start_delay"] == expected


def test_random_delays_respect_masks():
    env = DelayedStart(Strict(), 3, min_steps=3)
    assert {env.reset(seed=seed)[1]["start_delay"] for seed in range(30)} == {3}


@pytest.mark.parametrize("options", [{"max_steps": -1}, {"min_steps": 9}, {"policy": "random"}])
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}`"):
        DelayedStart(Counter(), **{"max_steps": 3, **options})


def test_a_monitor_inside_does_not_score_the_delay():
    env = make_vec_env(
        lambda: Counter(length=6), wrapper_class=DelayedStart, wrapper_kwargs={"max_steps": 4, "min_steps": 4}
    )
    assert [episode["r"] for episode in small(DQN, env).learn(4).ep_info_buffer] == [2, 2]


def test_the_spec_rebuilds_the_wrapper():
    env = gym.make(DelayedStart(gym.make("Pendulum-v1"), 3, min_steps=3).spec)
    assert env.reset()[1]["start_delay"] == 3


def test_a_model_that_was_trained_with_masks_keeps_to_them_during_the_delay():
    policy = small(DQN, Noise(action_space=BRANCHES), use_masking=True)
    env = DelayedStart(Noise(action_space=BRANCHES, strict=True), 3, policy, min_steps=3)
    assert [env.reset(seed=seed)[1]["start_delay"] for seed in range(20)] == [3] * 20
