"""`gamma` as a schedule."""

import io

import numpy as np
import pytest
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer

from sb3_ext import A2C, D4PG, DQN, NAF, load
from sb3_ext.offline import estimate_return
from sb3_ext.schedules import linear
from tests.helpers import Counter, Each, Loop, small, weights
from tests.rules.test_closed_form import STATE, TWO, solve

RISING = linear(0.1, 0.75, until=0.25)


@pytest.mark.parametrize(
    "options",
    [
        {"n_steps": 2, "auto_scale": True},
        {"replay_buffer_class": ReplayBuffer},
        {"n_steps": 2, "replay_buffer_class": NStepReplayBuffer, "replay_buffer_kwargs": {"n_steps": 2}},
    ],
)
def test_values_end_at_those_of_the_last_discount(options):
    model = solve(DQN, Loop(TWO, lambda *_: 1), gamma=RISING, **options)
    np.testing.assert_allclose(model.q_values(STATE), 1 / (1 - 0.75), atol=0.05)


@pytest.mark.parametrize("algorithm", [DQN, NAF, D4PG])
def test_a_schedule_is_the_same_as_assigning_its_values(algorithm):
    def assign(callback):
        callback.model.gamma = RISING(1 - callback.num_timesteps / 80)

    options = {"n_steps": 3, "learning_starts": 4, "auto_scale": False}
    scheduled = small(algorithm, gamma=repr(RISING), **options).learn(80, Each(lambda _: None))
    assigned, constant = small(algorithm, **options).learn(80, Each(assign)), small(algorithm, gamma=0.75, **options)
    np.testing.assert_array_equal(weights(scheduled), weights(assigned))
    assert not np.allclose(weights(scheduled), weights(constant.learn(80)), atol=1e-6)


def test_auto_scale_fits_the_returns_of_the_current_discount():
    def usual_return(gamma):
        model = small(DQN, Counter(), gamma=gamma, auto_scale=True, learning_starts=1000).learn(200)
        model.train(gradient_steps=1)  # The range moves with the updates.
        return model._trainer.return_scaling.in_env_units(0)

    assert usual_return(linear(0.5, 0.9, until=0.1)) == pytest.approx(1 / (1 - 0.9), rel=0.01)


def test_a_loaded_model_has_the_schedule_and_its_place_in_it():
    small(DQN, Counter(), gamma=RISING).learn(20).save(file := io.BytesIO())
    model, states = load(file), np.zeros((50, 1), np.float32)
    logs = {"observations": states, "next_observations": states, "actions": np.zeros(50, int), "rewards": np.ones(50)}
    logs["actions"] += model.predict(states[0], deterministic=True)[0]
    assert model.gamma == RISING
    assert estimate_return(model, logs | {"terminations": np.zeros(50, bool)}).logged == pytest.approx(4, rel=0.02)


def test_a_discount_above_one_is_refused_whenever_it_comes():
    with pytest.raises(ValueError, match="`gamma` must be"):
        small(DQN, gamma="linear(start=0.9, end=1.1)")
    with pytest.raises(ValueError, match=r"`gamma` must be .* not 1\.5"):
        small(DQN, gamma=lambda remaining: 0.9 if remaining > 0.5 else 1.5).learn(40)


def test_a2c_takes_only_a_number():
    with pytest.raises(ValueError, match="`gamma` must be a number for A2C"):
        A2C("MlpPolicy", "CartPole-v1", gamma=RISING)
    model = A2C("MlpPolicy", Loop(TWO, lambda *_: 1))
    with pytest.raises(ValueError, match="Cannot assign `gamma`"):
        model.gamma = RISING
    assert model.learn(20).rollout_buffer.gamma == 0.99
