"""The trainer's own loop and the one through SB3's hooks do the same, and a replaced hook is never passed over."""

from functools import wraps

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise

from sb3_ext import DDPG, DQN, Rainbow
from tests.helpers import Each, small, weights

HOOKS = ["collect_rollouts", "_sample_action", "_update_info_buffer", "_store_transition", "_on_step", "train"]
HOOKS += ["_update_current_progress_remaining", "_update_learning_rate", "dump_logs"]
MODELS = {
    "episodes": lambda: small(DQN, train_freq=(2, "episode"), gradient_steps=-1, learning_rate="lin_0.01"),
    "gaps": lambda: small(DQN, gym.make_vec("CartPole-v1", 3), gradient_steps=-1, target_update_interval=9),
    "successes": lambda: small(DQN, BitFlippingEnv(2), "MultiInputPolicy", train_freq=4),
    "extras": lambda: small(Rainbow, auto_scale=True, use_masking=True, gamma="linear(start=0.5, end=0.9)"),
    "noise": lambda: small(DDPG, action_noise=OrnsteinUhlenbeckActionNoise(np.zeros(2), np.ones(2))),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_callback_or_a_hook_that_does_nothing_changes_nothing(name):
    def summary(callback=None, has_hook=False):
        model = MODELS[name]()
        if has_hook:
            model._on_step = model._on_step
        model.learn(101, callback, log_interval=None)
        counts = model.num_timesteps, model._n_updates, model._episode_num, model.exploration_rate
        scores = [info["r"] for info in model.ep_info_buffer], list(model.ep_success_buffer)
        return weights(model).tolist(), counts, scores, model.logger.name_to_value

    assert summary() == summary(Each(lambda _: True)) == summary(has_hook=True)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["instance", "class", "subclass"])
@pytest.mark.parametrize("name", HOOKS)
def test_a_replaced_hook_runs_without_a_callback(name, where, monkeypatch):
    calls, original = [], getattr(DQN, name)

    @wraps(original)
    def hook(self, *args, **kwargs):
        calls.append(self.num_timesteps)
        return original(self, *args, **kwargs)

    cls = type("Own", (DQN,), {name: hook}) if where == "subclass" else DQN
    model = cls("MlpPolicy", "CartPole-v1", learning_starts=10, seed=0)
    if where == "instance":
        setattr(model, name, hook.__get__(model))
    elif where == "class":
        monkeypatch.setattr(DQN, name, hook)
    model.learn(100, log_interval=1)
    assert len(calls) > 1


def test_a_logger_of_the_users_hears_of_every_step():
    class Listening(Logger):
        def record(self, key, value, exclude=None):
            heard.append(key)

    model, heard = small(DQN), []
    model.set_logger(Listening(None, []))
    model.learn(15)
    assert (heard.count("rollout/exploration_rate"), heard.count("train/loss")) == (15, 5)


def test_a_callback_can_replace_a_hook_in_mid_run():
    def replace(callback):
        if callback.num_timesteps == 3:
            model._sample_action = lambda *_: (np.array([2]), np.array([2]))

    model = small(DQN, train_freq=50)
    assert (model.learn(50, Each(replace)).replay_buffer.actions[3:50] == 2).all()
