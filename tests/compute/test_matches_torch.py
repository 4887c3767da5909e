"""The fused backend against the torch path, which is the reference."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from sb3_ext import C51, DDPG, DQN, NAF, QRDQN, TD3
from sb3_ext.compute import products
from sb3_ext.replay.uniform import integers
from tests.algorithms.test_combinations import continuous_expert, expert
from tests.envs import BRANCHES, CONTINUOUS, FAMILIES, Noise, action_space_for, box, small, weights

OBSERVATIONS = [
    spaces.Discrete(5),
    spaces.Box(0, 9, (2, 2), np.int32),
    spaces.Box(0, 255, (1, 3, 3), np.uint8),
    spaces.Dict(a=box(2), b=spaces.Discrete(2)),
]


def branched_expert(observations, action_masks=None):
    scores = np.tile(observations, 3) + (0 if action_masks is None else 9 * action_masks)
    return np.stack([part.argmax(axis=1) for part in np.split(scores, [3, 5], axis=1)], axis=1) + BRANCHES.start


@st.composite
def options_for(draw, algorithm, branches=False):
    def pick(*values):
        return draw(st.sampled_from(values))

    keywords = {
        "net_arch": draw(st.lists(st.integers(3, 20), max_size=3)),
        "activation_fn": pick(th.nn.ReLU, th.nn.Tanh),
        # With Adam's usual epsilon, rounding in a gradient that is truly 0 becomes a step of full size.
        "optimizer_kwargs": {"eps": 1e-3, "weight_decay": pick(0, 0.1), "betas": pick((0.9, 0.999), (0.5, 0.9))},
    }
    options = {name: draw(st.booleans()) for name in ("prioritized", "layer_norm", "param_noise", "auto_scale")}
    options |= {
        "policy_kwargs": keywords,
        "n_steps": pick(1, 3),
        "seed": draw(st.integers(0, 99)),
        "tau": pick(0.1, 1.0),
    }
    options |= {"target_update_interval": pick(1, 3), "batch_size": pick(1, 8, 33)}
    if draw(st.booleans()):
        rule = continuous_expert if algorithm in CONTINUOUS else branched_expert if branches else expert
        options |= {"expert": rule, "expert_prob": 0.4, "bc_weight": pick(0, 0.7)}
    if algorithm in (DQN, NAF, DDPG):
        options["huber_delta"] = pick(None, 0.3)
    if not issubclass(algorithm, DDPG):
        options["max_grad_norm"] = pick(None, 0.05)
    if algorithm is NAF:
        options["covariance"] = pick("full", "diag")
    elif issubclass(algorithm, DDPG):
        keywords["n_critics"], options["saturation_penalty"] = pick(1, 2, 3), pick(0, 0.5)
        if algorithm is TD3:
            options["policy_delay"] = pick(1, 3)
            options |= {"twin_objective": pick("first", "mean"), "target_actor": pick(True, False)}
            options |= pick({}, {"n_atoms": 7}, {"n_atoms": 7, "cvar_alpha": 0.4})
        options |= {"q_filter": "expert" in options and pick(False, True), "critic_learning_rate": pick(None, 3e-3)}
    else:
        target = pick(None, "double_q", *(() if algorithm is C51 or branches else ("munchausen",)))
        options |= {"dueling": pick(None, "avg", "max", "naive"), "use_masking": pick(False, True)}
        options |= {"noisy": not options["param_noise"] and pick(False, True), **({target: True} if target else {})}
        if algorithm is not DQN:
            options["cvar_alpha"] = 1.0 if branches else pick(1.0, 0.4)
            support = {} if options["auto_scale"] else {"v_min": -3, "v_max": 4}
            options |= {"kappa": pick(0, 0.5, 1)} if algorithm is QRDQN else support
    return options


def assert_backends_agree(algorithm, space=None, policy="MlpPolicy", actions=None, **options):
    actions = actions or action_space_for(algorithm)
    models = []
    for backend in ("torch", "fused"):  # One after the other, since TD3 draws from torch's generator.
        model = small(algorithm, Noise(space, actions), policy, learning_rate=1e-3, backend=backend, **options)
        initial = weights(model)
        models.append(model.learn(18, log_interval=None))
    reference, fused = models
    assert abs(weights(fused) - initial).max() > 1e-4
    np.testing.assert_allclose(weights(fused), weights(reference), atol=1e-5)
    np.testing.assert_allclose(fused.replay_buffer.actions, reference.replay_buffer.actions, atol=1e-4)
    assert fused.logger.name_to_value == pytest.approx(reference.logger.name_to_value, rel=1e-3, abs=1e-5)
    if fused.prioritized:
        ours, theirs = (model.replay_buffer._priorities.leaves ** (1 / 0.6) for model in (fused, reference))
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("algorithm", [*FAMILIES, TD3])
@settings(max_examples=40)
@given(st.data())
def test_losses_priorities_and_weights(algorithm, data):
    assert_backends_agree(algorithm, **data.draw(options_for(algorithm)))


@pytest.mark.parametrize("algorithm", [DQN, C51, QRDQN])
@given(st.data())
def test_branches(algorithm, data):
    assert_backends_agree(algorithm, actions=BRANCHES, **data.draw(options_for(algorithm, branches=True)))


@pytest.mark.parametrize("floor", [0.1, 0.95])
def test_naf_below_its_first_slope_floor(floor, monkeypatch):
    monkeypatch.setattr("sb3_ext.rules.continuous._RECOVERY_UPDATES", 1e-9)
    monkeypatch.setattr("sb3_ext.rules.continuous._LAST_LEAST_SLOPE", floor)
    assert_backends_agree(NAF, policy_kwargs={"net_arch": [], "optimizer_kwargs": {"eps": 1e-3}})


@pytest.mark.parametrize("algorithm", [DQN, DDPG])
@pytest.mark.parametrize("space", OBSERVATIONS)
@pytest.mark.parametrize("auto_scale", [False, True])
def test_observations_that_need_preprocessing(algorithm, space, auto_scale):
    policy = "MultiInputPolicy" if isinstance(space, spaces.Dict) else "MlpPolicy"
    assert_backends_agree(algorithm, space, policy, auto_scale=auto_scale)


@pytest.mark.parametrize("torch_multiplies, threads", [(False, 1), (True, 1), (True, 2)])
@pytest.mark.parametrize("activation", [th.nn.Tanh, th.nn.ReLU])
def test_wide_networks_through_each_library(torch_multiplies, threads, activation, monkeypatch, request):
    th.set_num_threads(threads)
    request.addfinalizer(lambda: th.set_num_threads(1))
    monkeypatch.setattr(products, "_prefers_torch", lambda work: torch_multiplies)
    keywords = {"net_arch": [200, 150], "activation_fn": activation, "optimizer_kwargs": {"eps": 1e-3}}
    assert_backends_agree(DDPG, batch_size=128, policy_kwargs=keywords)
    assert bool(packed) == (activation is th.nn.ReLU)  # Dead units were left out.


@given(st.integers(0, 999))
def test_products_without_dead_units_as_they_come_and_go(seed):
    rng = np.random.default_rng(seed)
    shapes = (6, 70), (70, 5), (6, 5), (6, 5), (70, 5)
    d_outputs, weight, inputs, d_inputs, d_weight = arrays = [rng.normal(size=s).astype(np.float32) for s in shapes]
    products = live_units.LiveProducts(*arrays)
    for share in rng.permutation([0, 0.1, 0.3, 0.35, 0.6, 1]):
        d_outputs[:] = rng.normal(size=(6, 70)) * (rng.random(70) < share) * (rng.random((6, 70)) < 0.7)
        products()
        np.testing.assert_allclose(d_inputs, d_outputs @ weight, atol=1e-5)
        np.testing.assert_allclose(d_weight, d_outputs.T @ inputs, atol=1e-5)


@settings(max_examples=300)
@given(st.tuples(*[st.integers(1, 40)] * 3), st.sampled_from("CF"), st.sampled_from("CF"))
def test_our_product_is_numpys_and_writes_nowhere_else(sizes, left_order, right_order):
    (height, depth, width), rng = sizes, np.random.default_rng(sizes)
    left = rng.integers(-9, 9, (height, depth)).astype(np.float32, left_order)
    right = rng.integers(-9, 9, (depth, width)).astype(np.float32, right_order)
    framed = np.full((height + 2, width + 32), np.nan, np.float32)
    tiles.multiply(*map(tiles.operand, (left, right, framed[1:-1, 16:-16])))
    np.testing.assert_array_equal(framed, np.pad(left @ right, ((1, 1), (16, 16)), constant_values=np.nan))


@pytest.mark.parametrize("shift", [-1e4, -3, 0, 1e4])
def test_softmax(shift):
    logits = np.random.default_rng(0).normal(shift, 5, (50, 3, 51)).astype(np.float32)
    np.testing.assert_allclose(softmax(logits), th.tensor(logits).double().softmax(2), rtol=5e-6, atol=1e-13)
    logits[0, 0, 7] = np.nan
    assert np.isnan(softmax(logits)[0, 0]).all()


@pytest.mark.parametrize("limit", [1, 2, 3, 64, 65, 10**6, 2**32 - 1, 2**32])
def test_uniform_draws_are_numpys(limit):
    ours, theirs = np.random.RandomState(0), np.random.RandomState(0)
    np.testing.assert_array_equal(integers(ours, limit, 100), theirs.randint(0, limit, 100), strict=True)
    assert ours.random() == theirs.random()
