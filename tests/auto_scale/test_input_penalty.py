"""`input_penalty` finds the entries that play no part, and keeps the networks from fitting them."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from benchmarks.hidden_tasks import without
from sb3_ext import DQN, IQN, NAF, SAC, TD3, Rainbow
from sb3_ext.auto_scale.input_penalty import _matter_in_pairs, linked_entries
from tests.helpers import action_space_for, box, small, weights


@given(st.integers(0, 1000))
def test_the_linked_entries_of_a_linear_system(seed):
    """The action moves 0, which moves 1. 2 pays, and is moved by 3. 4 moves 5, to no end. The policy follows 6."""
    rng = np.random.default_rng(seed)
    states, effects = rng.normal(size=(1000, 7)), -0.5 * np.eye(7)
    actions, effects[[0, 3, 4], [1, 2, 5]] = states[:, 6:] + rng.normal(size=(1000, 1)), 0.5
    changes = states @ effects + actions * np.eye(7)[0] + rng.normal(size=states.shape) * rng.choice([0, 1])
    rewards = states[:, 2:3] + rng.normal(size=(1000, 1))
    units = 10.0 ** rng.integers(-4, 5, 7)
    assert linked_entries(states * units, changes * units, actions, rewards).tolist() == [1, 1, 1, 1, 0, 0, 0]


@pytest.mark.parametrize("through", ["the reward", "a state that pays"])
@pytest.mark.parametrize("seed", range(3))
def test_two_entries_that_only_together_choose_the_action_are_linked(seed, through):
    """Entries 0 and 1 say by their product which action is right, and 2 pays. The other twenty do nothing."""
    rng = np.random.default_rng(seed)
    states = rng.uniform(-1, 1, (1000, 23))
    actions = rng.integers(2, size=1000)
    is_right = actions == (states[:, 0] * states[:, 1] > 0)
    changes = rng.uniform(-1, 1, states.shape) - states
    rewards = states[:, 2] + rng.normal(0, 0.3, 1000)
    if through == "the reward":
        rewards += is_right
    else:
        changes[:, 2] += 2 * is_right
    assert linked_entries(states, changes, np.eye(2)[actions], rewards[:, None]).nonzero()[0].tolist() == [0, 1, 2]


def test_pairs_of_slowly_drifting_entries_are_not_linked_by_chance():
    """A hidden drift decides which action pays."""
    rng = np.random.default_rng(0)
    drifts = np.repeat(rng.normal(size=(80, 21)), 50, axis=0)  # Constant within each episode.
    actions = rng.choice([-1.0, 1.0], (4000, 1))
    rewards = actions * np.sign(drifts[:, :1])
    assert not _matter_in_pairs(drifts[:, 1:], np.ones(20, bool), actions, rewards).any()


def test_an_entry_that_only_the_policy_follows_is_not_linked_through_a_pair():
    """The reward is the action times entry 0. The action follows entry 1."""
    rng = np.random.default_rng(0)
    states = rng.normal(size=(4000, 2))
    actions = 0.5 * states[:, 1:] + rng.normal(size=(4000, 1))
    assert not _matter_in_pairs(states, np.array([False, True]), actions, actions * states[:, :1]).any()


class Regime(gym.Env):
    """Follow entry 0, or go against it, as entry 1 says. The other two do nothing."""

    observation_space = box(4)
    action_space = spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1, 4).astype(np.float32)
        return self.x, {}

    def step(self, action):
        reward = float(action == (self.x[0] * self.x[1] > 0))
        return self.reset()[0], reward, True, False, {}


def test_a_pair_that_matters_only_together_is_learnt_and_the_others_are_suspects():
    model = DQN.auto(Regime(), seed=0).learn(3000)
    assert model._trainer.input_penalty.suspects.tolist() == [0, 0, 1, 1]
    rows = np.random.default_rng(0).uniform(-1, 1, (500, 4))
    assert (model.predict(rows, deterministic=True)[0] == (rows[:, 0] * rows[:, 1] > 0)).mean() > 0.85


def test_an_entry_with_rare_events_is_no_suspect():
    rng = np.random.default_rng(0)

    def add_events(observation):
        return observation + np.float32([0, 0, 100 * (rng.random() < 0.005), 0])

    env = gym.wrappers.TransformObservation(Regime(), add_events, box(4, -200, 200))
    model = small(DQN, env, auto_scale=True, learning_starts=1000, buffer_size=2000, train_freq=1).learn(1020)
    assert model._trainer.input_penalty.suspects.tolist() == [0, 0, 0, 1]


class Cluttered(gym.Env):
    """Entry 0 pays, entry 1 by its size alone, 2 and 3 by their product, and the others do nothing."""

    def __init__(self, action_space, as_dict=False):
        self.action_space, self.as_dict = action_space, as_dict
        self.observation_space = spaces.Dict(a=spaces.Discrete(2), b=box(8)) if as_dict else box(8)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1, 8).astype(np.float32)
        return {"a": 0, "b": self.x} if self.as_dict else self.x, {}

    def step(self, action):
        reward = self.x[0] + 2 * abs(self.x[1]) + 3 * self.x[2] * self.x[3] + self.np_random.normal(0, 0.3)
        return self.reset()[0], reward, True, False, {}


def lengths(network):
    first = next(each for each in getattr(network, "torso", network).modules() if isinstance(each, nn.Linear))
    return first.weight.detach().norm(dim=0).numpy()


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [DQN, Rainbow, IQN, NAF, TD3, SAC])
def test_useless_inputs_alone_lose_their_weights(algorithm):
    env = Cluttered(action_space_for(algorithm), as_dict := algorithm is Rainbow)
    options = {"train_freq": 1, "learning_starts": 800, "learning_rate": 3e-3, "policy_kwargs": {"net_arch": [16, 16]}}
    model = algorithm.auto(env, seed=0, **options).learn(1300)
    assert model._trainer.input_penalty.suspects.tolist() == [0, 0] * as_dict + [0] * 4 + [1] * 4
    found = lengths(model._trainer.rule().networks[-1].online)[2 * as_dict :]
    assert found[4:8].max() < 0.15 * found[:4].min()


def test_it_changes_nothing_where_every_entry_plays_a_part():
    def trained(make_env, penalty):
        options = {"auto_scale": True, "input_penalty": penalty, "learning_starts": 400}
        return weights(small(DQN, make_env(), **options).learn(450))

    for make_env, is_same in [(lambda: "CartPole-v1", True), (lambda: Cluttered(spaces.Discrete(2)), False)]:
        assert np.array_equal(trained(make_env, 0), trained(make_env, 1)) == is_same


def test_an_assignment_takes_effect():
    def build(penalty):
        return small(DQN, memory=True, input_penalty=penalty)

    assigned = build(1)
    assigned.input_penalty = 3
    np.testing.assert_array_equal(weights(build(3).learn(40)), weights(assigned.learn(40)))
    assert (weights(build(1).learn(40)) != weights(assigned)).any()


def test_it_is_refused_where_it_would_do_nothing():
    with pytest.raises(ValueError, match="auto_scale"):
        small(DQN, input_penalty=5)


def test_the_trace_of_a_hidden_speed_is_spared():
    model = DQN.auto(without("CartPole-v1", [1, 3]), memory=1, seed=0, n_steps=1).learn(1100)
    assert model._trainer.input_penalty.suspects[:6].tolist() == [0, 0, 0, 0, 1, 1]  # The last two are the action.
