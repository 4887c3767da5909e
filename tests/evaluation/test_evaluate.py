"""`evaluate`, for models and controllers."""

import pickle
import random
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from sb3_contrib import MaskablePPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize, VecTransposeImage

import sb3_ext
from sb3_ext import DQN, IQN, NAF, Rainbow, evaluate
from sb3_ext.experts import record
from tests.helpers import Counter

SMALL = {"policy_kwargs": {"net_arch": [8]}, "buffer_size": 200, "seed": 0, "device": "cpu"}


class Gate(gym.Env):
    """Pays 1 for the one action that is allowed, ten times an episode."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,), np.float32), gym.spaces.Discrete(8)

    def __init__(self, length=10):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.open = 0, 0
        return self.observe(), {}

    def observe(self):
        return np.zeros(1, np.float32)

    def action_masks(self):
        return np.arange(8) == self.open

    def step(self, action):
        reward = float(action == self.open)
        self.t, self.open = self.t + 1, self.np_random.integers(8)
        return self.observe(), reward, self.t == self.length, False, {}


class Unmasked(gym.Env):
    observation_space, action_space = Gate.observation_space, Gate.action_space

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}


class Screen(Gate):
    observation_space = gym.spaces.Box(0, 255, (5, 6, 3), np.uint8)

    def observe(self):
        return self.np_random.integers(256, size=(5, 6, 3), dtype=np.uint8)


def normalized(n_envs=1, **options):
    return VecNormalize(make_vec_env("Pendulum-v1", n_envs, env_kwargs={"max_episode_steps": 20}), **options)


def by_hand(model, normalize, env, n_episodes, seed):
    returns = []
    for episode in range(n_episodes):
        observation, total, done = env.reset(seed=None if episode else seed)[0], 0.0, False
        while not done:
            action = model.predict(normalize(observation), deterministic=True)[0]
            observation, reward, terminated, truncated, _ = env.step(action)
            total, done = total + reward, terminated or truncated
        returns.append(total)
    return returns


def test_an_id_gives_the_returns_of_deterministic_episodes():
    model = DQN("MlpPolicy", "CartPole-v1", **SMALL)
    returns = evaluate(model, "CartPole-v1", 5, seed=3)
    assert returns.dtype == float
    assert returns.tolist() == by_hand(model, np.asarray, gym.make("CartPole-v1"), 5, 3)


@pytest.mark.slow
def test_several_environments_share_the_episodes_as_in_sb3():
    model = sb3.PPO("MlpPolicy", "CartPole-v1", seed=0, device="cpu")
    expected = evaluate_policy(model, make_vec_env("CartPole-v1", 3, seed=1), 7, return_episode_rewards=True)[0]
    assert evaluate(model, make_vec_env("CartPole-v1", 3), 7, seed=1).tolist() == expected


@pytest.mark.filterwarnings("ignore:.*VecNormalize")
@pytest.mark.parametrize("source", ["live", "loaded", "loaded with env", "stock"])
def test_statistics_apply_once_and_never_move(source, tmp_path):
    trained = normalized()
    model = (sb3.TD3 if source == "stock" else NAF)("MlpPolicy", trained, **SMALL).learn(60)
    if source.startswith("loaded"):
        model.save(tmp_path / "model")
        model = sb3_ext.load(tmp_path / "model", "Pendulum-v1" if source.endswith("env") else None, normalize=False)
    bare = gym.make("Pendulum-v1", max_episode_steps=20)
    expected = by_hand(model, trained.normalize_obs, bare, 2, 5)
    assert expected != pytest.approx(by_hand(model, np.asarray, bare, 2, 5))
    for env in (bare, DummyVecEnv([lambda: bare]), trained, normalized(), normalized(norm_obs=False)):
        wrapper = env if isinstance(env, VecNormalize) else trained
        kept = ("obs_rms", "ret_rms", "training", "norm_reward", "normalize_obs")
        before = pickle.dumps([vars(wrapper).get(name) for name in kept])
        assert evaluate(model, env, 2, seed=5) == pytest.approx(expected, rel=1e-5)
        assert pickle.dumps([vars(wrapper).get(name) for name in kept]) == before


def test_a_model_without_statistics_takes_the_environments():
    trained = normalized()
    model = sb3.TD3("MlpPolicy", trained, **SMALL).learn(60)
    expected = evaluate(model, trained, 2, seed=0)
    alone = sb3.TD3("MlpPolicy", "Pendulum-v1", **SMALL)
    alone.set_parameters(model.get_parameters())
    assert evaluate(alone, trained, 2, seed=0).tolist() == expected.tolist()


def test_frames_stacked_outside_the_statistics():
    model = sb3_ext.A2C("MlpPolicy", VecFrameStack(normalized(), 2), seed=0, device="cpu").learn(40)
    expected = evaluate(model, model.get_env(), 2, seed=0)
    assert evaluate(model, VecFrameStack(normalized(), 2), 2, seed=0).tolist() == expected.tolist()
    with pytest.raises(ValueError, match="wrapped in that same order"):
        evaluate(model, VecFrameStack(normalized().venv, 2))


@pytest.mark.parametrize(
    "wrap", [lambda env: env, VecNormalize, lambda env: VecNormalize(VecTransposeImage(env))], ids=range(3)
)
def test_images_are_transposed_as_in_training(wrap):
    model = DQN("MlpPolicy", wrap(DummyVecEnv([Screen])), **SMALL).learn(20)
    assert evaluate(model, Screen(), 8, seed=0).tolist() == evaluate(model, model.get_env(), 8, seed=0).tolist()


def test_masks_apply_to_the_models_that_train_with_them():
    masked = DQN("MlpPolicy", Gate(), use_masking=True, **SMALL)
    for model in (masked, MaskablePPO("MlpPolicy", Gate(), device="cpu")):
        assert evaluate(model, DummyVecEnv([Gate, Gate]), 3).tolist() == [10, 10, 10]
    assert evaluate(DQN("MlpPolicy", Gate(), **SMALL), Gate(), seed=0).max() < 10
    with pytest.raises(ValueError, match="action_masks"):
        evaluate(masked, Unmasked())


def test_only_an_episode_that_is_still_going_is_cut():
    model = DQN("MlpPolicy", Gate(), use_masking=True, **SMALL)
    returns = evaluate(model, DummyVecEnv([Gate, lambda: Gate(None)]), 6, max_episode_steps=15)
    assert sorted(returns) == [10, 10, 10, 15, 15, 15]


def test_a_monitor_gives_the_returns_from_before_other_wrappers():
    class Lives(gym.Wrapper):
        def step(self, action):
            observation, reward, self.over, _, info = self.env.step(action)
            return observation, reward / 7, self.over or self.unwrapped.t == 5, False, info

        def reset(self, **options):
            return self.env.reset(**options) if getattr(self, "over", True) else (self.unwrapped.observe(), {})

    model = DQN("MlpPolicy", Gate(), use_masking=True, **SMALL)
    assert evaluate(model, Lives(Monitor(Gate())), 2).tolist() == [10, 10]


@pytest.mark.parametrize("cls", [IQN, Rainbow])
def test_training_goes_on_as_if_nothing_was_evaluated(cls):
    def run(between):
        model = cls("MlpPolicy", "CartPole-v1", learning_starts=10, **SMALL).learn(30)
        between(model)
        model.learn(30, reset_num_timesteps=False)
        return model.policy.parameters_to_vector().tolist(), random.random(), np.random.random(), th.rand(1)

    assert run(lambda model: evaluate(model, "CartPole-v1", 2, seed=9)) == run(lambda model: None)


def test_bad_arguments_are_named():
    model = DQN("MlpPolicy", "CartPole-v1", **SMALL)
    for name, value in [("n_episodes", 0), ("seed", -1), ("max_episode_steps", 0)]:
        with pytest.raises(ValueError, match=name):
            evaluate(model, "CartPole-v1", **{name: value})


def test_a_rule_sees_raw_observations_and_its_actions_are_checked():
    def rule(observations):
        return np.clip(-observations[:, 2:], -2, 2)

    stand_in = SimpleNamespace(predict=lambda observation, deterministic: (rule(observation[None])[0], None))
    bare = gym.make("Pendulum-v1", max_episode_steps=20)
    expected = by_hand(stand_in, np.asarray, bare, 2, 5)
    scaled = gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(bare))
    for env in (bare, normalized(), scaled):
        assert evaluate(rule, env, 2, seed=5) == pytest.approx(expected, rel=1e-5)
    with pytest.raises(ValueError, match="outside Box"):
        evaluate(lambda observations: np.full(len(observations), 3), bare)


def test_a_saved_model_plays_as_the_model_and_a_rule_may_remember(tmp_path):
    class Counting:
        def predict(self, observations, state=None, episode_start=None, deterministic=False):
            steps = np.where(episode_start, 0, state) if state is not None else np.zeros(len(observations), int)
            return steps, steps + 1

    (model := DQN("MlpPolicy", Gate(), use_masking=True, **SMALL)).save(tmp_path / "model")
    assert evaluate(tmp_path / "model.zip", Gate(), 2).tolist() == evaluate(model, Gate(), 2).tolist() == [10, 10]
    assert evaluate(Counting(), env := Counter(gym.spaces.Discrete(3), length=3), 2).tolist() == [3, 3]
    assert np.ravel(env.actions).tolist() == record(Counting(), env, 2)["actions"].tolist() == [0, 1, 2] * 2
