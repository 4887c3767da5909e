"""`auto_scale` survives wild readings and large offsets."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_ext import DQN
from tests.helpers import small, weights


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
    return model.q_net.observation_scale(th.tensor(np.reshape(values, (-1, 1)), dtype=th.float64)).ravel().numpy()


@pytest.mark.slow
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


def test_rare_amounts_stay_visible_among_almost_as_many_wild_readings():
    rows = np.random.default_rng(0).uniform(1, 9, 2000) * (np.arange(2000) % 50 == 49)
    rows[10::200] = -9999
    assert np.diff(seen(after(rows.astype(np.float32)), [0, 2, 4, 6])).min() > 1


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
    variance = after(rows.astype(np.float32)).q_net.observation_scale.moments[0, 2]
    assert variance.sqrt() == pytest.approx(rows.std(), rel=0.25)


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
