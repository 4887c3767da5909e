"""A space works, or is refused by name."""

import numpy as np
import pytest
from gymnasium import spaces

from sb3_ext import A2C, C51, DDPG, DQN, NAF
from tests.helpers import Noise, action_space_for, box, small

ODD = [spaces.MultiDiscrete([[2, 3], [4, 5]]), spaces.Box(0, 1, ()), box(0), spaces.Text(9), spaces.Sequence(box())]
SHIFTED = [spaces.Discrete(3, start=5), spaces.MultiDiscrete([2, 3], start=[1, -1])]
KEYS = [spaces.Dict(), spaces.Dict({"a.b": box()}), spaces.Dict({1: box()}), spaces.Dict(values=box())]


def build(algorithm, space, action_space=None):
    env = Noise(action_space=action_space or action_space_for(algorithm))
    env.observation_space = space
    policy = "MultiInputPolicy" if isinstance(space, spaces.Dict) else "MlpPolicy"
    return A2C(policy, env) if algorithm is A2C else small(algorithm, env, policy)


@pytest.mark.parametrize("algorithm", [DQN, C51, NAF, DDPG, A2C])
@pytest.mark.parametrize("space", [*ODD, *(spaces.Dict(a=box(), b=space) for space in ODD), *KEYS], ids=str)
def test_an_observation_space_that_cannot_work(algorithm, space):
    with pytest.raises(ValueError, match="observation space"):
        build(algorithm, space)


@pytest.mark.parametrize("space", SHIFTED, ids=str)
def test_discrete_observations_that_do_not_count_from_zero(space):
    assert np.isfinite(build(DQN, space).learn(12).q_values(space.sample())).all()
    with pytest.raises(ValueError, match=r"observation space.*FlattenObservation"):
        build(A2C, space)


@pytest.mark.parametrize("algorithm, space", [(DDPG, box(0)), (A2C, box(0)), (A2C, ODD[0])])
def test_an_action_space_that_cannot_work(algorithm, space):
    with pytest.raises(ValueError, match="action space"):
        build(algorithm, box(), space)
