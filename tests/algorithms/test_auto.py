"""`Class.auto`, and the zoo's `default` entries."""

import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.noise import NormalActionNoise
from torch import nn

from benchmarks import tasks
from sb3_ext import DDPG, DQN, NAF, PPO, QRDQN, Rainbow, evaluate
from tests.helpers import CONTINUOUS, DISCRETE, Counter, Noise, action_space_for, box, weights

SOON = {"learning_starts": 20, "batch_size": 4, "buffer_size": 100}


def image(side):
    return spaces.Box(0, 255, (side, side, 3), np.uint8)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [*DISCRETE, *CONTINUOUS])
@pytest.mark.parametrize(
    "space, extractor",
    [
        (box(3), "FlattenExtractor"),
        (spaces.Discrete(4), "FlattenExtractor"),
        (image(4), "FlattenExtractor"),
        (image(8), "BoardCNN"),
        (spaces.Box(0, 1, (8, 8, 3), bool), "BoardCNN"),
        (image(36), "FrameCNN"),
        (spaces.Dict(a=box(2), b=image(36)), "GridsInDict"),
    ],
)
def test_the_policy_follows_from_the_observations(algorithm, space, extractor):
    model = algorithm.auto(Noise(space, action_space_for(algorithm)), **SOON)
    before = weights(model)
    assert (weights(model.learn(24)) != before).any() and model.auto_scale is True
    assert model.policy.features_extractor_class.__name__ == extractor


def test_masks_are_used_where_there_are_some():
    assert DQN.auto(Noise()).use_masking and DQN.auto(make_vec_env(Noise)).use_masking
    assert not DQN.auto("CartPole-v1").use_masking and not DQN.auto(Noise(), use_masking=False).use_masking


@pytest.mark.parametrize("n_envs", [2, 8])
def test_more_environments_keep_the_updates_for_each_step(n_envs):
    one, many = (DQN.auto(make_vec_env(Counter, n), **SOON).learn(160)._n_updates for n in (1, n_envs))
    assert abs(many - one) <= 2


@pytest.mark.parametrize(
    "algorithm, env, overrides",
    [
        (DQN, Noise(), {"munchausen": True}),
        (Rainbow, Noise(), {"param_noise": True}),
        (QRDQN, Noise(), {"policy_kwargs": {"n_quantiles": 3}}),
        (NAF, Counter(box()), {"action_noise": NormalActionNoise(np.zeros(1), np.ones(1))}),
        (Rainbow, BitFlippingEnv(3), {"replay_buffer_class": sb3.HerReplayBuffer}),
    ],
)
def test_an_override_displaces_what_it_would_clash_with(algorithm, env, overrides):
    model = algorithm.auto(env, **SOON, **overrides).learn(30)
    assert model._n_updates and model.policy.net_arch == algorithm.auto(env).policy.net_arch


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="`gama`"):
        DQN.auto("CartPole-v1", gama=0.9)
    with pytest.raises(ValueError, match="`env` must be"):
        DQN.auto(None)
    with pytest.raises(ValueError, match="needs a Box"):
        DDPG.auto("CartPole-v1")


@pytest.mark.slow
def test_it_beats_the_rule_on_a_task_in_its_own_units():
    model = DQN.auto("Stock-v0", seed=0).learn(10_000)
    assert evaluate(model, "Stock-v0", 10, seed=0).mean() > tasks.rule_score("Stock-v0", 10, seed=0)


@pytest.mark.parametrize(
    ("space", "channels"),
    [
        (spaces.Box(0, 1, (10, 10, 4), bool), 4),
        (spaces.Box(0, 1, (2, 6, 7)), 2),
        (spaces.Box(0, 255, (7, 7, 3), np.uint8), 3),
        (spaces.Box(0, 1, (3, 3, 2)), None),
        (spaces.Box(-5, 5, (4, 10, 10)), None),
    ],
)
def test_a_board_gets_a_small_convolution(space, channels):
    assert DQN.auto(Noise(space), buffer_size=9).recency == (3 if channels is None else 0)
    model = DQN.auto(Noise(space), learning_starts=10, use_masking=False).learn(20)
    assert getattr(model.q_net.features_extractor, "channels", None) == channels and model.active_backend == "fused"


@pytest.mark.parametrize("algorithm", [DQN, PPO])
@pytest.mark.parametrize("in_a_dict", [False, True])
def test_with_memory_an_array_of_two_axes_is_a_table(algorithm, in_a_dict):
    def convolves(**options):
        space = spaces.Box(0, 100, (6, 5), np.int32)
        model = algorithm.auto(Noise(spaces.Dict(stock=space) if in_a_dict else space), **options)
        return any(isinstance(module, nn.Conv2d) for module in model.policy.modules())

    assert convolves() and not convolves(memory=True)


def test_sb3s_width_for_the_images_in_a_dict():
    space = spaces.Dict(speed=box(2), frames=image(36), board=image(8))
    model = DQN.auto(Noise(space), policy_kwargs={"features_extractor_kwargs": {"cnn_output_dim": 32}}, **SOON)
    assert model.q_net.features_extractor.features_dim == 2 + 32 + 32


def test_weights_from_the_other_kind_of_target_get_a_warning(tmp_path, recwarn):
    DQN.auto(Noise(), use_masking=False, munchausen=True).save(tmp_path / "model")
    DQN.auto(Noise(), use_masking=False, munchausen=True).set_parameters(tmp_path / "model")
    assert not [each for each in recwarn if "munchausen" in str(each.message)]
    with pytest.warns(UserWarning, match="Build it with `munchausen=True`"):
        DQN.auto(Noise(), use_masking=False).set_parameters(tmp_path / "model")
