"""What is learnt from is what happened, whatever wraps, uses or replaces the environment."""

import contextlib

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize

from sb3_ext import A2C, DQN, evaluate
from tests.helpers import Counter, Each, Noise, box, small

pytestmark = pytest.mark.filterwarnings("ignore:Evaluation environment", "ignore:Training and eval env")
CUT = "A callback stepped or reset the training environment"


def at_steps(function, *steps):
    return Each(lambda callback: function() if callback.num_timesteps in steps else None)


class KeepsFinals(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.finals = []

    def step(self, action):
        observation, *rest = self.env.step(action)
        self.finals += [observation] * int(rest[1] or rest[2])
        return observation, *rest


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.int64, np.uint8, np.float32, np.float64, bool])
@pytest.mark.parametrize("in_dict", [False, True])
def test_an_episodes_last_observation_is_stored_exactly_under_vec_normalize(dtype, in_dict):
    space = spaces.Box(0, 1 if dtype is bool else 50, (4,), dtype)
    env = KeepsFinals(Noise(spaces.Dict(x=space, y=box()) if in_dict else space))
    wrapped = VecNormalize(DummyVecEnv([lambda: env]), clip_obs=0.5)
    buffer = small(DQN, wrapped, "MultiInputPolicy" if in_dict else "MlpPolicy").learn(60).replay_buffer
    stored = buffer.next_observations["x"] if in_dict else buffer.next_observations
    assert len(env.finals) > 5
    np.testing.assert_array_equal(stored[buffer.dones > 0], [final["x"] if in_dict else final for final in env.finals])


class Parity(Counter):
    """Only the action of the count's parity is allowed."""

    def __init__(self):
        super().__init__(length=20)

    def action_masks(self):
        return np.arange(2) == self.steps % 2

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(action != self.steps % 2), *rest


def assert_true(model, cuts):
    """Each step counts up and took the allowed action, and returns stop exactly at ``cuts`` and episodes' ends."""
    buffer, size = model.replay_buffer, model.replay_buffer.size()
    starts, ends = buffer.observations[:size, 0, -1], buffer.next_observations[:size, 0, -1]
    assert size == model.num_timesteps and (ends == starts + 1).all()
    assert (buffer.rewards[:size] == 1).all() or not model.use_masking
    assert (buffer.timeouts[:size, 0].nonzero()[0] + 1).tolist() == cuts
    assert ((starts[1:] == ends[:-1]) | (buffer.timeouts + buffer.dones > 0)[: size - 1, 0]).all()


WRAPPERS = {
    "plain": lambda: make_vec_env(Parity),
    "normalized": lambda: VecNormalize(make_vec_env(Parity)),
    "stacked": lambda: VecFrameStack(make_vec_env(Parity), 2),
    "in another process": lambda: make_vec_env(
        Parity, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"}
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("use", ["evaluation", "reset", "step"])
def test_a_callback_that_uses_the_training_environment(wrapper, use):
    with contextlib.closing(WRAPPERS[wrapper]()) as env:
        model = small(DQN, env, use_masking=True, train_freq=4)
        uses = {"evaluation": lambda: evaluate(model, env, 1), "reset": env.reset, "step": lambda: env.step([0])}
        with pytest.warns(UserWarning, match=CUT):
            model.learn(44, at_steps(uses[use], 7, 33))
        assert_true(model, cuts=[7, 33])


def test_an_evaluation_callback_on_the_bare_environment():
    env = Parity()
    with pytest.warns(UserWarning, match=CUT):
        assert_true(
            small(DQN, env).learn(40, [EvalCallback(env, eval_freq=15, n_eval_episodes=1, verbose=0)]), [15, 30]
        )


@pytest.mark.filterwarnings("error")
def test_an_evaluation_elsewhere_cuts_nothing():
    callback = EvalCallback(make_vec_env(Parity), eval_freq=15, n_eval_episodes=1, verbose=0)
    assert_true(small(DQN, Parity()).learn(40, callback).learn(9, reset_num_timesteps=False), [])


def test_an_evaluation_on_the_bare_environment_between_two_runs():
    env = gym.wrappers.TimeLimit(Parity(), 99)
    model = small(DQN, env).learn(8)
    evaluate_policy(model, env, 1)
    assert_true(model.learn(8, reset_num_timesteps=False), [8])


@pytest.mark.parametrize("wrapper", ["plain", "normalized"])
def test_set_env_in_a_callback(wrapper):
    first, second = WRAPPERS[wrapper](), WRAPPERS[wrapper]()
    model = small(DQN, first, use_masking=True, train_freq=4)
    model.learn(40, at_steps(lambda: model.set_env(second), 13))
    assert_true(model, cuts=[13])
    assert [len(env.get_attr("actions")[0]) for env in (first, second)] == [13, 27]


def test_hers_buffer_follows_set_env():
    model = small(DQN, BitFlippingEnv(4), "MultiInputPolicy", replay_buffer_class=HerReplayBuffer).learn(14)
    model.set_env(BitFlippingEnv(4))
    assert model.replay_buffer.env is model.env


@pytest.mark.filterwarnings(f"ignore:{CUT}")
@pytest.mark.parametrize("how", ["set_env", "reset"])
@pytest.mark.parametrize("at", [2, 5])
def test_a2c_bootstraps_where_its_episode_is_cut(how, at):
    model = A2C("MlpPolicy", Counter(), 0.0, gamma=0.5, seed=0)
    cut = (lambda: model.set_env(Counter())) if how == "set_env" else (lambda: model.env.reset())
    model.learn(5, at_steps(cut, at))
    value = model.policy.predict_values(model.policy.obs_to_tensor(np.float32([at]))[0]).item()
    assert model.rollout_buffer.observations.ravel().tolist() == [*range(at), *range(5 - at)]
    assert model.rollout_buffer.returns.ravel()[at - 1] == pytest.approx(1 + 0.5 * value)
