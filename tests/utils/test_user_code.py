"""However the user replaces a method, the fast paths call it."""

import functools
import io
import json
from unittest import mock

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th

from sb3_ext import DQN, TD3
from sb3_ext.utils.user_code import Origin, is_overridden, is_user_class, origin_of
from tests.helpers import Noise, action_space_for, small


def test_modules_are_told_apart_by_where_they_are():
    expected = {
        DQN.__module__: Origin.THIS_PACKAGE,
        sb3.DQN.__module__: Origin.KNOWN_LIBRARY,
        json.__name__: Origin.STANDARD_LIBRARY,
        "builtins": Origin.STANDARD_LIBRARY,
        pytest.__name__: Origin.OTHER_LIBRARY,
        Noise.__module__: Origin.PROJECT,
    }
    assert {name: origin_of(name) for name in expected} == expected


def test_a_subclass_made_by_calling_type_is_the_users():
    assert is_user_class(type("Made", (DQN,), {})) and not is_user_class(DQN) and not is_user_class(th.nn.Linear)


def test_a_subclass_that_replaces_other_methods_does_not_override_this_one():
    class Own(DQN):
        def train(self, *args, **options):
            super().train(*args, **options)

    model = small(Own)
    assert is_overridden(model, "predict", "train") and not is_overridden(model, "predict", "load", "absent")


def always_zero(predict):
    @functools.wraps(predict)
    def safe(*args, **options):
        actions, state = predict(*args, **options)
        return actions * 0, state

    return safe


def in_a_subclass(algorithm, monkeypatch):
    return small(type("Safe", (algorithm,), {"predict": always_zero(algorithm.predict)}), learning_starts=0)


def under_a_decorator_of_torchs(algorithm, monkeypatch):
    monkeypatch.setattr(algorithm, "predict", th.no_grad()(always_zero(algorithm.predict)))
    return small(algorithm, learning_starts=0)


def by_patching_the_class(algorithm, monkeypatch):
    model = small(algorithm, learning_starts=0)
    assert not is_overridden(model, "predict")  # This answer must not be remembered.
    monkeypatch.setattr(algorithm, "predict", always_zero(algorithm.predict))
    return model


def on_the_instance(algorithm, monkeypatch):
    model = small(algorithm, learning_starts=0)
    model.predict = always_zero(model.predict)
    return model


def with_a_mock(algorithm, monkeypatch):
    zeros = np.zeros((1, *action_space_for(algorithm).shape), int)
    monkeypatch.setattr(algorithm, "predict", mock.Mock(return_value=(zeros, None)))
    return small(algorithm, learning_starts=0)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [DQN, TD3])
@pytest.mark.parametrize(
    "override", [in_a_subclass, under_a_decorator_of_torchs, by_patching_the_class, on_the_instance, with_a_mock]
)
def test_a_safety_rule_in_predict_holds_in_training_and_stops_an_export(algorithm, override, monkeypatch):
    model = override(algorithm, monkeypatch).learn(30)
    stored = model.replay_buffer.actions[:30]
    taken = model.policy.unscale_action(stored) if algorithm is TD3 else stored
    np.testing.assert_allclose(taken, 0, atol=1e-6)
    with pytest.raises(ValueError, match="code of your own"):
        model.export_onnx(io.BytesIO())
