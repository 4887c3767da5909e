"""What A3C computes. test_ray.py has what needs real processes."""

import copy
import json
import threading
import zipfile

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import FakeImageEnv, SimpleMultiObsEnv
from stable_baselines3.common.logger import configure
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import sb3_ext
from sb3_ext import A2C, A3C
from sb3_ext.policies import A3CCNN
from tests.distributed.envs import AtStep, Tagged

pytestmark = pytest.mark.usefixtures("in_process")


def weights(model):
    return th.nn.utils.parameters_to_vector(model.policy.parameters()).detach()


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_one_worker_trains_as_a2c_does(env, in_process):
    options = {"learning_rate": "lin_0.001", "n_steps": 10, "gamma": 0.9, "ent_coef": 0.01}
    model = A3C("MlpPolicy", env, n_workers=1, seed=0, **options)
    initial = copy.deepcopy(model.policy.state_dict())
    model.learn(250)
    twin = A2C("MlpPolicy", env, seed=in_process[0].seed, **options)
    twin.policy.load_state_dict(initial)
    twin.set_random_seed(twin.seed)  # A worker seeds once its networks are built.
    # Rounding errors add up over 25 updates, of which each moves a weight by up to 0.01.
    th.testing.assert_close(weights(model), weights(twin.learn(250)), atol=1e-4, rtol=0)


def test_callbacks_logs_and_saving(tmp_path):
    model = A3C("MlpPolicy", make_env=lambda: Tagged(length=10), n_steps=10, n_workers=3)
    model.set_logger(configure(str(tmp_path), ["csv"]))
    seen = []
    evaluation = EvalCallback(make_vec_env(Tagged), eval_freq=100, n_eval_episodes=1, log_path=tmp_path, verbose=0)
    note = AtStep(lambda callback: seen.append((callback.locals["worker"], float(callback.locals["rewards"][0]))))
    model.learn(300, [evaluation, note, CheckpointCallback(155, tmp_path)], log_interval=10)

    assert evaluation.evaluations_timesteps == [100, 200, 300]
    assert {worker for worker, _ in seen} == {0, 1, 2}
    assert len({reward for _, reward in seen}) == 30  # No two episodes alike, and no bootstrap in a shown reward.
    log = pd.read_csv(tmp_path / "progress.csv").dropna(subset="rollout/ep_len_mean")
    assert log["train/n_updates"].tolist() == [10, 20, 30]
    assert (log["rollout/ep_len_mean"] == 10).all() and log["train/value_loss"].notna().all()

    file = tmp_path / "rl_model_155_steps.zip"
    entries = json.loads(zipfile.ZipFile(file).read("data"))
    assert not [name for name, entry in entries.items() if isinstance(entry, dict) and ":serialized:" in entry]
    loaded = sb3_ext.load(file, make_env=Tagged)
    assert (type(loaded), loaded.n_workers) == (A3C, 3)
    assert loaded.learn(20, reset_num_timesteps=False).num_timesteps == 175
    with pytest.raises(ValueError, match="`env=` or `make_env=`"):
        sb3_ext.load(file).learn(10)


def test_settings_assigned_in_a_run_reach_the_workers(in_process):
    def assign(callback):
        model.n_steps, model.n_workers = 3, 5

    model = A3C("MlpPolicy", Tagged(), n_steps=10, n_workers=1)
    model.learn(19, AtStep(assign))
    assert (model.num_timesteps, model._n_updates, len(in_process)) == (19, 4, 1)
    model.learn(3)
    assert len(in_process) == 6


def test_a_callback_stops_training():
    model = A3C("MlpPolicy", "CartPole-v1").learn(1000, AtStep(lambda callback: callback.num_timesteps < 33))
    assert (model.num_timesteps, model._n_updates) == (33, 1)


def test_workers_copy_an_environment_with_its_wrappers_and_settings():
    env = gym.wrappers.TimeLimit(Tagged(spaces.Discrete(3, start=-1)), 7)
    model = A3C("MlpPolicy", env).learn(100)
    assert {episode["l"] for episode in model.ep_info_buffer} == {7}


def test_each_worker_has_its_own_epsilon():
    model = A3C("MlpPolicy", Tagged(), 0.0, n_steps=100, n_workers=3, exploration_eps=1.0, seed=0)
    with th.no_grad():
        model.policy.action_net.bias[0] = 30
    taken = [[], [], []]
    model.learn(3000, AtStep(lambda callback: taken[callback.locals["worker"]].append(callback.locals["actions"][0])))
    np.testing.assert_allclose(2 * np.mean(taken, axis=1), [0, 0.5, 1], atol=0.15)


def test_stacked_images_and_dicts(in_process):
    images = VecFrameStack(make_vec_env(lambda: FakeImageEnv(screen_height=40, screen_width=40)), 4)
    A3C("CnnPolicy", images, n_workers=1, policy_kwargs={"features_extractor_class": A3CCNN}).learn(20)
    A3C("MultiInputPolicy", VecFrameStack(make_vec_env(SimpleMultiObsEnv), 2), n_workers=1).learn(20)
    assert in_process[0].model._last_obs.shape == (1, 4, 40, 40)
    assert in_process[1].model._last_obs["vec"].shape == (1, 10)


class Normalised(FlattenExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space)
        self.flatten = th.nn.BatchNorm1d(2)


def test_batch_statistics_reach_the_learner_and_frozen_weights_stay():
    model = A3C("MlpPolicy", Tagged(), policy_kwargs={"features_extractor_class": Normalised})
    frozen = model.policy.action_net.weight.requires_grad_(False).clone()
    model.learn(100)
    assert (model.policy.features_extractor.flatten.running_mean > 0).all()
    assert th.equal(model.policy.action_net.weight, frozen)


@pytest.mark.parametrize(
    "reward, error, words", [(np.nan, ValueError, "NaN or infinite reward"), (3e38, FloatingPointError, "diverged")]
)
def test_nothing_that_is_not_finite_reaches_the_weights(reward, error, words):
    model = A3C("MlpPolicy", Tagged(length=4, fail=lambda: reward))
    before = weights(model)
    with pytest.raises(error, match=words), np.errstate(all="ignore"):
        model.learn(100)
    assert th.equal(weights(model), before)


@pytest.mark.parametrize(
    "env, options, words",
    [
        (lambda: "CartPole-v1", {"n_workers": 0}, "`n_workers`"),
        (lambda: "CartPole-v1", {"make_env": "CartPole-v1"}, "`make_env`"),
        (lambda: None, {}, "`env`"),
        (lambda: make_vec_env("CartPole-v1", 2), {}, "`n_envs`"),
        (lambda: VecNormalize(make_vec_env("CartPole-v1")), {}, "`VecNormalize`"),
    ],
)
def test_what_cannot_work_is_refused_at_construction(env, options, words):
    with pytest.raises(ValueError, match=words):
        A3C("MlpPolicy", env(), **options)


def test_other_mistakes_are_named():
    with pytest.raises(TypeError, match="Did you mean `n_workers`"):
        A3C("MlpPolicy", "CartPole-v1", workers=2)
    with pytest.raises(ValueError, match="Pass `make_env=`"):
        A3C("MlpPolicy", Tagged(fail=threading.Lock())).learn(10)
    with pytest.raises(ValueError, match="Observation spaces do not match"):
        A3C("MlpPolicy", "CartPole-v1", make_env=Tagged).learn(10)
    with pytest.raises(ValueError, match="`make_env` must return one Gymnasium environment"):
        A3C("MlpPolicy", Tagged(), make_env=lambda: make_vec_env(Tagged)).learn(10)
