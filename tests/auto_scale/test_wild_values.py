"""`auto_scale` survives wild readings, large offsets and late rewards."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from sb3_ext import C51, D4PG, DDPG, DQN, IQN, NAF, QRDQN, TD3, Rainbow
from sb3_ext.auto_scale import rescaling
from sb3_ext.policies.heads import ScalarHead
from tests.helpers import BRANCHES, CONTINUOUS, Noise, action_space_for, box, reopened, small, stop_at, weights


class Readings(gym.Env):
    """Shows the rows in turn."""

    action_space = spaces.Discrete(2)

    def __init__(self, rows):
        self.rows, self.at = rows.reshape(len(rows), -1), 0
        self.observation_space = spaces.Box(-1e18, 1e18, self.rows.shape[1:], rows.dtype)

    def reset(self, seed=None, options=None):
        return self.rows[self.at], {}

    def step(self, action):
        self.at += 1
        return self.rows[self.at % len(self.rows)], float(action), False, False, {}


def after(rows, **options):
    options = {"learning_starts": 50, "train_freq": 10, "buffer_size": 5000, **options}
    return small(DQN, Readings(rows), auto_scale=True, **options).learn(len(rows))


def seen(model, values):
    return model.policy.auto_scale(th.tensor(np.reshape(values, (-1, 1)), dtype=th.float64)).ravel().numpy()


@pytest.mark.parametrize("wild", [1e9, -9999, 0])
@pytest.mark.parametrize("at", [[0], [0, 1], [30], [75], [500], [998], range(7, 1000, 50)], ids=str)
def test_wild_readings_leave_the_statistics_of_the_others(at, wild):
    rows = np.random.default_rng(0).normal(300, 1, 1000).astype(np.float32)
    rows[list(at)] = wild
    np.testing.assert_allclose(seen(after(rows), [299, 301, wild]), [-1, 1, 10 * np.sign(wild - 300)], atol=0.15)


@pytest.mark.parametrize("share", [0.002, 0.03])
@pytest.mark.parametrize("noise", [0, 1e-4])
def test_a_rare_flag_stays_visible(share, noise):
    rng = np.random.default_rng(1)
    off, on = seen(after((rng.normal(0, noise, 2000) + (rng.random(2000) < share)).astype(np.float32)), [0, 1])
    assert abs(off) < 0.3 and on > 4


def test_a_flag_stays_visible_after_a_wild_reading_came_first():
    rows = (np.arange(2000) % 50 == 49).astype(np.float32)
    rows[20] = 1e9
    assert np.diff(seen(after(rows), [0, 1])) > 4


@pytest.mark.parametrize(
    "rows",
    [
        np.r_[np.random.default_rng(0).normal(0, 0.01, 1000), np.random.default_rng(1).normal(500, 100, 1000)],
        np.tile(1000 * 0.5 ** np.arange(200), 10) + np.random.default_rng(0).normal(0, 0.01, 2000),
        np.random.default_rng(0).uniform(0, 100, 2000) * (np.arange(2000) % 40 == 0),
    ],
    ids=["another regime", "transients", "rare amounts"],
)
def test_what_is_not_wild_is_counted(rows):
    assert after(rows.astype(np.float32)).policy.auto_scale.moments[0, 2].sqrt() == pytest.approx(rows.std(), rel=0.25)


def test_a_policy_that_narrows_the_readings_does_not_rescale_them():
    rows = np.random.default_rng(0).normal(0, np.where(np.arange(2000) < 1000, 1, 0.01)).astype(np.float32)
    assert seen(after(rows, buffer_size=200), [rows.std()]) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_a_large_offset_changes_nothing(dtype, backend):
    rows = np.random.default_rng(0).integers(-30, 30, (300, 2)).astype(dtype)
    plain, moved = (after(rows + offset, backend=backend) for offset in (0, 1_700_000_000))
    np.testing.assert_allclose(weights(moved), weights(plain), atol=1e-5)
    np.testing.assert_allclose(moved.q_values(rows + 1_700_000_000), plain.q_values(rows), rtol=1e-3)
    moved.policy.q_net.q_net[-1].bias.data[1] -= np.median(
        np.diff(moved.policy.q_net(th.tensor(rows + 1_700_000_000)).data)
    )
    chosen = moved.predict(rows + 1_700_000_000, deterministic=True)[0]
    assert 0.4 < chosen.mean() < 0.6 and (chosen == moved.q_values(rows + 1_700_000_000).argmax(1)).mean() > 0.98


def values_of(model, networks=(0, 1)):
    """Of the online and the target network, for the same inputs each time."""
    rng, results = np.random.default_rng(0), []
    inputs = [rng.uniform(-1, 1, (30, 3)), *[rng.uniform(-2, 3, (30, 2))] * isinstance(model, tuple(CONTINUOUS))]
    for index in networks:
        other = copy.deepcopy(model)
        other._trained_networks()[-1].online.load_state_dict(model._trained_networks()[-1][index].state_dict())
        results.append(other.q_values(*inputs))
    return np.array(results)


def widen(model, low, high):
    """As a reward would. The update that follows moves no weight."""
    model.policy.auto_scale.expect_any_reward()
    model.policy.auto_scale.returns[2:4] += th.tensor([-low, high])
    model.learning_rate, model.tau = 0, 0
    model.train(1, 8)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(
    "algorithm, options",
    [
        (DQN, {}),
        (DQN, {"dueling": "max", "noisy": True}),
        (DQN, {"dueling": "naive", "env": Noise(action_space=BRANCHES)}),
        (QRDQN, {"dueling": "avg"}),
        (IQN, {"dueling": "avg"}),
        (NAF, {}),
        (NAF, {"covariance": "diag"}),
        (DDPG, {}),
        (TD3, {}),
    ],
)
def test_a_wider_range_leaves_means_and_quantiles_exactly_as_they_were(algorithm, options, backend):
    model = small(algorithm, auto_scale=True, backend=backend, **options).learn(70)
    before, unit = values_of(model), model.policy.auto_scale.centre_and_unit()[1]
    widen(model, 100, 900)
    assert model.policy.auto_scale.centre_and_unit()[1] > 10 * unit
    np.testing.assert_allclose(values_of(model), before, rtol=1e-3, atol=1e-3)


@given(st.floats(0.01, 2), st.floats(-7, 7))
def test_every_quantile_and_critic_is_rewritten(ratio, shift):
    observations, actions = th.linspace(-1, 1, 12).view(4, 3), th.linspace(-1, 1, 8).view(4, 2)
    network, critic = small(QRDQN, dueling="max").policy.quantile_net, small(TD3).policy.critic
    before = [network(observations), *critic(observations, actions)]
    for each in (network, critic):
        rescaling.rewrite(each, ratio, shift)
    for new, old in zip([network(observations), *critic(observations, actions)], before, strict=True):
        th.testing.assert_close(new, ratio * old + shift, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("high", [20, 300])
@pytest.mark.parametrize("algorithm", [C51, Rainbow, D4PG])
def test_a_wider_range_leaves_the_values_of_a_categorical_head_nearly_as_they_were(algorithm, high):
    model = small(algorithm, auto_scale=True, n_atoms=51, learning_rate=0.01).learn(200)
    before, (_, unit) = values_of(model), model.policy.auto_scale.centre_and_unit()
    widen(model, 0, high)
    assert model.policy.auto_scale.centre_and_unit() == list(model.policy.auto_scale.fitting())
    assert abs(values_of(model) - before).mean() < 0.15 * unit  # Under half of the former gap between two atoms.


def test_the_scale_of_a_head_of_the_users_moves_no_faster_than_it_learns():
    class Own(DQN):
        def make_head(self):
            return type("Mine", (ScalarHead,), {})()

    model = small(Own, auto_scale=True, learning_rate=1e-3).learn(70)
    scale = model.policy.auto_scale
    scale.returns[3] += 1000
    unit = scale.centre_and_unit()[1]
    model.train(10, 8)
    assert scale.centre_and_unit()[1] == pytest.approx(1.01 * unit)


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


@pytest.mark.parametrize("algorithm", [DQN, C51, NAF, D4PG])
def test_a_run_resumes_exactly_across_a_change_of_scale(algorithm):
    def build():
        env = gym.Wrapper(Noise(action_space=action_space_for(algorithm)))
        env.count = iter(range(999))
        return small(
            algorithm, gym.wrappers.TransformReward(env, lambda r: r + 99 * (next(env.count) == 80)), auto_scale=True
        )

    resumed = reopened(build().learn(100, stop_at(70)))
    np.testing.assert_array_equal(weights(resumed.learn(30, reset_num_timesteps=False)), weights(build().learn(100)))
