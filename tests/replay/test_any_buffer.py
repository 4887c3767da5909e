"""What another buffer than ours gives is checked before it is learnt from."""

import numpy as np
import pytest
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer as StockBuffer
from stable_baselines3.common.envs import BitFlippingEnv

from sb3_ext import DDPG, DQN
from tests.helpers import small, weights


def her(change):
    class Goals(BitFlippingEnv):
        def compute_reward(self, achieved, desired, info):
            rewards = super().compute_reward(achieved, desired, info)
            return change(rewards) if achieved.ndim > 1 else rewards

    return small(DQN, Goals(4), "MultiInputPolicy", replay_buffer_class=HerReplayBuffer)


@pytest.mark.parametrize(
    "change",
    [np.mean, lambda r: float(r[0]), lambda r: r[:1], lambda r: np.outer(r, r), lambda r: r * np.nan],
    ids=["mean", "float", "one", "square", "nan"],
)
def test_hers_rewards_must_be_one_number_for_each_goal(change):
    model = her(change)
    with pytest.raises(ValueError, match="`compute_reward` gave"):
        model.learn(20)
    assert model._n_updates == 0 and model.replay_buffer.env is model.env


def test_hers_rewards_may_be_a_list_or_a_column():
    plain, *others = (weights(her(change).learn(20)) for change in (np.asarray, list, lambda r: r[:, None]))
    assert all((plain == other).all() for other in others)


@pytest.mark.parametrize(
    "algorithm, name, change, message",
    [
        (DQN, "rewards", lambda values: values[:1], "`rewards` of shape"),
        (DQN, "rewards", lambda values: values / 0, "infinite `rewards`"),
        (DQN, "dones", lambda values: values[:1], "`dones` of shape"),
        (DQN, "observations", lambda values: values[:, :2], "`observations` of shape"),
        (DQN, "next_observations", lambda values: values[1:], "`next_observations` of shape"),
        (DQN, "actions", lambda values: values + 3, "outside Discrete"),
        (DQN, "actions", lambda values: values - 3, "outside Discrete"),
        (DDPG, "actions", lambda values: values[:, :1], "`actions` of shape"),
        (DDPG, "actions", lambda values: values + 2, r"scaled to \[-1, 1\]"),
    ],
)
def test_a_batch_that_does_not_fit_is_refused(algorithm, name, change, message):
    class Faulty(StockBuffer):
        def sample(self, batch_size, env=None):
            samples = super().sample(batch_size, env)
            return samples._replace(**{name: change(getattr(samples, name))})

    model = small(algorithm, replay_buffer_class=Faulty)
    with pytest.raises(ValueError, match=f"`Faulty.sample` gave.*{message}"):
        model.learn(20)
    assert model._n_updates == 0
