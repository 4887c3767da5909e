"""A recording computes what torch would, or is not used. Recordings take bounded memory, and threads may share them."""

import datetime
import gc
import math
import os
import threading
import weakref
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch as th

from sb3_ext import A2C, C51, D4PG, DQN, SAC, TD3
from sb3_ext.fused import cache, engine
from sb3_ext.rules import Loss, Rule
from tests.fused.test_guards import assert_as_torch
from tests.fused.test_kernels import run_fused
from tests.helpers import Noise, small, weights

# ---- Which function a recording stands for


def pull(rule, action, goal, batch):
    values = rule.forward(batch.observations)[:, action]
    loss = ((values - goal) ** 2).mean()
    return Loss(loss, {"loss": loss, "mean_q": values.mean(), "td_error": loss})


def with_goal(rule, action, goal):
    return lambda batch: pull(rule, action, goal, batch)


LOSSES = {
    "two lambdas": lambda rule, n: [lambda batch: pull(rule, 0, 5, batch), lambda batch: pull(rule, 1, -5, batch)],
    "closures": lambda rule, n: [with_goal(rule, 0, 5), with_goal(rule, 1, -5)],
    "defaults": lambda rule, n: [lambda batch, i=i: pull(rule, i, 5 - 10 * i, batch) for i in range(2)],
    "partials": lambda rule, n: [partial(pull, rule, 0, 5), partial(pull, rule, 1, -5)],
    "a schedule in a closure": lambda rule, n: [with_goal(rule, 0, 5 - n)],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
def test_losses_are_told_apart_by_their_code_and_what_they_capture(name, monkeypatch):
    class Pulling(Rule):
        network_names = ("q_net",)

        def forward(self, observations):
            return self.policy.q_net(observations)

        def q_values(self, observations, actions=None):
            return self.forward(observations)

        def update(self, batch, clock, rng):
            losses = LOSSES[name](self, clock.n_updates)
            return [self.descend(loss, self.policy.optimizer, batch) for loss in losses][-1]

    monkeypatch.setattr(cache, "MAX_RECORDINGS", 4)
    algorithm = type("Own", (DQN,), {"rule_class": Pulling})
    reference, model = (small(algorithm, backend=name, learning_rate=0.01).learn(25) for name in ("torch", "auto"))
    np.testing.assert_allclose(weights(model), weights(reference), atol=1e-5)
    assert model.active_backend == ("torch" if "schedule" in name else "fused")


# ---- Python state


class Defaults:
    gain = 1.0


class Slotted(Defaults):
    __slots__ = ("factor",)


def scaled(features):
    return features * getattr(scaled, "gain", 1.0)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["shadows the class", "had a default", "named training", "computed name", "slot"])
def test_an_attribute_that_is_set_after_the_recording(case):
    holder = Slotted()
    forward, name = {
        "shadows the class": (lambda self, x: x * holder.gain, "gain"),
        "had a default": (lambda self, x: x * getattr(holder, "extra", 1.0), "extra"),
        "named training": (lambda self, x: x * holder.training, "training"),
        "computed name": (lambda self, x: x * getattr(holder, f"gain_{x.ndim}", 1.0), "gain_2"),
        "slot": (lambda self, x: x * holder.factor, "factor"),
    }[case]

    def change(extractor, step):
        if step == 17:
            setattr(holder, name, 3.0)

    def fresh_environment():
        vars(holder).clear()
        holder.training = holder.factor = 1.0
        return Noise()

    assert_as_torch(forward, "fused", change, fresh_environment)


def test_an_attribute_that_a_function_gets_after_the_recording():
    def change(extractor, step):
        if step == 17:
            scaled.gain = 3.0

    assert_as_torch(lambda self, x: scaled(x), "fused", change, vars(scaled).clear)


def forks_the_generator(self, x):
    with th.random.fork_rng([]):
        return x + th.randn_like(x)


def seeds_the_generator(self, x):
    th.default_generator.manual_seed(3)
    return x + th.randn_like(x)


def restores_numpys_generator(self, x):
    state = np.random.get_state()
    gain = np.random.random()
    np.random.set_state(state)
    return gain * x


def imports_a_clock(self, x):
    import time

    return x * (time.time() > 0)


OUTSIDE = {
    "fork_rng": forks_the_generator,
    "manual_seed": seeds_the_generator,
    "numpy's state": restores_numpys_generator,
    "environ": lambda self, x: x * float(os.environ["SB3_EXT_TEST_GAIN"]),
    "getenv": lambda self, x: x * float(os.getenv("SB3_EXT_TEST_GAIN")),
    "in environ": lambda self, x: x * (1 + ("SB3_EXT_TEST_UNSET" in os.environ)),
    "date": lambda self, x: x * (datetime.datetime.now().year > 0),
    "local import": imports_a_clock,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OUTSIDE)
def test_a_forward_that_uses_state_outside_the_model_runs_on_torch(name, monkeypatch):
    def change(extractor, step):
        monkeypatch.setenv("SB3_EXT_TEST_GAIN", "1" if step < 17 else "3")

    assert_as_torch(OUTSIDE[name], "torch", change, lambda: change(None, 0))


@pytest.mark.parametrize("algorithm", [SAC, A2C])
def test_the_action_distribution_is_never_an_older_one(algorithm):
    model = small(SAC) if algorithm is SAC else A2C("MlpPolicy", Noise())
    action_dist = (model.actor if algorithm is SAC else model.policy).action_dist
    for _ in range(2):  # A recording, and then a run.
        model.policy.predict(np.ones(3, np.float32))
        assert action_dist.distribution is not None
        model.predict(np.zeros(3, np.float32), deterministic=True)
        assert action_dist.distribution is None


# ---- Numbers


def test_division_and_means_of_whole_numbers_are_exact():
    whole = th.arange(200.0)

    def function(x):
        copies = x[:, None].repeat(1, 41)
        return [41 * x / 41, (41 * x).div_(41), copies.mean(1), copies.T.contiguous().mean(0)]

    for result in run_fused(function, [whole])[0]:
        assert result.tolist() == whole.tolist()


def test_small_probabilities_are_not_cut_to_zero():
    logits = th.tensor([[0.0, -35, -80, -95]])
    for result in run_fused(lambda x: [x.softmax(1), x.exp()], [logits])[0]:
        np.testing.assert_allclose(result[0], [math.exp(each) for each in (0, -35, -80, -95)], rtol=5e-3)


@pytest.mark.parametrize("algorithm", [DQN, C51, TD3, SAC, A2C])
def test_autocast_trains_on_torch_with_the_latest_weights(algorithm):
    model = A2C("MlpPolicy", Noise(), seed=0) if algorithm is A2C else small(algorithm)
    before = weights(model)
    with th.autocast("cpu", th.bfloat16):
        model.learn(20)
        assert model.active_backend == "torch"
    assert np.isfinite(weights(model)).all()
    assert (weights(model) != before).any()


def test_a_recording_is_not_run_under_autocast():
    model = small(TD3)
    observation = np.float32([0.123, 1.234, 2.345])
    plain = model.predict(observation)[0]
    with th.autocast("cpu", th.bfloat16):
        rounded = model.predict(observation)[0]
        with th.no_grad():
            model.actor.mu[0].weight.mul_(2)
        changed = model.predict(observation)[0]
    assert 0 < abs(rounded - plain).max() < 0.05
    assert (changed != rounded).any()


# ---- Memory and threads


def test_recordings_are_bounded_in_bytes_and_a_frequent_shape_gets_its_turn(monkeypatch):
    monkeypatch.setattr(engine, "MAX_BYTES_FOR_INFERENCE", 10_000)
    model = small(DQN)
    observations = np.ones((64, 3), np.float32)
    for size in range(64, 0, -1):
        model.predict(observations[:size], deterministic=True)
    kept = model._trainer.rule().engine.recordings[Rule._outputs]
    sizes = [recording.n_bytes for recording in kept]
    assert min(sizes) > 60 * (3 + 8 + 8) * 4  # The inputs and both hidden layers.
    assert sum(sizes) - max(sizes) < 10_000

    for _ in range(cache.MISSES_PER_ADMISSION):
        model.predict(observations[:1], deterministic=True)
    assert len(kept.recordings[0].inputs[0]) == 1


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [DQN, SAC])
def test_a_dropped_model_is_freed(algorithm):
    model = small(algorithm).learn(15)
    model.predict(np.ones(3, np.float32), deterministic=True)
    references = [weakref.ref(each) for each in (model, model.policy, model.replay_buffer)]
    del model
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


INSPECTIONS = {
    "discrete q_values": (DQN, lambda model, seen: model.q_values(seen)),
    "discrete distribution": (C51, lambda model, seen: model.return_distribution(seen)),
    "continuous q_values": (SAC, lambda model, seen: model.q_values(seen, np.zeros(2))),
    "continuous distribution": (D4PG, lambda model, seen: model.return_distribution(seen, np.zeros(2))),
    "drawn actions": (SAC, lambda model, seen: model.predict(seen, deterministic=False)),
}


@pytest.mark.parametrize("name", INSPECTIONS)
def test_another_thread_waits_for_an_update_and_leaves_its_mode_alone(name):
    algorithm, inspect = INSPECTIONS[name]
    model = small(algorithm, backend="torch")
    seen = SimpleNamespace(thread=None, was_training=None, results=[])

    def ask_in_the_middle_of_an_update(module, inputs):
        if module.training and seen.thread is None:
            seen.thread = threading.Thread(target=lambda: seen.results.append(inspect(model, np.ones(3, np.float32))))
            seen.thread.start()
            seen.thread.join(0.2)
            seen.was_training = module.training and not seen.results

    network = model.q_net if algorithm in (DQN, C51) else model.critic
    network.features_extractor.register_forward_pre_hook(ask_in_the_middle_of_an_update)
    model.learn(12)
    seen.thread.join()
    assert seen.was_training
    assert len(seen.results) == 1
