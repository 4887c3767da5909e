"""The return scale slides with the policy, keeps rare disasters in view, and ignores a stray reward."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_ext import C51, D4PG, DQN, NAF, QRDQN, TD3, losses
from sb3_ext.policies.heads import ScalarHead
from tests.helpers import CONTINUOUS, Bandit, Loop, Noise, action_space_for, box, reopened, small, stop_at, weights
from tests.rules.test_closed_form import STATE, TWO, solve


def unit_of(model):
    return model.policy.auto_scale.returns.centre_and_unit()[1]


class CostlyStart(gym.Env):
    """The first 200 steps show a 1 and cost up to 400. Later ones show a 0 and pay 0.1 for action 1, and 0 for 0."""

    observation_space = box()

    def __init__(self, action_space):
        self.action_space = action_space
        self.steps = 0

    def reset(self, seed=None, options=None):
        return np.float32([self.steps < 200]), {}

    def step(self, action):
        self.steps += 1
        reward = -2 * self.steps if self.steps <= 200 else 0.1 - 0.1 * (1 - np.sum(action)) ** 2
        return np.float32([self.steps < 200]), float(reward), False, False, {}


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [DQN, C51, QRDQN, TD3])
def test_small_differences_are_learnt_after_a_costly_start(algorithm):
    is_continuous = algorithm in CONTINUOUS
    env = CostlyStart(box(1, 0, 1) if is_continuous else TWO)
    options = {"n_atoms": 51} if algorithm is C51 else {}
    model = solve(algorithm, env, 4000, auto_scale=True, batch_size=32, **options)
    values = model.q_values([[0], [0]], [[0], [1]]) if is_continuous else model.q_values([0])
    np.testing.assert_allclose(values, [0.1, 0.2], atol=0.04)
    assert unit_of(model) < 2  # The first returns reach -800, which takes a unit of over 50.


class Breakdown(gym.Env):
    """Action 1 pays 1, but every hundredth time it starts a breakdown, which costs 400 over ``length`` steps."""

    observation_space = box(1, 0, 1)
    action_space = TWO

    def __init__(self, length):
        self.length = length
        self.bets = 0
        self.steps_left = 0

    def reset(self, seed=None, options=None):
        return np.float32([0]), {}

    def step(self, action):
        reward = 0.0
        if self.steps_left:
            self.steps_left -= 1
            reward = -400 / self.length
        elif action == 1:
            self.bets += 1
            self.steps_left = self.length if self.bets % 100 == 0 else 0
            reward = 1.0
        return np.float32([self.steps_left / self.length]), reward, False, False, {}


@pytest.mark.slow
@pytest.mark.parametrize("length", [1, 20])
@pytest.mark.parametrize("algorithm", [DQN, C51])
def test_a_bet_with_a_rare_disaster_is_declined(algorithm, length):
    model = algorithm.auto(Breakdown(length), seed=0).learn(20_000)
    declined, taken = model.q_values([0])
    assert taken < declined - 0.5


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [DQN, C51])
def test_the_value_of_a_bet_is_its_mean(algorithm):
    bets = iter(range(1, 10**6))
    env = Bandit(TWO, lambda action, _: action and (-400 if next(bets) % 100 == 0 else 1))
    options = {"n_atoms": 51} if algorithm is C51 else {"huber_delta": None}
    model = solve(algorithm, env, 3000, auto_scale=True, batch_size=256, **options)
    np.testing.assert_allclose(model.q_values(STATE), [0, 0.99 - 4], atol=0.7)


@pytest.mark.slow
@pytest.mark.parametrize("stray", [-1e6, 1e6])
@pytest.mark.parametrize("algorithm", [DQN, C51, QRDQN])
def test_one_stray_reward_spoils_no_value_and_is_named_once(algorithm, stray):
    steps = iter(range(10**6))
    env = Loop(TWO, lambda action, _: stray if next(steps) == 150 else action)
    with pytest.warns(UserWarning, match=r"One reward of -?1e\+06") as caught:
        model = solve(algorithm, env, auto_scale=True)
    assert len(caught) == 1
    np.testing.assert_allclose(model.q_values(STATE), [1, 2], atol=0.15)


class Jackpot(gym.Env):
    """One step, in which the action is the reward. From the 600th on, one in twenty shows a 1 and pays 300."""

    observation_space, steps = box(), 0

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, seed=None, options=None):
        self.steps += 1
        self.is_due = self.steps >= 600 and self.steps % 20 == 0
        return np.float32([self.is_due]), {}

    def step(self, action):
        return np.float32([0]), 300.0 if self.is_due else float(np.sum(action)), True, False, {}


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [DQN, C51, QRDQN, TD3, D4PG])
def test_a_late_large_reward_is_learnt_and_spoils_no_other_value(algorithm):
    def values(state):
        return model.q_values([[state]] * 2, [[0], [1]]) if algorithm in CONTINUOUS else model.q_values([state])

    env = Jackpot(box(1, 0, 1) if algorithm in CONTINUOUS else spaces.Discrete(2))
    model = algorithm.auto(env, train_freq=1, seed=0).learn(2000, stop_at(602))
    np.testing.assert_allclose(values(0), [0, 1], atol=3)
    model.learn(1398, reset_num_timesteps=False)
    np.testing.assert_allclose(values(0), [0, 1], atol=0.5)
    assert values(1).max() == pytest.approx(300, rel=0.05)


@pytest.mark.parametrize("learning_rate, growth", [(1e-2, 1.02), (3e-4, 1.02), (3e-5, 1.002), (0, 1)])
def test_the_scale_of_given_weights_widens_no_faster_than_they_learn(learning_rate, growth):
    env = Bandit(TWO, lambda _, rng: rng.choice([-1e3, 0, 1e3]))
    model = small(DQN, env, auto_scale=True, learning_rate=learning_rate, learning_starts=99)
    model.policy.auto_scale.returns.use(0, 2)
    model.learn(90).train(10, 8)
    assert unit_of(model) == pytest.approx(2 * growth**10)


def test_a_head_of_the_users_gets_a_range_that_holds_all_returns():
    class Own(DQN):
        def make_head(self):
            return type("Mine", (ScalarHead,), {})()

    model = small(Own, CostlyStart(TWO), auto_scale=True, gamma=1e-9, buffer_size=2000, learning_starts=1500).learn(
        1501
    )
    assert model.policy.auto_scale.returns.centre_and_unit() == pytest.approx([-199.95, 200.05 / 7.5])


def test_low_values_get_less_weight_and_the_weights_no_gradient():
    found = losses.low_value_weights(th.tensor([5.0, 0, -1, -9], requires_grad=True))
    assert found.tolist() == pytest.approx([1, 1, 0.25, 0.01]) and not found.requires_grad


@pytest.mark.parametrize("algorithm", [DQN, C51, NAF, D4PG])
def test_a_run_resumes_exactly_while_the_scale_slides(algorithm):
    def build():
        steps = iter(range(999))
        env = Noise(action_space=action_space_for(algorithm))
        env = gym.wrappers.TransformReward(env, lambda reward: reward + 99 * (next(steps) == 30))
        return small(algorithm, env, auto_scale=True)

    resumed = reopened(build().learn(100, stop_at(50)))
    unit = unit_of(resumed)
    np.testing.assert_array_equal(weights(resumed.learn(50, reset_num_timesteps=False)), weights(build().learn(100)))
    assert unit_of(resumed) > 1.1 * unit
