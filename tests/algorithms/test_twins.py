"""A drop-in passes for the class of SB3's that it replaces, also in the zoo's callbacks."""

import io

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
from rl_zoo3 import callbacks
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

import sb3_ext
from sb3_ext import SAC, TQC
from tests.helpers import Each, Noise, box, small, weights

SB3_CLASSES = [sb3.A2C, sb3.DQN, sb3.DDPG, sb3.TD3, sb3.SAC, sb3_contrib.TQC, sb3_contrib.QRDQN]


@pytest.mark.parametrize("twin", SB3_CLASSES)
def test_a_drop_in_is_an_instance_of_exactly_what_its_twin_is(twin):
    ours = getattr(sb3_ext, twin.__name__)

    class Subclass(ours):
        pass

    for other in SB3_CLASSES:
        assert issubclass(ours, other) == issubclass(Subclass, other) == issubclass(twin, other)


class Waiting(callbacks.ParallelTrainCallback):
    """Lets each round of training finish, so that the result does not depend on timing."""

    def _on_rollout_end(self):
        super()._on_rollout_end()
        if hasattr(self, "process"):
            self.process.join()


@pytest.mark.parametrize("algorithm", [SAC, TQC])
def test_the_parallel_callback_trains_a_copy_and_the_model_gets_its_weights(algorithm):
    needs_pickle = {"net_arch": [8], "activation_fn": lambda: nn.Tanh()}
    model = small(algorithm, train_freq=10, policy_kwargs=needs_pickle)
    before = weights(model)
    callback = callbacks.ParallelTrainCallback(gradient_steps=3)

    def wait_before_the_last_rollout_ends(each):
        if each.num_timesteps == 25:
            callback.process.join()

    model.learn(30, [Each(wait_before_the_last_rollout_ends), callback])
    assert type(callback._model) is algorithm
    assert callback._model._n_updates >= 6 and model._n_updates == 0
    assert (weights(model) != before).any()
    assert (weights(model) == weights(callback._model)).all()
    assert callbacks.SAC is sb3.SAC

    model.save(file := io.BytesIO())
    assert (weights(sb3_ext.load(file, allow_pickle=True)) == weights(callback._model)).all()


def test_the_copy_follows_the_schedules_and_the_statistics_of_auto_scale():
    model = small(SAC, train_freq=10, auto_scale=True, learning_rate="linear(start=1e-3, end=1e-4)")
    model.learn(40, callback := Waiting(gradient_steps=1))
    learner = callback._model
    assert learner.actor.optimizer.param_groups[0]["lr"] == pytest.approx(1e-4)
    collected = model.replay_buffer.observations[:40, 0]
    scaled = learner.policy.auto_scale.observations(learner.policy.obs_to_tensor(collected)[0]).numpy()
    np.testing.assert_allclose(scaled.mean(axis=0), 0, atol=1e-4)


def test_the_copy_trains_on_normalised_observations():
    env = VecNormalize(make_vec_env(lambda: Noise(action_space=box(2))))
    small(SAC, env, train_freq=10).learn(20, callback := Waiting(gradient_steps=1))
    assert callback._model.get_vec_normalize_env() is env
    assert callback._model._n_updates == 2


def test_what_the_parallel_callback_would_ignore_is_refused():
    with pytest.raises(ValueError, match="`prioritized` does not work with ParallelTrainCallback"):
        small(SAC, prioritized=True).learn(20, callbacks.ParallelTrainCallback())
