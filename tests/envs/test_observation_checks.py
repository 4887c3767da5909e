"""No model acts on an observation that is not finite, or is outside a discrete space."""

import io

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext import A2C, C51, D4PG, DQN, SAC, load
from tests.helpers import CONTINUOUS, DISCRETE, Noise, box, small


@pytest.mark.parametrize("algorithm", [*DISCRETE, *CONTINUOUS, A2C])
def test_every_class_refuses_what_is_not_finite(algorithm):
    model = A2C("MlpPolicy", Noise()) if algorithm is A2C else small(algorithm)
    batch = np.zeros((40, 3), np.float32)
    batch[39, 1] = -np.inf
    for observation in np.float32([0, np.nan, 0]), [0, np.inf, -np.inf], [0, None, 0], batch:
        for deterministic in (True, False):
            with pytest.raises(ValueError, match=r"NaN or infinite value at index \[(39, )?1\]"):
                model.predict(observation, deterministic=deterministic)
    model.predict(np.float32([50, -50, 0]))  # The bounds of a Box are not enforced.


def test_values_are_refused_as_actions_are():
    discrete = small(C51)
    continuous = small(D4PG)
    for method in ("q_values", "return_distribution"):
        with pytest.raises(ValueError, match="observation has a NaN"):
            getattr(discrete, method)(np.full(3, np.nan))
        with pytest.raises(ValueError, match="observation has a NaN"):
            getattr(continuous, method)(np.full(3, np.nan), np.zeros(2))
        with pytest.raises(ValueError, match="`actions` has a NaN"):
            getattr(continuous, method)(np.zeros(3), np.full(2, np.nan))


@pytest.mark.parametrize(
    "space, inside, outside",
    [
        (spaces.Discrete(3, start=-1), [-1, 1, 1.0, np.int8(0), np.array([-1, 1])], [-2, 2, 0.5, np.array([0, 2])]),
        (spaces.MultiDiscrete([2, 3], start=[1, 0]), [[1, 0], (2, 2), [[1, 2]] * 3], [[0, 0], (1, 3), [1.5, 0]]),
        (spaces.MultiBinary(2), [[0, 1], np.array([True, False])], [[0, 2], [-1, 0], [0.5, 0]]),
        (
            spaces.Dict(gear=spaces.Discrete(2), speed=box(1)),
            [{"gear": 1, "speed": [7.0]}],
            [{"gear": 2, "speed": [0.0]}],
        ),
    ],
)
def test_a_discrete_space_is_enforced(space, inside, outside):
    model = small(DQN, Noise(space), "MultiInputPolicy" if isinstance(space, spaces.Dict) else "MlpPolicy")
    for observation in inside:
        model.predict(observation)
    for observation in outside:
        with pytest.raises(ValueError, match="which is outside"):
            model.predict(observation)


def test_the_error_names_the_key():
    model = small(DQN, Noise(spaces.Dict(gear=spaces.Discrete(2), speed=box(1))), "MultiInputPolicy")
    with pytest.raises(ValueError, match="`speed` has a NaN"):
        model.predict({"gear": 0, "speed": np.float32([np.nan])})


def test_normalising_does_not_clip_an_infinity_into_a_reading():
    small(DQN, VecNormalize(make_vec_env(Noise))).learn(20).save(file := io.BytesIO())
    with pytest.raises(ValueError, match="NaN or infinite"):
        load(file, normalize=True).predict(np.float32([np.inf, 0, 0]))


def test_the_memory_goes_on_as_if_the_reading_had_not_come():
    model = small(SAC, memory=True)
    first, second = np.float32([[0.1, 0.2, 0.3], [0.3, 0.1, 0.2]])
    _, state = model.predict(first, episode_start=True)
    expected_action, expected_state = model.predict(second, (state[0].copy(),), episode_start=False)

    with pytest.raises(ValueError, match="observation has a NaN"):
        model.predict(np.float32([np.nan, 0, 0]), state, episode_start=False)
    action, state = model.predict(second, state, episode_start=False)
    np.testing.assert_array_equal(action, expected_action)
    np.testing.assert_array_equal(state, expected_state)

    with pytest.raises(ValueError, match="`state` has a NaN"):
        model.predict(second, (state[0] * np.nan,), episode_start=False)
