"""The range of values that `auto_scale` chooses from stored rewards, against ranges worked out by hand."""

import numpy as np
import pytest
from gymnasium import spaces

from sb3_ext.auto_scale.value_range import RewardHistory, ValueRange, range_around_policy, whole_range
from sb3_ext.replay import ReplayBuffer
from tests.helpers import box

GAMMA = 0.9


def history(rewards, terminations=(), time_limits=(), gamma=GAMMA):
    """One environment's steps. The two kinds of end are given by the indices of their steps."""
    buffer = ReplayBuffer(len(rewards), box(), spaces.Discrete(2))
    buffer.full = True
    buffer.rewards[:, 0] = rewards
    buffer.dones[[*terminations, *time_limits], 0] = 1
    buffer.timeouts[list(time_limits), 0] = 1
    return RewardHistory(buffer, gamma)


def steady(size=5000):
    """Costs of 1 and 3 in turn. Their returns are -20 ± 0.53, and the best reward is 1 above the mean."""
    return np.resize([-1.0, -3.0], size)


def test_returns_stop_at_a_termination_and_run_on_through_a_time_limit():
    returns = history([1, 2, 4, 8], terminations=[1, 3], time_limits=[2], gamma=0.5).returns
    assert returns.ravel().tolist() == [2, 2, 8, 8]


def test_returns_follow_the_order_of_time_and_pass_through_autoreset_steps():
    buffer = ReplayBuffer(8, box(), spaces.Discrete(2), n_envs=2)
    buffer.full = True
    buffer.pos = 1
    buffer.rewards[:] = [[8, 1], [2, 1], [4, 1], [99, 1]]
    buffer.dones[0] = 1
    buffer.gaps = buffer.rewards == 99
    assert RewardHistory(buffer, 0.5).returns.T.tolist() == [[6, 8, 8, 8], [1.875, 1.75, 1.5, 1]]


def test_early_costs_that_built_up_slowly_leave_the_range():
    rewards = steady()
    rewards[100:600] = -(np.linspace(2, 100, 500) ** 2)
    assert whole_range([history(rewards)]).reach > 40_000
    # What remains is 100 times the reward that could be gained in a step.
    assert range_around_policy(history(rewards)) == pytest.approx((-20, 100), abs=0.6)


def test_recent_costs_stay_in_the_range():
    rewards = steady()
    rewards[-300:-200] = -(np.linspace(2, 100, 100) ** 2)
    centre, reach = range_around_policy(history(rewards))
    assert centre - reach == pytest.approx(history(rewards).returns.min())


@pytest.mark.parametrize("warning", [-2, -20])
def test_an_old_sudden_disaster_stays_in_the_range(warning):
    rewards = steady()
    rewards[[99, 199]] = warning
    rewards[[100, 200]] = -402
    assert range_around_policy(history(rewards)).reach == pytest.approx(400, abs=0.1)


def test_an_avoided_disaster_counts_a_thousand_times_the_largest_gain_and_a_recent_one_in_full():
    rewards = np.tile([-1.0, -3.0], 2500)
    rewards[[100, 200]] = -1e6
    assert range_around_policy(history(rewards)).reach == pytest.approx(1000)
    rewards[-100] = -1e6
    assert range_around_policy(history(rewards)).reach > 0.99e6


def test_an_old_termination_stays_in_the_range():
    assert range_around_policy(history(np.ones(5000), terminations=[20])) == pytest.approx((10, 9))


def test_the_best_return_of_the_demonstrations_is_in_the_range():
    assert range_around_policy(history(steady()), [history(np.full(50, 7.0))]) == pytest.approx((-20, 90), abs=0.6)


@pytest.mark.parametrize("offset", [0, 1000])
@pytest.mark.parametrize("at", [1, 4991])
@pytest.mark.parametrize("stray", [-1e3, -1e9, 1e9])
def test_one_stray_reward_hardly_moves_the_range(stray, at, offset):
    rewards = 100 * steady() + offset
    expected = range_around_policy(history(rewards))
    rewards[at] = 100 * stray
    assert range_around_policy(history(rewards)) == pytest.approx(expected, rel=0.01, abs=300)


@pytest.mark.parametrize("usual", [0, -0.05])
def test_a_first_success_is_not_stray(usual):
    rewards = np.full(3000, float(usual))
    rewards[500] = 100
    assert sum(range_around_policy(history(rewards, terminations=[500]))) == pytest.approx(100)


@pytest.mark.parametrize("reward", [0, -3, 3])
def test_with_a_constant_reward_the_range_reaches_to_zero(reward):
    assert range_around_policy(history(np.full(20, reward))) == pytest.approx((10 * reward, 10 * abs(reward)))


def test_a_range_stays_while_it_holds_what_is_needed_and_little_more():
    successes = history(np.resize([0.0, 1.0], 2000), terminations=range(1, 2000, 2))
    assert range_around_policy(successes, in_use=ValueRange(0.97, 0.11)) == (0.97, 0.11)
    for unfit in (ValueRange(0.95, 3), ValueRange(0.5, 0.1), ValueRange(1.1, 0.1)):
        assert range_around_policy(successes, in_use=unfit) == pytest.approx(
            (0.95, 0.095)
        )  # The first step loses 0.095.


def test_a_range_moves_its_centre_far_only_for_a_large_gain_in_resolution():
    successes = history(np.resize([0.0, 1.0], 2000), terminations=range(1, 2000, 2))
    needed = pytest.approx((0.95, 0.095))
    assert range_around_policy(successes, in_use=ValueRange(0.95, 0.15)) == needed
    assert range_around_policy(successes, in_use=ValueRange(0.89, 0.15)) == (0.89, 0.15)
    # As after costly first episodes, which leave the policy's values at the top of the range.
    assert range_around_policy(successes, in_use=ValueRange(0.6, 0.4)) == needed


def test_a_range_stays_when_failures_give_way_to_successes():
    failures = np.zeros(3000)
    failures[9] = 1
    in_use = range_around_policy(history(failures, terminations=[9]))
    successes = history(np.r_[failures, np.resize([0, 1], 1000)], terminations=[9, *range(3001, 4000, 2)])
    assert range_around_policy(successes).centre == pytest.approx(0.95)
    assert range_around_policy(successes, in_use=in_use) == (0, 1)


def test_headroom_ends_at_the_best_possible_return():
    logs = [history(np.ones(20), terminations=[9, 19])]
    assert sum(whole_range(logs)) == pytest.approx((1 - GAMMA**10) / (1 - GAMMA))
    assert sum(whole_range(logs, has_headroom=True)) == pytest.approx(10)
