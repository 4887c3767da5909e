"""A policy or a network that was saved alone opens as data."""

import io
import os
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_ext import A2C, C51, D4PG, DQN, IQN, NAF, SAC, TD3, TQC, Rainbow
from sb3_ext.policies.discrete import DQNPolicy, QNetwork
from sb3_ext.policies.soft import SoftActor
from tests.helpers import Noise, action_space_for, box, small

SAMPLES = Path(__file__).parent / "saved_by_0_2_0"
OBSERVATIONS = np.float32([[0.5, -0.5, 0.25], [-1, 1, 0], [0.9, 0.8, -0.7]])


def reloaded(module, **options):
    file = io.BytesIO()
    module.save(file)
    file.seek(0)
    return type(module).load(file, **options)


class Extractor(BaseFeaturesExtractor):
    def __init__(self, space, squash=None):
        super().__init__(space, 4)
        self.layer = nn.Linear(3, 4)
        self.squash = squash or nn.Tanh()

    def forward(self, observations):
        return self.squash(self.layer(observations))


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [Rainbow, IQN, NAF, TD3, D4PG, SAC, TQC])
def test_each_network_computes_what_it_did(algorithm):
    space = spaces.Dict(a=box(2, 900, 1000), b=spaces.Discrete(2), image=spaces.Box(0, 255, (1, 36, 36), np.uint8))
    env = Noise(space, action_space_for(algorithm))
    layers = {"net_arch": [4], "activation_fn": partial(nn.LeakyReLU, 0.3)}
    options = {"auto_scale": True, "layer_norm": True, "policy_kwargs": layers, "backend": "torch"}
    model = small(algorithm, env, "MultiInputPolicy", **options).learn(8)
    observation = model.policy.obs_to_tensor(env.reset(seed=1)[0])[0]

    acting, *critics = [trained.online for trained in model._trained_networks()]
    th.testing.assert_close(
        reloaded(model.policy)._predict(observation, True), model.policy._predict(observation, True)
    )
    th.testing.assert_close(reloaded(acting)._predict(observation, True), acting._predict(observation, True))
    for critic in critics:
        action = th.tensor([[0.3, -0.8]])
        th.testing.assert_close(reloaded(critic)(observation, action), critic(observation, action))


@pytest.mark.parametrize("use_sde", [False, True])
def test_a2cs_policy_opens_and_runs_no_code(use_sde, tmp_path):
    policy = A2C("MlpPolicy", Noise(action_space=box(2)), use_sde=use_sde).policy
    np.testing.assert_array_equal(reloaded(policy).parameters_to_vector(), policy.parameters_to_vector())
    th.save({"state_dict": {}, "data": MakesAFolder(tmp_path / "ran")}, tmp_path / "file")
    with pytest.raises(ValueError, match="more than data"):
        type(policy).load(tmp_path / "file")
    assert not (tmp_path / "ran").exists()


def test_files_of_release_0_2_0_open():
    """The actions are those that this release's own classes chose."""
    policy = DQNPolicy.load(SAMPLES / "rainbow_policy.pth")
    assert policy.predict(OBSERVATIONS, deterministic=True)[0].tolist() == [0, 1, 2]
    actor = SoftActor.load(SAMPLES / "sac_actor.pth")
    expected = [[-0.386432, 0.880023], [0.975944, 0.502574], [1.106311, 0.952706]]
    np.testing.assert_allclose(actor.predict(OBSERVATIONS, deterministic=True)[0], expected, atol=1e-4)


def test_a_file_of_sb3s_opens(tmp_path):
    theirs = sb3.DQN("MlpPolicy", Noise(), buffer_size=1).policy
    theirs.save(tmp_path / "policy")
    np.testing.assert_array_equal(
        DQNPolicy.load(tmp_path / "policy").parameters_to_vector(), theirs.parameters_to_vector()
    )


def test_a_users_extractor_opens_and_one_that_holds_a_function_needs_trust():
    observations = th.from_numpy(OBSERVATIONS)
    network = small(DQN, policy_kwargs={"features_extractor_class": Extractor}).q_net
    th.testing.assert_close(reloaded(network)(observations), network(observations))

    del network.features_extractor.squash
    network.features_extractor.squash = nn.functional.softplus
    with pytest.raises(ValueError, match="allow_pickle=True"):
        reloaded(network)
    th.testing.assert_close(reloaded(network, allow_pickle=True)(observations), network(observations))


@pytest.mark.parametrize("cls", [DQNPolicy, QNetwork, SoftActor])
@pytest.mark.parametrize("is_zip", [True, False])
def test_a_file_runs_no_code(cls, is_zip, tmp_path):
    saved = {"state_dict": {}, "data": MakesAFolder(tmp_path / "ran")}
    th.save(saved, tmp_path / "file", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(ValueError, match="more than data" if is_zip else "not a zip file"):
        cls.load(tmp_path / "file")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "name, value, reason",
    [
        ("features_extractor_class", nn.Linear, "not a subclass of BaseFeaturesExtractor"),
        ("activation_fn", partial(nn.Linear, 3, 3), "other than one of torch's activations"),
        ("net_arch", th.zeros(1).expand(10**12), "more entries than it stores"),
    ],
)
def test_an_argument_must_be_what_belongs_there(name, value, reason, tmp_path):
    policy = small(DQN).policy
    arguments = {**policy._get_constructor_parameters(), name: value}
    th.save({"state_dict": policy.state_dict(), "data": arguments}, tmp_path / "file")
    with pytest.raises(ValueError, match=reason):
        DQNPolicy.load(tmp_path / "file")


def test_a_whole_model_and_a_damaged_file_are_refused(tmp_path):
    model = small(C51)
    model.save(tmp_path / "model.zip")
    with pytest.raises(ValueError, match=r"sb3_ext\.load"):
        DQNPolicy.load(tmp_path / "model.zip")

    model.policy.save(tmp_path / "whole")
    with zipfile.ZipFile(tmp_path / "whole") as whole, zipfile.ZipFile(tmp_path / "cut", "w") as cut:
        for name in whole.namelist():
            cut.writestr(name, whole.read(name)[:4] if name.endswith("data/1") else whole.read(name))
    with pytest.raises(ValueError, match="damaged"):
        DQNPolicy.load(tmp_path / "cut")
