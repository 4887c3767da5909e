"""A network of the user's can rest on any Python value. Whatever that does, the weights are those that torch gives."""

import itertools
import random
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_ext import DQN
from sb3_ext.fused.recording import Recording
from tests.helpers import Each, Noise, small, weights

GAIN = 1.0
CONFIG = SimpleNamespace(inner=SimpleNamespace(gain=1.0), gains={"a": [1.0]}, array=np.ones(1, np.float32))


class Base(BaseFeaturesExtractor):
    shared = 1.0

    def __init__(self, space):
        super().__init__(space, 3)
        self.layer, self.drop, self.gain, self.calls, self.seen = nn.Linear(3, 3), nn.Dropout(0.1), 1.0, 0, []
        self.tensor, self.counter, self.rng = th.ones(3), itertools.count(1), np.random.default_rng(0)
        self.register_buffer("count", th.zeros(()))


@pytest.fixture(autouse=True)
def fresh_values(monkeypatch):
    monkeypatch.setitem(globals(), "GAIN", 1.0)


def run(forward, backend, change=None, env=None):
    global GAIN
    GAIN, Base.shared, CONFIG.inner.gain, CONFIG.gains["a"][0], CONFIG.array[0] = [1.0] * 5
    extractor = type("Own", (Base,), {"forward": lambda self, x: forward(self, self.layer(x))})
    keywords = {"features_extractor_class": extractor, "net_arch": [], "optimizer_kwargs": {"eps": 1e-3}}
    model = small(DQN, env, backend=backend, learning_rate=0.01, exploration_final_eps=0, policy_kwargs=keywords)
    return model.learn(
        30, change and Each(lambda callback: change(model.q_net.features_extractor, callback.num_timesteps))
    )


def assert_as_torch(forward, ends_on, change=None, env=lambda: None):
    reference, model = (run(forward, backend, change, env()) for backend in ("torch", "auto"))
    np.testing.assert_allclose(weights(model), weights(reference), atol=1e-5)
    assert model.active_backend == ends_on
    return reference.q_net.features_extractor, model.q_net.features_extractor


def helper(features):
    return GAIN * features


def closure():
    gain = 1.0

    def change(_):
        nonlocal gain
        gain = 3 - gain

    return lambda self, x: gain * x, change


READS = {
    "attribute": (lambda self, x: self.gain * x, lambda own: setattr(own, "gain", 3.0)),
    "by name": (lambda self, x: getattr(self, "ga" + "in") * x, lambda own: setattr(own, "gain", 3.0)),
    "class attribute": (lambda self, x: self.shared * x, lambda own: setattr(Base, "shared", 3.0)),
    "shadowed": (lambda self, x: self.shared * x, lambda own: setattr(own, "shared", 3.0)),
    "global": (lambda self, x: helper(x), lambda own: globals().update(GAIN=3.0)),
    "closure": closure(),
    "object": (lambda self, x: CONFIG.inner.gain * x, lambda own: setattr(CONFIG.inner, "gain", 3.0)),
    "containers": (lambda self, x: CONFIG.gains["a"][0] * x, lambda own: CONFIG.gains["a"].__setitem__(0, 3.0)),
    "array": (lambda self, x: th.tensor(CONFIG.array) * x, lambda own: CONFIG.array.fill(3)),
    "tensor": (lambda self, x: self.tensor * x, lambda own: own.tensor.fill_(3)),
    "new tensor": (lambda self, x: self.tensor * x, lambda own: setattr(own, "tensor", th.full((3,), 3.0))),
    "new buffer": (lambda self, x: (1 + self.count) * x, lambda own: setattr(own, "count", th.tensor(3.0))),
    "torch's attribute": (lambda self, x: self.drop(x), lambda own: setattr(own.drop, "p", 0.6)),
    "a module that is not called": (lambda self, x: self.drop.p * x, lambda own: setattr(own.drop, "p", 0.6)),
    "branch": (lambda self, x: x.tanh() if self.seen else x, lambda own: own.seen.append(1)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", READS)
def test_a_value_that_a_callback_changes_is_recorded_again(name):
    forward, change = READS[name]
    steps = (17, 24) if name == "closure" else (17,)
    assert_as_torch(forward, "fused", lambda own, step: change(own) if step in steps else None)
    assert (
        abs(
            weights(run(forward, "auto"))
            - weights(run(forward, "auto", lambda own, step: change(own) if step in steps else None))
        ).max()
        > 1e-3
    )


def test_a_value_that_the_environment_changes():
    class Curriculum(Noise):
        total = 0

        def step(self, action):
            self.total += 1
            globals().update(GAIN=1.0 + (self.total > 17))
            return super().step(action)

    assert_as_torch(lambda self, x: GAIN * x, "fused", env=Curriculum)


@pytest.mark.parametrize(
    "change",
    [
        lambda own: setattr(own.drop, "p", 0.5),
        lambda own: setattr(own.layer.weight, "data", 2 * own.layer.weight.data),
        lambda own: setattr(own.layer, "bias", nn.Parameter(th.ones(3))),
        lambda own: own.layer.weight.requires_grad_(False),
    ],
    ids=["attribute", "storage", "parameter", "frozen"],
)
def test_the_environment_changes_one_of_torchs_layers_in_the_users_network(change):
    class Meddling(Noise):
        total = 0

        def step(self, action):
            self.total += 1
            if self.total == 17:
                change(self.model.q_net.features_extractor)
            return super().step(action)

    def trained_weights(backend):
        env = Meddling()
        extractor = type("Own", (Base,), {"forward": lambda self, x: self.drop(self.layer(x))})
        keywords = {"features_extractor_class": extractor, "net_arch": [], "optimizer_kwargs": {"eps": 1e-3}}
        env.model = small(DQN, env, backend=backend, learning_rate=0.01, policy_kwargs=keywords)
        return weights(env.model.learn(30))

    np.testing.assert_allclose(trained_weights("fused"), trained_weights("torch"), atol=1e-5)


def test_a_value_that_keeps_changing_ends_on_torch_after_a_few_recordings(monkeypatch):
    recorded, record = [], Recording.record
    monkeypatch.setattr(Recording, "record", lambda self, *a, **k: recorded.append(self) or record(self, *a, **k))
    assert_as_torch(lambda self, x: self.gain * x, "torch", lambda own, step: setattr(own, "gain", 1 + step / 30))
    assert len([each for each in recorded if each.optimizer]) < 8


def counts(self, x):
    self.calls += 1
    return x * (1 + self.calls % 3)


def remembers(self, x):
    self.seen.append(len(x))
    return x


def counts_globally(self, x):
    global GAIN
    GAIN = 3 - GAIN
    return GAIN * x


def keeps_its_output(self, x):
    self.last = x.detach()
    return x


def adds_to_a_constant(self, x):
    return th.tensor([[1.0, 2, 3]]).add_(x.detach().mean()) * x


class InNumpy(th.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return th.from_numpy(grad.numpy() ** 3)


UNRECORDABLE = {
    "counts": counts,
    "remembers": remembers,
    "counts globally": counts_globally,
    "keeps its output": keeps_its_output,
    "adds to a constant": adds_to_a_constant,
    "iterator": lambda self, x: x * (1 + next(self.counter) % 3),
    "item": lambda self, x: x * x.abs().max().item(),
    "branch": lambda self, x: x if x.sum() > 0 else -x,
    "list": lambda self, x: x * x.flatten().tolist()[0],
    "numpy": lambda self, x: x * th.from_numpy(np.sign(np.asarray(x.detach()))),
    "numpy in the backward pass": lambda self, x: InNumpy.apply(x),
    "mask": lambda self, x: x + x[x > 0].sum(),
    "nonzero": lambda self, x: x * len((x > 0).nonzero()),
    "numpy's numbers": lambda self, x: x * np.random.random(),
    "python's numbers": lambda self, x: x * (1 + (random.random() < 0.3)),
    "own numbers": lambda self, x: x * self.rng.random(),
    "clock": lambda self, x: x * (time.time() > 0),
    "print": lambda self, x: print(end="") or x,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", UNRECORDABLE)
def test_what_cannot_be_recorded_runs_on_torch_exactly_once_for_each_call(name):
    reference, own = assert_as_torch(UNRECORDABLE[name], "torch")
    assert (own.calls, own.seen) == (reference.calls, reference.seen)


def fills_a_cache(self, x):
    if not hasattr(self, "cache"):
        self.register_buffer("cache", x.detach().mean(), persistent=False)
    return x * self.cache


RECORDABLE = {
    "counts in a buffer": lambda self, x: x * (1 + self.count.add_(1) / 50),
    "draws from torch": lambda self, x: x + th.randn_like(x) * th.rand(()),
    "fills a cache": fills_a_cache,
    "makes a module": lambda self, x: nn.Softmax(1)(x),
    "asks for its mode": lambda self, x: x * (2 if self.training else 1),
    "samples": lambda self, x: th.distributions.Normal(x, 0.1).rsample(),
}


@pytest.mark.parametrize("name", RECORDABLE)
def test_state_in_tensors_and_torchs_random_numbers_can_be_recorded(name):
    reference, own = assert_as_torch(RECORDABLE[name], "fused")
    assert own.count == reference.count
