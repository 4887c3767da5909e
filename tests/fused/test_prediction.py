"""``predict`` runs a recording, and still gives what the policy does."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces

from sb3_ext import A2C, C51, D4PG, DQN, NAF, QRDQN, TD3, Rainbow
from sb3_ext.rules import Rule
from tests.helpers import BRANCHES, Noise, box, small

OBSERVATIONS = np.random.default_rng(0).normal(0, 3, (40, 3))


def assert_as_the_policy(model):
    for observation in (OBSERVATIONS, OBSERVATIONS[:1], *OBSERVATIONS[:10], OBSERVATIONS.astype(int)[::-1]):
        ours, theirs = (each.predict(observation, deterministic=True)[0] for each in (model, model.policy))
        np.testing.assert_allclose(ours, theirs, atol=2e-6, strict=True)
        assert type(ours) is np.ndarray


@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithm, options",
    [
        (DQN, {}),
        (DQN, {"dueling": "max", "auto_scale": True, "layer_norm": True, "env": Noise(action_space=BRANCHES)}),
        (C51, {"cvar_alpha": 0.3}),
        (QRDQN, {"policy_kwargs": {"activation_fn": th.nn.Tanh}}),
        (Rainbow, {}),
        (NAF, {}),
        (TD3, {}),
        (D4PG, {}),
    ],
)
def test_the_actions_are_the_policys(algorithm, options):
    model = small(algorithm, **options).learn(20)
    assert_as_the_policy(model)
    assert all(recording.steps for recording in model._trainer.backend.rule.engine.recordings[Rule._outputs])


def test_a2cs_actions_are_the_policys_also_when_drawn():
    for space in (box(2, -0.1, 0.1), spaces.Discrete(4), spaces.MultiBinary(2)):
        model = A2C("MlpPolicy", Noise(action_space=space), seed=0)
        assert_as_the_policy(model)
        drawn = [th.manual_seed(0) and each.predict(OBSERVATIONS)[0] for each in (model, model.policy)]
        np.testing.assert_allclose(*drawn, atol=2e-6, strict=True)


def test_a_recording_made_in_inference_mode_serves_outside_it():
    model = small(TD3, policy_kwargs={"activation_fn": th.nn.Mish})
    with th.inference_mode():
        first = model.predict(OBSERVATIONS)[0]
    np.testing.assert_array_equal(model.predict(OBSERVATIONS)[0], first)


EDITS = {
    "in place": lambda layers: layers[0].weight.data.mul_(2),
    "new data": lambda layers: setattr(layers[0].weight, "data", 2 * layers[0].weight.data),
    "same memory, transposed": lambda layers: setattr(layers[2].weight, "data", layers[2].weight.data.T),
    "new parameter": lambda layers: setattr(layers[0], "bias", th.nn.Parameter(th.ones(8))),
    "no bias": lambda layers: setattr(layers[0], "bias", None),
    "new layer": lambda layers: layers.__setitem__(1, th.nn.ELU()),
    "new forward": lambda layers: setattr(layers[1], "forward", th.tanh),
    "hook": lambda layers: layers[0].register_forward_hook(lambda _, __, outputs: -outputs),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_seen_at_once(edit):
    model = small(TD3)
    before = model.predict(OBSERVATIONS)[0]
    EDITS[edit](model.actor.mu)
    assert (model.predict(OBSERVATIONS)[0] != before).any()
    assert_as_the_policy(model)


def test_a_replaced_network_or_method_and_a_copy():
    model, other = small(TD3), small(TD3, seed=1)
    before, twin = model.predict(OBSERVATIONS)[0], copy.deepcopy(model)
    model.policy.actor = other.actor
    assert (model.predict(OBSERVATIONS)[0] == other.predict(OBSERVATIONS)[0]).all()
    model.policy._predict = lambda rows, deterministic: th.ones(len(rows), 2)
    assert (model.predict(OBSERVATIONS)[0] == 3).all() and (twin.predict(OBSERVATIONS)[0] == before).all()


@pytest.mark.parametrize("wrong", [np.zeros(4), np.zeros((2, 2, 3)), (np.zeros(3), {}), np.zeros(())])
def test_the_errors_are_sb3s(wrong):
    messages = []
    for algorithm in (DQN, sb3.DQN):
        with pytest.raises(ValueError) as error:
            algorithm("MlpPolicy", Noise(box(3))).predict(wrong, deterministic=True)
        messages.append(str(error.value))
    assert messages[0] == messages[1]


def test_threads_can_share_a_model_and_the_observation_is_left_alone():
    model, rows = small(TD3), np.tile(OBSERVATIONS.astype(np.float32), (20, 1))
    expected = [model.predict(row)[0] for row in rows.copy()]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal([action for action, _ in pool.map(model.predict, rows)], expected)
