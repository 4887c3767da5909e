"""Every class on the stand-in device. ``tests/algorithms/test_devices.py`` runs this file in a process of its own."""

import copy
import io
import pickle
from functools import partial

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.logger import Logger

from sb3_ext import A2C, A3C, C51, DDPG, DQN, NAF, PPO, QRDQN, SAC, TD3, TQC, distributed, evaluate, load
from sb3_ext.experts import record
from sb3_ext.policies.observation_scale import ObservationScale
from sb3_ext.utils.devices import pickle_for_cpu, to_device
from tests import stand_in_device
from tests.distributed.conftest import in_process  # noqa: F401
from tests.helpers import BRANCHES, CONTINUOUS, DISCRETE, Each, Noise, action_space_for, box, small, weights
from tests.stand_in_device import DEVICE, NAME

OFF_POLICY = DISCRETE + CONTINUOUS
OBSERVATIONS = np.random.default_rng(0).uniform(-1, 1, (20, 3)).astype(np.float32)
TWINS = {DQN: sb3.DQN, QRDQN: sb3_contrib.QRDQN, DDPG: sb3.DDPG, TD3: sb3.TD3, SAC: sb3.SAC, TQC: sb3_contrib.TQC}


def env_for(algorithm, observation_space=None):
    return Noise(observation_space, action_space_for(algorithm))


def expert_for(algorithm):
    """A rule that always chooses the action 1."""
    space = action_space_for(algorithm)
    return lambda observations: np.ones((len(observations), *space.shape), space.dtype)


def q_values(model):
    if isinstance(model.action_space, spaces.Box):
        return model.q_values(OBSERVATIONS, np.zeros((len(OBSERVATIONS), 2), np.float32))
    return model.q_values(OBSERVATIONS)


def saved(model):
    file = io.BytesIO()
    model.save(file)
    file.seek(0)
    return file


def assert_trains_on_the_device(model, train):
    before = weights(model)
    train()
    assert {parameter.device for parameter in model.policy.parameters()} == {DEVICE}
    assert np.isfinite(weights(model)).all()
    assert (weights(model) != before).any()


def test_the_device_refuses_what_a_gpu_refuses():
    tensor = th.ones(2, device=DEVICE)
    with pytest.raises(TypeError):
        tensor.numpy()
    with pytest.raises(RuntimeError, match="same device"):
        tensor + th.ones(2)
    with stand_in_device.without_float64(), pytest.raises(TypeError, match="float64"):
        tensor.double()


@pytest.mark.parametrize("algorithm", OFF_POLICY)
def test_training_gives_what_it_gives_on_the_cpu(algorithm):
    options = {"auto_scale": True, "prioritized": True, "backend": "torch"}
    on_cpu = small(algorithm, device="cpu", **options).learn(16)
    with stand_in_device.without_float64():
        model = small(algorithm, device=NAME, **options).learn(16)
        np.testing.assert_allclose(q_values(model), q_values(on_cpu), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("algorithm", OFF_POLICY)
def test_a_saved_model_acts_alike_on_either_device_and_trains_on(algorithm):
    model = small(algorithm, device=NAME, auto_scale=True).learn(12)
    actions = model.predict(OBSERVATIONS, deterministic=True)[0]
    for device in ("cpu", NAME):
        loaded = load(saved(model), env_for(algorithm), device=device, backend="torch")
        np.testing.assert_allclose(loaded.predict(OBSERVATIONS, deterministic=True)[0], actions, atol=1e-4)
        np.testing.assert_allclose(q_values(loaded), q_values(model), rtol=1e-4, atol=1e-4)
    assert_trains_on_the_device(loaded, partial(loaded.learn, 12))


@pytest.mark.parametrize("algorithm", [C51, SAC])
def test_a_policy_saved_alone_opens_on_either_device(algorithm, tmp_path):
    policy = small(algorithm, device=NAME, auto_scale=True).learn(12).policy
    policy.save(tmp_path / "policy")
    for device in ("cpu", NAME):
        loaded = type(policy).load(tmp_path / "policy", device)
        assert loaded.device.type == device
        actions = [each.predict(OBSERVATIONS, deterministic=True)[0] for each in (loaded, policy)]
        np.testing.assert_allclose(*actions, atol=1e-4)


@pytest.mark.parametrize("algorithm", OFF_POLICY)
def test_memory_masks_and_an_expert(algorithm):
    options = {"memory": True, "use_masking": True} if algorithm in DISCRETE else {"memory": True}
    model = small(algorithm, device=NAME, auto_scale=True, **options)
    assert_trains_on_the_device(model, partial(model.learn, 12))
    masks = {"action_masks": np.array([False, True, False])} if algorithm in DISCRETE else {}
    action, state = model.predict(OBSERVATIONS[0], episode_start=True, **masks)
    assert state is not None
    assert action == 1 if masks else model.action_space.contains(action)

    pupil = small(algorithm, device=NAME, expert=small(algorithm, device=NAME))
    assert_trains_on_the_device(pupil, partial(pupil.learn, 12))


@pytest.mark.parametrize("algorithm", [algorithm for algorithm in OFF_POLICY if algorithm is not NAF])
def test_learning_offline(algorithm):
    logs = record(expert_for(algorithm), env_for(algorithm), 4, seed=0)
    model = small(algorithm, device=NAME, auto_scale=True, demonstrations=logs)
    assert_trains_on_the_device(model, partial(model.learn_offline, 2))


@pytest.mark.parametrize(
    "algorithm, env, options",
    [
        (C51, Noise(action_space=BRANCHES, strict=True), {"use_masking": True, "dueling": "avg", "noisy": True}),
        (DQN, Noise(spaces.Discrete(4, start=2)), {"param_noise": True, "munchausen": True}),
        (SAC, env_for(SAC), {"use_sde": True}),
        (SAC, env_for(SAC), {"batch_norm": True}),
    ],
)
def test_other_options(algorithm, env, options):
    model = small(algorithm, env, device=NAME, **options)
    assert_trains_on_the_device(model, partial(model.learn, 12))


@pytest.mark.parametrize("algorithm", [A2C, A3C])
@pytest.mark.parametrize("options", [{}, {"exploration_eps": 0.1}])
def test_actor_critics(algorithm, options, request):
    if algorithm is A3C:
        request.getfixturevalue("in_process")
        options = {**options, "make_env": Noise}
    model = algorithm("MlpPolicy", Noise(), n_steps=5, seed=0, device=NAME, **options)
    assert_trains_on_the_device(model, partial(model.learn, 10))
    actions = model.predict(OBSERVATIONS, deterministic=True)[0]
    for device in ("cpu", NAME):
        loaded = load(saved(model), device=device)
        np.testing.assert_array_equal(loaded.predict(OBSERVATIONS, deterministic=True)[0], actions)


@pytest.mark.parametrize("options", [{"target_kl": 1.0}, {"use_masking": True, "memory": True, "clip_range_vf": 1.0}])
def test_ppo(options):
    model = PPO("MlpPolicy", Noise(), n_steps=8, batch_size=4, n_epochs=1, seed=0, device=NAME, **options)
    assert_trains_on_the_device(model, partial(model.learn, 16))
    assert len(evaluate(load(saved(model), device=NAME), Noise(), 1)) == 1


def test_ppo_copies_no_more_often_than_in_sb3():
    counts = {}
    for algorithm in (PPO, sb3.PPO):
        model = algorithm("MlpPolicy", Noise(), n_steps=8, batch_size=4, n_epochs=2, seed=0, device=NAME).learn(8)
        counts[algorithm] = count_copies(partial(model.learn, 8))
    assert counts[PPO] <= counts[sb3.PPO], counts


def test_a_model_that_auto_put_on_the_cpu_is_loaded_there(monkeypatch):
    def get_device(device="auto"):
        return th.device("standin" if device == "auto" else device)

    # As on a machine with a GPU. Replacing the code reaches every module that has imported SB3's function.
    monkeypatch.setattr(sb3.common.utils.get_device, "__code__", get_device.__code__)
    model = C51.auto("CartPole-v1")
    assert model.device.type == load(saved(model)).device.type == C51.load(saved(model)).device.type == "cpu"
    moved = load(saved(model), device=NAME)
    assert moved.device.type == load(saved(moved)).device.type == NAME
    for chosen_by_the_user in (C51.auto("CartPole-v1", device="cpu"), small(DQN, device="cpu")):
        assert load(saved(chosen_by_the_user)).device.type == NAME  # As in SB3.


# ---- Integer observations


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integers_are_standardised_exactly_without_float64(dtype):
    offset = 2**30  # Float32 cannot tell the four readings apart.
    rows = offset + np.array([[0], [1], [2], [3]], dtype)
    scale = ObservationScale(spaces.Box(0, 2**31 - 1, (1,), dtype))
    scale.add_observations(rows)
    with stand_in_device.without_float64():
        found = scale(th.as_tensor(rows, device=DEVICE)).cpu()
    np.testing.assert_allclose(found.ravel(), np.array([-1.5, -0.5, 0.5, 1.5]) / np.sqrt(1.25), rtol=1e-5)


@pytest.mark.parametrize("memory", [False, True])
def test_integer_observations_train_without_float64(memory):
    with stand_in_device.without_float64():
        model = small(C51, Noise(spaces.Box(-99, 99, (3,), np.int32)), device=NAME, auto_scale=True, memory=memory)
        assert_trains_on_the_device(model, partial(model.learn, 12))
        rows = np.int32([[1, 2, 3], [-50, 0, 50]])
        start = {"episode_start": np.ones(2, bool)} if memory else {}
        actions = model.predict(rows, deterministic=True, **start)[0]
        np.testing.assert_array_equal(actions, model.q_values(rows, **start).argmax(axis=1))


# ---- Copies to and from the device


def count_copies(function):
    stand_in_device.copies.clear()
    function()
    return stand_in_device.copies.total()


def copies_in_training(algorithm, env, policy="MlpPolicy", **options):
    """Count those of four steps with an update each, and those of two updates alone."""
    settings = {"learning_starts": 4, "batch_size": 4, "train_freq": 1, "policy_kwargs": {"net_arch": [8]}}
    model = algorithm(policy, env, buffer_size=50, seed=0, device=NAME, **settings, **options)
    model.set_logger(Logger(None, []))
    model.learn(6)
    steps = count_copies(lambda: model.learn(4, Each(lambda _: True), reset_num_timesteps=False))
    return np.array([steps, count_copies(lambda: model.train(2, 4))])


@pytest.mark.parametrize("algorithm", TWINS)
def test_training_copies_no_more_often_than_in_sb3(algorithm):
    limit = copies_in_training(TWINS[algorithm], env_for(algorithm))
    for auto_scale in (False, True):
        found = copies_in_training(algorithm, env_for(algorithm), auto_scale=auto_scale)
        assert (found <= limit).all(), (auto_scale, found, limit)


@pytest.mark.parametrize("algorithm", [DQN, TD3])
def test_nor_with_a_dict_of_observations(algorithm):
    space = spaces.Dict(a=box(2), b=box(3), c=spaces.Discrete(3))
    limit = copies_in_training(TWINS[algorithm], env_for(algorithm, space), "MultiInputPolicy")
    found = copies_in_training(algorithm, env_for(algorithm, space), "MultiInputPolicy", auto_scale=True)
    assert (found <= limit).all(), (found, limit)


@pytest.mark.parametrize("action_space", [spaces.Discrete(3), box(2)])
def test_a2c_copies_no_more_often_than_in_sb3(action_space):
    counts = {}
    for algorithm in (A2C, sb3.A2C):
        model = algorithm("MlpPolicy", Noise(action_space=action_space), seed=0, device=NAME).learn(5)
        counts[algorithm] = np.array([count_copies(model.train), count_copies(partial(model.learn, 10))])
    assert (counts[A2C] <= counts[sb3.A2C]).all(), counts


def test_arrays_of_one_dtype_travel_together_and_stay_independent():
    inputs = [{"a": np.float32([[1, 2]]), "b": np.array([3])}, None, np.array(4, np.float32)]
    assert count_copies(lambda: to_device(inputs, DEVICE)) == 2
    parts, constant, number = to_device(inputs, DEVICE)
    assert (parts["a"].tolist(), parts["b"].tolist(), constant, number.tolist()) == ([[1, 2]], [3], None, 4)

    weight = th.ones(2, device=DEVICE, requires_grad=True)
    loss = (weight * parts["a"]).sum()
    number += 1
    assert th.autograd.grad(loss, weight)[0].tolist() == [1, 2]


# ---- Ray's workers


@pytest.mark.parametrize("is_assigned_later", [False, True])
def test_workers_get_an_expert_on_the_cpu(is_assigned_later, request):
    workers = request.getfixturevalue("in_process")
    expert = small(DQN, device=NAME, auto_scale=True).learn(12)
    model = small(DQN, device=NAME, expert=expert_for(DQN) if is_assigned_later else expert)

    def assign(callback):
        if is_assigned_later and callback.num_timesteps == 1:
            model.expert = expert

    distributed.learn(model, Noise, 12, 1, chunk_size=4, callback=Each(assign))
    received = workers[0].model.expert
    assert received.device.type == received.policy.device.type == "cpu"
    np.testing.assert_allclose(q_values(received), q_values(expert), rtol=1e-4, atol=1e-4)
    assert expert.policy.device == DEVICE


def test_a_function_arrives_with_its_network_on_the_cpu():
    device = DEVICE
    network = th.nn.Linear(3, 1).to(device)
    expected = copy.deepcopy(network).cpu()(th.as_tensor(OBSERVATIONS))
    received = pickle.loads(pickle_for_cpu(lambda rows: network(th.as_tensor(rows, device=device))))
    th.testing.assert_close(received(OBSERVATIONS), expected)
