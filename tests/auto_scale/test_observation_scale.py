"""The observation scale is the first layer of each network, and shows the sizes of rare events but not of wild ones."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch as th

from sb3_ext import DQN, IQN, NAF, SAC, TD3, TQC
from sb3_ext.policies.observation_scale import ObservationScale
from tests.helpers import Noise, action_space_for, box, reopened, small

OLD_NETWORKS = Path(__file__).parents[1] / "policies" / "saved_by_0_2_0"
READINGS = np.random.default_rng(0).uniform(900, 1000, (20, 2)).astype(np.float32)


def far_from_zero(algorithm, **options):
    env = Noise(box(2, 900, 1000), action_space_for(algorithm))
    return small(algorithm, env, auto_scale=True, **options)


@pytest.mark.parametrize("algorithm", [DQN, IQN, NAF, TD3, SAC, TQC])
def test_each_networks_state_dict_carries_its_first_layer(algorithm):
    model = far_from_zero(algorithm, backend="torch").learn(20)
    for index, trained in enumerate(model._trained_networks()):
        inputs = [th.tensor(READINGS)]
        if index > 0:
            inputs.append(th.zeros(20, 2))
        twin = far_from_zero(algorithm, backend="torch", seed=1)._trained_networks()[index].online
        twin.load_state_dict(trained.online.state_dict())
        outputs = []
        for network in (trained.online, twin):
            network.set_training_mode(False)
            th.manual_seed(0)
            outputs.append(network(*inputs))
        th.testing.assert_close(*outputs, rtol=0, atol=0)
        assert next(trained.online.children()) is next(trained.target.children()) is trained.online.observation_scale


def test_weights_without_a_scale_are_refused_by_a_network_with_one_and_the_reverse():
    scaled = small(DQN, auto_scale=True).q_net
    plain = small(DQN, auto_scale=False).q_net
    for source, destination in [(scaled, plain), (plain, scaled)]:
        with pytest.raises(RuntimeError, match="observation_scale"):
            destination.load_state_dict(source.state_dict())


def test_a_copy_of_a_policy_has_one_layer_of_its_own():
    policy = far_from_zero(TD3).policy
    duplicate = copy.deepcopy(policy)
    assert duplicate.actor.observation_scale is duplicate.critic_target.observation_scale
    assert duplicate.actor.observation_scale is duplicate.auto_scale.observations
    assert duplicate.actor.observation_scale is not policy.actor.observation_scale


def test_an_earlier_releases_state_dict_of_a_policy_loads_and_still_clips():
    policy = far_from_zero(TD3).policy
    weights = {name: tensor for name, tensor in policy.state_dict().items() if "scale" not in name}
    weights["auto_scale.moments"] = th.tensor([[500, 950, 4, 0.5], [500, 900, 1, 1]], dtype=th.float64)
    weights["auto_scale.returns"] = th.tensor([3, 2, 0, 0, 0, 0, 0], dtype=th.float64)
    policy.load_state_dict(weights)
    assert policy.critic.observation_scale(th.tensor([[964.0, 999.0]])).tolist() == [[7, 10]]
    assert policy.auto_scale.returns.centre_and_unit() == [3, 2]


@pytest.mark.parametrize("allow_pickle", [False, True])
def test_an_actor_that_an_earlier_release_saved_alone_gets_the_layer(allow_pickle):
    actor_class = type(small(SAC).actor)
    actor = actor_class.load(OLD_NETWORKS / "sac_actor.pth", allow_pickle=allow_pickle)
    assert actor.state_dict()["observation_scale.moments"][:, 0].min() > 0  # The counts.


# ---- Rare events


def layer_after(rows):
    layer = ObservationScale(box(1))
    layer.add_observations(np.float32(rows)[:, None])
    return layer


def outputs(layer, values):
    return layer(th.tensor(values, dtype=th.float32)[:, None]).ravel().numpy()


def with_faults(share, noise=0.0):
    """Readings of 0, apart from faults of size 1 to 9."""
    rng = np.random.default_rng(0)
    return rng.normal(0, noise, 50_000) + rng.uniform(1, 9, 50_000) * (rng.random(50_000) < share)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("noise", [0, 1e-3, 0.1])
@pytest.mark.parametrize("share", [0.001, 0.005])
def test_the_sizes_of_rare_events_stay_apart(share, noise, sign):
    layer = layer_after(sign * with_faults(share, noise))
    found = sign * outputs(layer, sign * np.array([2, 4, 6, 8, 1e9]))
    assert np.diff(found[:4]).min() > 1
    assert found[4] == 10


@pytest.mark.parametrize(
    ("where", "wild"),
    [([9000, 9001], [60, 70]), ([9000, 20_000], [1e9, -1e12]), (slice(200, None, 100), -9999)],
    ids=["two glitches", "two huge glitches", "a frequent code"],
)
def test_wild_readings_do_not_squeeze_the_sizes_of_rare_events(where, wild):
    rows = with_faults(0.005, noise=0.1)
    clean = outputs(layer_after(rows), [2, 5, 8])
    rows[where] = wild
    np.testing.assert_allclose(outputs(layer_after(rows), [2, 5, 8]), clean, atol=0.2)


def test_ordinary_readings_are_only_standardised_whatever_the_tail():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=50_000)
    rows[200::100] = rng.uniform(1e3, 1e4, 498)
    np.testing.assert_allclose(outputs(layer_after(rows), [-3, 1, 3]), [-3, 1, 3], atol=0.05)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_a_model_values_rare_events_by_their_size_also_after_loading(backend):
    model = small(DQN, Noise(box(1)), auto_scale=True, backend=backend)
    model.q_net.observation_scale.add_observations(np.float32(with_faults(0.005))[:, None])
    values = model.q_values([[5], [7]])
    assert (values[0] != values[1]).all()
    with th.no_grad():
        np.testing.assert_allclose(values, model.q_net(th.tensor([[5.0], [7.0]])), atol=1e-5)
    np.testing.assert_array_equal(reopened(model).q_values([[5], [7]]), values)
