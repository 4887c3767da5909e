"""Which environments are played in, and which are refused."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.utils import EzPickle
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnvWrapper

from sb3_ext import DQN, SAC, evaluate
from sb3_ext.callbacks import KeepBest
from sb3_ext.experts import record
from tests.helpers import Noise, box, small


def pendulum():
    return gym.make("Pendulum-v1", max_episode_steps=3)


@pytest.mark.parametrize(
    "wrap, space",
    [
        (lambda env: wrappers.RescaleAction(env, np.float32(-1), np.float32(1)), "action"),
        (lambda env: wrappers.RescaleObservation(env, np.float32(0), np.float32(1)), "observation"),
        (lambda env: wrappers.FrameStackObservation(env, 2), "observation"),
    ],
)
def test_an_environment_that_lacks_a_wrapper_is_refused(wrap, space):
    model = small(SAC, wrap(pendulum()))
    assert len(evaluate(model, wrap(pendulum()), 1)) == 1
    with pytest.raises(ValueError, match=f"The model's {space} space"):
        evaluate(model, pendulum(), 1)
    with pytest.raises(ValueError, match=f"The model's {space} space"):
        model.learn(1, KeepBest(pendulum()))


@pytest.mark.parametrize("play", [evaluate, record])
@pytest.mark.parametrize("space", [gym.spaces.Discrete(4), gym.spaces.Discrete(3, start=1), box()], ids=str)
def test_other_actions_are_refused(space, play):
    with pytest.raises(ValueError, match="The model's action space"):
        play(small(DQN, Noise(action_space=gym.spaces.Discrete(3))), Noise(action_space=space), 1)


def test_a_model_from_logs_plays_where_the_shapes_fit():
    logs = record(lambda seen: np.zeros(len(seen)), pendulum(), 2, seed=0)
    model = SAC("MlpPolicy", None, demonstrations=logs, action_space=pendulum().action_space, buffer_size=10)
    assert len(evaluate(model, pendulum(), 1)) == 1


class Rebuilt(Noise, EzPickle):
    """Copied as MuJoCo's environments are: from the constructor's arguments."""

    def __init__(self):
        Noise.__init__(self)
        EzPickle.__init__(self)


def with_closure():
    inner = Noise()
    return wrappers.TransformReward(inner, lambda reward: reward * inner.action_space.n)


@pytest.mark.parametrize(
    "make, cause", [(lambda: gym.Wrapper(Rebuilt()), "Rebuilt has its own way"), (with_closure, "using the original")]
)
def test_keep_best_refuses_a_copy_that_may_differ(make, cause):
    env = make()
    with pytest.raises(ValueError, match=f"{cause}.*environment of its own"):
        small(DQN, env).learn(1, KeepBest(env))


class Agents(VecEnvWrapper):
    """As SuperSuit's wrapper for SB3, it passes ``has_attr`` and ``seed`` on to something that lacks them."""

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        return self.venv.step_wait()

    def has_attr(self, attr_name):
        raise AttributeError("'ConcatVecEnv' object has no attribute 'has_attr'")

    def seed(self, seed=None):
        raise AttributeError("'ConcatVecEnv' object has no attribute 'seed'")


def test_auto_and_keep_best_need_no_has_attr_or_seed():
    def make():
        return Agents(make_vec_env("CartPole-v1", 2))

    model = DQN.auto(make(), learning_starts=99, seed=0).learn(4, keeper := KeepBest(make(), 2, 2))
    expected = evaluate(model, make_vec_env("CartPole-v1", 2), 2, seed=2**30).mean()
    assert keeper.scores[4] == expected


class Game:
    """The shape of a PettingZoo game."""

    possible_agents = ("first", "second")

    def observation_space(self, agent):
        return box()


@pytest.mark.parametrize("use", [DQN.auto, KeepBest, lambda env: evaluate(print, env), lambda env: record(print, env)])
def test_what_is_no_environment_is_named(use):
    with pytest.raises(ValueError, match="PettingZoo"):
        use(Game())
    with pytest.raises(ValueError, match="`env` must be"):
        use(Noise)
    with pytest.raises(ValueError, match="base_class='stable_baselines3'"):
        use(gym.vector.VectorEnv())  # As SuperSuit's own, it has no spaces for a single environment.
