"""Networks that users bring stay as they gave them."""

import io

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_ext import A2C, DDPG, DQN, IQN, NAF, Rainbow
from tests.helpers import Noise, small, weights


class Given(BaseFeaturesExtractor):
    def __init__(self, space, encoder=None):
        super().__init__(space, 4)
        self.encoder = encoder or nn.Linear(3, 4)

    def forward(self, observations):
        return self.encoder(observations)


def with_encoder(encoder, **more):
    return {
        "features_extractor_class": Given,
        "features_extractor_kwargs": {"encoder": encoder},
        "net_arch": [4],
        **more,
    }


@pytest.mark.parametrize("algorithm", [DQN, Rainbow, IQN, NAF, DDPG, A2C])
def test_a_frozen_encoder_keeps_its_layers_and_weights(algorithm):
    encoder = nn.Sequential(nn.Linear(3, 4)).requires_grad_(False)
    before = {name: tensor.clone() for name, tensor in encoder.state_dict().items()}
    if algorithm is A2C:
        A2C("MlpPolicy", Noise(), policy_kwargs=with_encoder(encoder)).learn(10)
    else:
        small(algorithm, policy_kwargs=with_encoder(encoder), tau=0.5, target_update_interval=1).learn(15)
    th.testing.assert_close(dict(encoder.state_dict()), before, rtol=0, atol=0)


def test_a_shared_encoders_statistics_survive_a_target_update():
    encoder = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    small(DQN, policy_kwargs=with_encoder(encoder), target_update_interval=1, learning_starts=99).learn(3)
    assert encoder[1].running_var.tolist() == [1] * 4


def test_an_encoder_in_actor_and_critic_is_stepped_once():
    encoder = nn.Linear(3, 4)
    before = encoder.weight.detach().clone()
    small(DDPG, policy_kwargs=with_encoder(encoder, net_arch=[32]), learning_rate=0.01).learn(11)
    # Adam's first step moves each weight by the rate.
    th.testing.assert_close((encoder.weight - before).abs(), th.full_like(before, 0.01), rtol=0.01, atol=0)


def test_an_extractor_that_two_targets_share_is_averaged_once():
    model = small(
        DDPG,
        policy_kwargs=with_encoder(None, net_arch=[32], share_features_extractor=True),
        tau=0.25,
        learning_rate=0.1,
    )
    before = model.actor_target.features_extractor.encoder.weight.detach().clone()
    online, target = (
        network.features_extractor.encoder.weight for network in model.learn(11)._trained_networks()[0][:2]
    )
    assert not th.allclose(online, before)
    th.testing.assert_close(target, 0.75 * before + 0.25 * online)


class Front(Given):
    def __init__(self, space):
        whole = [nn.Linear(3, 4), nn.Linear(5000, 5000, device="meta")]
        super().__init__(space, whole[0])


@pytest.mark.parametrize("trusted", [False, True])
def test_an_extractor_may_build_far_more_than_it_keeps(trusted):
    keywords = {"features_extractor_class": Front}
    (model := small(DQN, policy_kwargs=keywords)).save(file := io.BytesIO())
    loaded = DQN.load(file) if trusted else DQN.load(file, allow_pickle=False, policy_kwargs=keywords)
    assert (weights(loaded) == weights(model)).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithm, part", [(DQN, None), (DQN, "q_net"), (NAF, "q_net"), (DDPG, None), (DDPG, "actor")]
)
def test_a_compiled_policy_or_network_trains_and_its_files_load(algorithm, part):
    model, plain = small(algorithm), small(algorithm, backend="torch")
    if part is None:
        model.policy = th.compile(model.policy, backend="eager")
    else:
        setattr(model.policy, part, th.compile(getattr(model.policy, part), backend="eager"))
    np.testing.assert_allclose(weights(model.learn(14)), weights(plain.learn(14)), atol=1e-5)
    model.save(file := io.BytesIO())
    loaded, observations = algorithm.load(file), np.eye(3)
    np.testing.assert_allclose(*(m.predict(observations, deterministic=True)[0] for m in (loaded, model)), atol=1e-6)
    model.set_parameters((other := small(algorithm, seed=5)).get_parameters())
    assert (weights(model) == weights(other)).all()
