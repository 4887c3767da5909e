"""An override at ``load`` has the effect that assigning it has."""

import io

import numpy as np
import pytest
from stable_baselines3.common.noise import NormalActionNoise

from sb3_ext import A2C, DQN, SAC, TD3, load
from tests.helpers import Noise, action_space_for, small, weights


def saved(model):
    model.save(file := io.BytesIO())
    return file


@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithm, trained_with, name, value",
    [
        (SAC, {}, "ent_coef", "auto_0.05"),
        (SAC, {"ent_coef": "auto_0.05"}, "ent_coef", "auto_0.05"),
        (SAC, {"ent_coef": 0.2}, "ent_coef", "auto"),
        (SAC, {}, "ent_coef", 0.2),
        (DQN, {"param_noise": True}, "param_noise_initial_std", 2.0),
        (TD3, {"action_noise_std": 0.3}, "action_noise", NormalActionNoise(np.zeros(2), np.ones(2))),
    ],
)
def test_training_goes_on_as_after_an_assignment(algorithm, trained_with, name, value):
    file = saved(small(algorithm, **trained_with).learn(20))
    overridden = load(file, Noise(action_space=action_space_for(algorithm)), **{name: value})
    assigned = load(file, Noise(action_space=action_space_for(algorithm)))
    setattr(assigned, name, value)
    for model in (overridden, assigned):
        model.learn(40, reset_num_timesteps=False)
    assert overridden._n_updates > 10
    np.testing.assert_array_equal(weights(overridden), weights(assigned))


def test_only_a_new_first_temperature_replaces_the_learnt_one():
    model = small(SAC).learn(20)
    file = saved(model)
    assert load(file, ent_coef="auto_0.05").log_ent_coef.exp().item() == pytest.approx(0.05)
    assert load(file, ent_coef="auto").log_ent_coef.item() == model.log_ent_coef.item() != 0


def test_a2c_refuses_optimiser_settings_that_it_would_ignore():
    file = saved(A2C("MlpPolicy", Noise(), rms_prop_eps=1e-3))
    load(file, use_rms_prop=True, rms_prop_eps=1e-3)  # The zoo passes a run's whole config again.
    for name, value in ("use_rms_prop", False), ("rms_prop_eps", 1e-5):
        with pytest.raises(ValueError, match=f"`{name}` cannot change a saved model's optimiser"):
            load(file, **{name: value})
