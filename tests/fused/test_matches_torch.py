"""The fused backend against the torch path, which is the reference."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_ext import A2C, C51, DDPG, DQN, IQN, NAF, QRDQN, TD3
from sb3_ext.fused.lowering import products
from sb3_ext.replay.uniform import integers
from tests.algorithms.test_combinations import continuous_expert, expert
from tests.helpers import BRANCHES, CONTINUOUS, FAMILIES, Noise, action_space_for, box, small, weights

pytestmark = pytest.mark.slow

OBSERVATIONS = [
    spaces.Discrete(5),
    spaces.Box(0, 9, (2, 2), np.int32),
    spaces.Box(0, 255, (1, 3, 3), np.uint8),
    spaces.Dict(a=box(2), b=spaces.Discrete(2)),
]


ACTIVATIONS = [nn.ReLU, nn.Tanh, nn.SiLU, nn.GELU, nn.ELU, nn.SELU, nn.LeakyReLU, nn.Sigmoid, nn.Mish, nn.PReLU]
# With the usual epsilon, rounding in a gradient that is truly 0 becomes a step of full size.
OPTIMIZERS = [
    (th.optim.Adam, {"eps": 1e-3}),
    (th.optim.Adam, {"eps": 1e-3, "weight_decay": 0.1, "betas": (0.5, 0.9)}),
    (th.optim.Adam, {"eps": 1e-3, "amsgrad": True}),
    (th.optim.AdamW, {"eps": 1e-3, "weight_decay": 0.5}),
    (th.optim.RMSprop, {"eps": 1e-2, "weight_decay": 0.1, "alpha": 0.9}),
    (th.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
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
        "activation_fn": pick(*ACTIVATIONS),
    }
    keywords["optimizer_class"], keywords["optimizer_kwargs"] = pick(*OPTIMIZERS)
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
            options |= {"kappa": pick(0, 0.5, 1)} if algorithm in (QRDQN, IQN) else support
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
    th.testing.assert_close(
        dict(fused.policy.named_buffers()), dict(reference.policy.named_buffers()), atol=1e-4, rtol=1e-4
    )
    np.testing.assert_allclose(fused.replay_buffer.actions, reference.replay_buffer.actions, atol=1e-4)
    assert fused.logger.name_to_value == pytest.approx(reference.logger.name_to_value, rel=1e-3, abs=1e-5)
    if fused.prioritized:
        ours, theirs = (model.replay_buffer._priorities.leaves ** (1 / 0.6) for model in (fused, reference))
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("algorithm", [*FAMILIES, TD3, IQN])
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
    monkeypatch.setattr("sb3_ext.rules.naf._RECOVERY_UPDATES", 1e-9)
    monkeypatch.setattr("sb3_ext.rules.naf._FINAL_SLOPE_FLOOR", floor)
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
    monkeypatch.setattr(products, "torch_wins_large_work", lambda: torch_multiplies)
    keywords = {"net_arch": [200, 150], "activation_fn": activation, "optimizer_kwargs": {"eps": 1e-3}}
    assert_backends_agree(DDPG, batch_size=128, policy_kwargs=keywords)


@pytest.mark.parametrize("space", [box(3), *OBSERVATIONS[::3]], ids=str)
@pytest.mark.parametrize("actions", [spaces.Discrete(3), box(2), BRANCHES, spaces.MultiBinary(2)], ids=str)
@settings(max_examples=3)
@given(st.data())
def test_a2c(space, actions, data):
    def pick(*values):
        return data.draw(st.sampled_from(values))

    keywords = {"net_arch": [7], "activation_fn": pick(*ACTIVATIONS), "optimizer_kwargs": {"eps": 1e-3}}
    keywords["optimizer_class"] = pick(th.optim.RMSprop, th.optim.Adam, RMSpropTFLike)
    options = {"normalize_advantage": pick(False, True), "ent_coef": pick(0, 0.1), "policy_kwargs": keywords, "seed": 1}
    options["use_sde"] = isinstance(actions, spaces.Box) and pick(False, True)
    policy = "MultiInputPolicy" if isinstance(space, spaces.Dict) else "MlpPolicy"
    reference, fused = (
        A2C(policy, Noise(space, actions), backend=each, **options).learn(30) for each in ("torch", "fused")
    )
    np.testing.assert_allclose(weights(fused), weights(reference), atol=1e-5)
    assert fused.logger.name_to_value == pytest.approx(reference.logger.name_to_value, rel=1e-3, abs=1e-4)


class Blocks(BaseFeaturesExtractor):
    """A network of the user's, made of the named blocks."""

    def __init__(self, space, names):
        super().__init__(space, 6)
        self.names, self.first = names, nn.Linear(3, 6)
        self.blocks = nn.ModuleList(BLOCKS[name][0]() for name in names)

    def forward(self, observations):
        features = self.first(observations)
        for name, block in zip(self.names, self.blocks, strict=True):
            features = BLOCKS[name][1](block, features)
        return features


BLOCKS = {
    "residual": (lambda: nn.Linear(6, 6), lambda block, x: x + block(x).relu_()),
    "gate": (lambda: nn.Linear(6, 12, bias=False), lambda block, x: nn.functional.glu(block(x))),
    "batch norm": (lambda: nn.BatchNorm1d(6, eps=0.1), lambda block, x: block(x)),
    "group norm": (lambda: nn.GroupNorm(2, 6, eps=0.1), lambda block, x: block(x)),
    "rms norm": (lambda: nn.RMSNorm(6), lambda block, x: block(x)),
    "dropout": (lambda: nn.Dropout(0.3), lambda block, x: block(x)),
    "convolution": (lambda: nn.Conv1d(2, 2, 3, padding=1), lambda block, x: block(x.view(-1, 2, 3)).flatten(1)),
    "lstm": (lambda: nn.LSTM(2, 6, batch_first=True), lambda block, x: block(x.view(-1, 3, 2))[0][:, -1]),
    "recurrence": (lambda: nn.GRU(2, 6, batch_first=True), lambda block, x: block(x.view(-1, 3, 2))[0][:, -1]),
    "attention": (
        lambda: nn.MultiheadAttention(2, 1, batch_first=True),
        lambda block, x: block(*[x.view(-1, 3, 2)] * 3)[0].flatten(1),
    ),
    "spectral norm": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)), lambda block, x: block(x)),
    "shuffle": (nn.Identity, lambda block, x: th.cat([x[:, [4, 0, 5]].sin(), x[:, 1:4].cumsum(1)], 1) * th.tensor(0.5)),
}


@pytest.mark.parametrize("algorithm", [DQN, TD3])
@given(st.lists(st.sampled_from(list(BLOCKS)), min_size=1, max_size=3), st.sampled_from(OPTIMIZERS))
def test_networks_of_the_users(algorithm, names, optimizer):
    keywords = {"features_extractor_class": Blocks, "features_extractor_kwargs": {"names": names}, "net_arch": [5]}
    keywords |= {"optimizer_class": optimizer[0], "optimizer_kwargs": optimizer[1]}
    assert_backends_agree(algorithm, policy_kwargs=keywords, tau=0.5, target_update_interval=2)


@pytest.mark.parametrize("limit", [1, 2, 3, 64, 65, 10**6, 2**32 - 1, 2**32])
def test_uniform_draws_are_numpys(limit):
    ours, theirs = np.random.RandomState(0), np.random.RandomState(0)
    np.testing.assert_array_equal(integers(ours, limit, 100), theirs.randint(0, limit, 100), strict=True)
    assert ours.random() == theirs.random()
