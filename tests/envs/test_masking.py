"""Action masks: how they are read, stored and obeyed."""

import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib.common.envs import InvalidActionEnvDiscrete
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3.common.callbacks import CallbackList, EvalCallback, EveryNTimesteps
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy as plain_evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_ext import DQN, QRDQN, load
from sb3_ext.envs import masking
from sb3_ext.experts import record
from tests.helpers import DISCRETE, Counter, Noise, small


class Strict(Noise):
    def step(self, action):
        assert self.mask[action]
        return super().step(action)


class TwoRooms(Counter):
    """Alternates between rooms 0 and 1. Action 1 pays 10 in room 0 and is barred in room 1; action 0 pays 1.

    Episodes stop after three steps, in room 1, and the next starts in room 0 with its other mask.
    """

    def action_masks(self):
        return [True, self.steps % 2 == 0]

    def step(self, action):
        assert self.action_masks()[action]
        self.steps += 1
        return np.float32([self.steps % 2]), 10.0 if action else 1.0, False, self.steps == 3, {}


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", DISCRETE)
@pytest.mark.parametrize("options", [{}, {"param_noise": True, "noisy": False}, {"noisy": True, "backend": "torch"}])
def test_no_barred_action_is_ever_taken(algorithm, options):
    model = small(algorithm, make_vec_env(Strict, 2), use_masking=True, **options).learn(120)
    model.exploration_rate = 0.5
    chosen = model.predict(np.zeros((200, 3)), deterministic=False, action_masks=np.array([False, True, True]))[0]
    assert set(chosen) == {1, 2}


@pytest.mark.slow
@pytest.mark.parametrize("algorithm, options", [(DQN, {}), (DQN, {"double_q": True, "backend": "torch"}), (QRDQN, {})])
def test_masked_values(algorithm, options):
    settings = {"gamma": 0.5, "learning_rate": "lin_0.02", "batch_size": 32, "target_update_interval": 20}
    model = small(algorithm, TwoRooms(), use_masking=True, exploration_final_eps=1, **settings, **options)
    for network in model._trained_networks()[0][:2]:  # Makes the barred action look best wherever it is never tried.
        list(network.parameters())[-1].data[1::2] += 100
    model.learn(1500)
    # V0 = 10 + V1 / 2 and V1 = 1 + V0 / 2.
    values = model.q_values(np.float32([[0], [1]]))
    np.testing.assert_allclose([*values[0], values[1, 0]], [5, 14, 8], atol=0.15)


@pytest.mark.parametrize("n_steps, expected", [(1, [False, True, False]), (2, [True, False, False])])
def test_the_next_mask_is_that_of_the_last_summed_step(n_steps, expected):
    buffer = small(DQN, TwoRooms(), use_masking=True, n_steps=n_steps).learn(6).replay_buffer
    assert buffer._gather(np.arange(3), np.ones(3, np.float32), None).next_masks[:, 1].tolist() == expected


def test_an_unknown_final_mask_is_never_guessed(monkeypatch):
    monkeypatch.setattr(masking, "keep_final_masks", lambda _: None)  # As for environments in other processes.
    with pytest.raises(ValueError, match="FinalActionMask"):
        small(DQN, TwoRooms(), use_masking=True).learn(6)


def test_sb3_contribs_evaluation_and_callback():
    def make():
        return Monitor(InvalidActionEnvDiscrete(dim=4, ep_length=10, n_invalid_actions=3))

    model, callback = small(DQN, make(), use_masking=True), MaskableEvalCallback(make(), eval_freq=20, verbose=0)
    model.learn(20, callback)
    assert callback.last_mean_reward > 8.9  # After the first step, only the rewarded action is allowed.
    assert evaluate_policy(model, make())[0] > 8.9


@pytest.mark.parametrize("algorithm", DISCRETE)
def test_a_model_with_masks_does_not_choose_without_them(algorithm, tmp_path):
    small(algorithm, use_masking=True).save(tmp_path / "model")
    with pytest.raises(ValueError, match="action_masks"):
        load(tmp_path / "model").predict(np.zeros(3))


class OwnEvaluation(EvalCallback):
    def _on_step(self):
        assert isinstance(self.model, DQN)
        self.model.visits = self.n_calls
        if self.n_calls == 1:  # At a time of its own.
            self.last_mean_reward = plain_evaluate_policy(self.model, self.eval_env, 20)[0]
        return True


@pytest.mark.parametrize("kind", [EvalCallback, OwnEvaluation])
@pytest.mark.parametrize("verb", ["learn", "learn_offline"])
@pytest.mark.parametrize(
    "nest",
    [
        lambda inner: inner,
        lambda inner: [CallbackList([EveryNTimesteps(5, inner)])],
        lambda inner: EvalCallback(Monitor(Strict()), callback_on_new_best=inner, eval_freq=5, verbose=0),
    ],
)
def test_sb3s_evaluation_callback_keeps_to_the_masks_of_its_own_environment(kind, verb, nest):
    logs = record(lambda observations, action_masks: action_masks.argmax(axis=1), Strict(), 3)
    model = small(DQN, Strict(), use_masking=True, demonstrations=logs)
    callback = kind(make_vec_env(Strict, 2), eval_freq=1, verbose=0)
    getattr(model, verb)(10, nest(callback))
    assert np.isfinite(callback.last_mean_reward) and callback.model is model
    assert kind is EvalCallback or model.visits == callback.n_calls


def test_a_model_with_masks_teaches_only_a_pupil_with_masks():
    options = {"expert": small(DQN, use_masking=True), "expert_prob": 1}
    assert small(DQN, Strict(), use_masking=True, **options).learn(40).num_timesteps == 40
    with pytest.raises(ValueError, match="`use_masking=True`"):
        small(DQN, **options).learn(5)


def test_mask_errors():
    class Stuck(Counter):
        def action_masks(self):
            return [self.steps < 4] * 2

    with pytest.raises(ValueError, match="at step 4 allows no action at all in environment 0"):
        small(DQN, Stuck(), use_masking=True).learn(10)
    assert small(DQN, Stuck(length=4), use_masking=True).learn(20)._n_updates == 10  # In a final state it is fine.
    with pytest.raises(ValueError, match="ActionMasker"):
        small(DQN, Counter(), use_masking=True)
    with pytest.raises(ValueError, match=r"`action_masks` has shape \(2,\)"):
        small(DQN, Counter(spaces.Discrete(3))).predict(np.zeros(1), action_masks=[True, True])
    with pytest.raises(ValueError, match=r"expert.*forbids"):
        small(DQN, TwoRooms(), use_masking=True, expert=lambda o: np.ones(len(o)), expert_prob=1).learn(5)
