"""What `auto` does for tasks with rare rewards: leaving loops, fitting the values, and reading small codes."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_ext import DQN, Rainbow
from sb3_ext.envs.flattening import parts_of
from sb3_ext.exploration import EpsilonGreedy
from sb3_ext.exploration.loops import LoopBreaker
from sb3_ext.policies.return_scale import HALF_RANGE
from tests.helpers import Bandit, reopened

# The network never changes, and epsilon alone would almost never overrule it.
FROZEN = {"learning_starts": 0, "gradient_steps": 0, "exploration_initial_eps": 1e-9, "exploration_final_eps": 1e-9}
EPISODE_LENGTH = 50
GRID = spaces.Box(0, 255, (7, 7, 3), np.uint8)


class Room(gym.Env):
    """Shows 0 at every step, or with ``moves`` the step's number. Every step pays ``reward``."""

    observation_space = spaces.Discrete(EPISODE_LENGTH + 1)

    def __init__(self, reward=0.0, moves=False, action_space=None):
        self.reward = reward
        self.moves = moves
        self.action_space = action_space or spaces.Discrete(4)

    def reset(self, seed=None, options=None):
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        return self.steps if self.moves else 0, self.reward, False, self.steps == EPISODE_LENGTH, {}


def greedy_shares(model, steps=200):
    """Train, and return for each environment the share of its actions that were greedy, after the first 20."""
    model.learn(steps * model.n_envs)
    buffer = model.replay_buffer
    shares = []
    for env_index in range(model.n_envs):
        greedy, _ = model.predict(buffer.observations[20:steps, env_index].ravel())
        taken = buffer.actions[20:steps, env_index].reshape(greedy.shape)
        shares.append(np.mean(taken == greedy))
    return shares


@pytest.mark.parametrize("action_space", [spaces.Discrete(4), spaces.MultiDiscrete([4, 4, 4])])
def test_only_the_environment_that_repeats_itself_acts_at_random(action_space):
    rooms = iter([Room(action_space=action_space), Room(moves=True, action_space=action_space)])
    stuck, moving = greedy_shares(DQN.auto(make_vec_env(lambda: next(rooms), 2), seed=0, **FROZEN))
    assert stuck == pytest.approx(0.25, abs=0.12)
    assert moving == 1


def test_one_environment_leaves_its_loop():
    assert greedy_shares(DQN.auto(Room(), seed=0, **FROZEN)) == pytest.approx([0.25], abs=0.12)


@pytest.mark.parametrize(
    "make",
    [
        lambda: DQN.auto(Room(reward=-1.0), **FROZEN),
        lambda: DQN.auto(Room(), explorer=EpsilonGreedy, **FROZEN),
        lambda: DQN("MlpPolicy", Room(), **FROZEN),
        lambda: Rainbow.auto(
            Room(), noisy=False, **FROZEN | {"exploration_initial_eps": 0, "exploration_final_eps": 0}
        ),
    ],
    ids=["common rewards", "a given explorer", "without auto", "no epsilon"],
)
def test_loops_are_left_alone_with(make):
    assert greedy_shares(make()) == [1]


@pytest.mark.parametrize("steps_per_reward, last_reward", [(1, 10), (100, 10), (101, 100)])
def test_rewards_stop_being_rare_by_their_share_or_their_number(steps_per_reward, last_reward):
    breaker = LoopBreaker()
    breaker.is_on = True
    rewards = np.zeros(steps_per_reward)
    rewards[0] = -3
    for _ in range(last_reward):
        assert breaker.is_on
        breaker.count_rewards(rewards)
    assert not breaker.is_on


def test_a_loaded_model_remembers_its_open_episode():
    model = DQN.auto(Room(moves=True), **FROZEN).learn(8)
    breaker = reopened(model)._trainer.loop_breaker
    assert breaker.is_on and breaker.n_steps == 8
    shown = model.replay_buffer.observations[3, 0]
    assert breaker.epsilons(shown, 1, 0.1) == 1
    assert breaker.epsilons(shown + 20, 1, 0.1) == 0.1


def test_the_values_of_a_task_with_a_goal_fill_the_range():
    rare_success = Bandit(spaces.Discrete(2), lambda action, rng: rng.random() < 0.1)
    model = DQN.auto(rare_success, seed=0, learning_starts=100).learn(120)
    assert model._trainer.return_scaling.scale.centre_and_unit() == pytest.approx([0.5, 0.5 / HALF_RANGE])


TINY = spaces.Box(0, 255, (4, 4, 3), np.uint8)


@pytest.mark.parametrize(
    "space, first_layer",
    [
        (GRID, "cnn"),
        (spaces.Dict(image=GRID), "extractors.0.cnn"),
        (spaces.Dict(image=TINY), "extractors.image"),
        (spaces.Dict(board=GRID, image=TINY), "extractors.1.flatten"),
    ],
)
def test_small_codes_reach_the_network_far_apart_and_pixels_as_usual(space, first_layer):
    env = Bandit(spaces.Discrete(2), float)
    env.observation_space = space
    model = reopened(DQN.auto(env))
    inputs = []
    layer = model.q_net.features_extractor.get_submodule(first_layer)
    layer.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0][:, :3]))  # Without coordinates.

    for byte in (0, 1, 31, 32, 255):
        images = {
            key: th.full((1, *part.shape), byte, dtype=th.uint8) for key, part in parts_of(model.observation_space)
        }
        model.q_net(images.get("", images))
    assert [each.mean().item() for each in inputs] == pytest.approx([0, 0.693, 3.466, 0.125, 1], abs=1e-3)
