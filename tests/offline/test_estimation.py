"""`estimate_return`, on a chain whose values are a linear solve."""

import io
import warnings

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext import A2C, DQN, TD3, load
from sb3_ext.experts import record
from sb3_ext.offline import estimate_return
from tests.envs import Noise, box, small
from tests.offline.test_learning import one_step_logs

GAMMA, LENGTH = 0.9, 5
# By state and action. State 3 is the end.
NEXT, PAY = np.array([[0, 1], [0, 2], [1, 3]]), np.array([[1.0, 0], [0, 2], [5, -4]])


def exact_value(chances):
    """Of the first state, for a policy that takes action 1 with these chances."""
    policy = np.stack([1 - np.asarray(chances), chances], axis=1)
    moves = (policy[:, :, None] * np.eye(4)[NEXT][:, :, :3]).sum(axis=1)
    return np.linalg.solve(np.eye(3) - GAMMA * moves, (policy * PAY).sum(axis=1))[0]


def chain_logs(chance, unit=1.0):
    """Episodes so short that a plain discounted sum would be far from the value."""
    rng, rows = np.random.default_rng(0), []
    for _ in range(1200):
        state = 0
        for step in range(LENGTH):
            following = NEXT[state, action := int(rng.random() < chance)]
            rows.append((state, action, unit * PAY[state, action], following % 3, following == 3, step == LENGTH - 1))
            if (state := following) == 3:
                break
    names = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations")
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


def model_playing(actions, logs):
    spaces_given = {"observation_space": spaces.Discrete(3), "action_space": spaces.Discrete(2)}
    model = DQN("MlpPolicy", None, gamma=GAMMA, demonstrations=logs, **spaces_given)
    model.predict = lambda observations, deterministic: (np.array(actions)[observations.ravel()], None)
    return model


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("actions, unit", [([1, 1, 0], 1e4), ([1, 1, 1], 1e-4), ([0, 0, 0], 1)])
def test_both_values_are_exact(actions, unit):
    logs = chain_logs(0.4, unit)
    estimate = estimate_return(model_playing(actions, logs), logs)
    assert estimate.estimated / unit == pytest.approx(exact_value(actions), rel=0.005)
    assert estimate.logged / unit == pytest.approx(exact_value([0.4] * 3), rel=0.05)


def test_a_clone_equals_its_logs_and_a_stranger_gets_a_warning():
    logs = chain_logs(0)
    estimate = estimate_return(model_playing([0, 0, 0], logs), logs)
    assert estimate.estimated == estimate.logged == pytest.approx(1 / (1 - GAMMA), rel=0.01)
    with pytest.warns(UserWarning, match="In 100% of the logged states"):
        estimate_return(model_playing([1, 1, 1], logs), logs)


def test_continuous_actions_inside_and_outside_the_logs():
    actions = np.random.default_rng(0).uniform(20, 40, 1000)
    logs = one_step_logs(actions, actions**2)
    model = TD3("MlpPolicy", None, action_space=box(1, 0, 100), demonstrations=logs)
    model.predict = lambda observations, deterministic: (np.full(len(observations), 35), None)
    estimate = estimate_return(model, logs)
    assert (estimate.estimated, estimate.logged) == pytest.approx((35**2, np.mean(actions**2)), rel=0.002)
    assert estimate.unsupported == 0
    model.predict = lambda observations, deterministic: (np.full(len(observations), 60), None)
    with pytest.warns(UserWarning, match="is a guess"):
        estimate_return(model, logs)


@pytest.mark.parametrize("space", [spaces.Discrete(2), box()])
def test_a_policy_that_mirrors_the_logs_gets_a_warning_among_many_entries(space):
    observations = np.random.default_rng(0).normal(size=(3000, 17)).astype(np.float32)
    logs = {**one_step_logs(observations[:, 0] > 0, np.zeros(3000)), "observations": observations}
    logs["next_observations"] = observations
    model = (TD3 if space.shape else DQN)("MlpPolicy", None, action_space=space, demonstrations=logs, gamma=0.5)
    model.predict = lambda observations, deterministic: (observations[:, 0] > 0, None)
    assert estimate_return(model, logs).unsupported < 0.02
    model.predict = lambda observations, deterministic: (observations[:, 0] < 0, None)
    with pytest.warns(UserWarning, match="is a guess"):
        # In truth all of them. A regression blurs the step, and hides the continuous choices that lie near it.
        assert estimate_return(model, logs).unsupported > (0.4 if space.shape else 0.6)


def test_what_is_refused():
    logs = chain_logs(0.4)
    order = np.random.default_rng(0).permutation(len(logs["rewards"]))
    with pytest.raises(ValueError, match="not in episode order"):
        estimate_return(model_playing([0, 0, 0], logs), {name: values[order] for name, values in logs.items()})
    with pytest.raises(TypeError, match="off-policy"):
        estimate_return(A2C("MlpPolicy", "CartPole-v1"), logs)


def test_a_model_that_takes_raw_observations_is_not_normalised_twice():
    env = VecNormalize(make_vec_env(lambda: Noise(box(3, 90, 110), box(2))))
    small(TD3, env).learn(30).save(file := io.BytesIO())
    logs = record(lambda rows: np.zeros((len(rows), 2)), Noise(box(3, 90, 110), box(2)), 20, seed=0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        plain, raw = (estimate_return(load(file, normalize=normalize), logs) for normalize in (None, True))
    assert raw == plain
