"""Files saved by SB3 and sb3-contrib."""

import io
import json
import sys
import zipfile
from pathlib import Path

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_ext import A2C, DDPG, DQN, QRDQN, SAC, TD3, TQC, evaluate, load
from tests.algorithms.test_drop_in import IMAGE, Normalised
from tests.helpers import Noise, box, weights
from tests.saving.test_model_files import Mark, altered, members

PUBLISHED = Path(__file__).parents[3] / "shared" / "published-agents"
pytestmark = pytest.mark.filterwarnings("ignore:Could not recover")


@pytest.fixture
def no_pickle(monkeypatch):
    monkeypatch.setattr(cloudpickle, "loads", None)


def adam_steps(model):
    return min(int(state["state"][0]["step"]) for name, state in model.get_parameters().items() if "optim" in name)


def as_published(path):
    """Rewrite an SB3 file as old versions wrote it: gym's spaces, pickled schedules, and torch's format before 1.6."""
    with zipfile.ZipFile(path) as file:
        members = {name: file.read(name) for name in file.namelist()}
    members["data"] = members["data"].replace(b"gymnasium.spaces", b"gym.spaces")
    members["_stable_baselines3_version"] = b"1.5.1a8"
    with zipfile.ZipFile(path, "w") as file:
        for name, content in members.items():
            if name.endswith(".pth"):
                th.save(th.load(io.BytesIO(content)), old := io.BytesIO(), _use_new_zipfile_serialization=False)
                content = old.getvalue()
            file.writestr(name, content)


@pytest.mark.slow
@pytest.mark.parametrize(
    "stock, algorithm, env",
    [
        (sb3.DQN, DQN, "CartPole-v1"),
        (sb3_contrib.QRDQN, QRDQN, "CartPole-v1"),
        (sb3.DDPG, DDPG, "Pendulum-v1"),
        (sb3.TD3, TD3, "Pendulum-v1"),
        (sb3.SAC, SAC, "Pendulum-v1"),
        (sb3_contrib.TQC, TQC, "Pendulum-v1"),
    ],
)
def test_agents_like_the_published_ones_play_as_saved_and_train_on(stock, algorithm, env, tmp_path, no_pickle):
    options = {"buffer_size": 99, "learning_starts": 10, "policy_kwargs": {"net_arch": [8]}, "device": "cpu"}
    trained = stock("MlpPolicy", env, learning_rate=lambda _: 1e-3, seed=0, **options).learn(40)
    trained.save(path := tmp_path / "agent.zip")
    as_published(path)
    with pytest.warns(UserWarning, match="Could not recover.*`learning_rate`"):
        model = load(path, env, learning_starts=0, train_freq=1, device="cpu")
    assert type(model) is algorithm
    assert evaluate(model, env, 2, seed=0) == pytest.approx(evaluate(trained, env, 2, seed=0), rel=1e-4)
    before = weights(model)
    assert (weights(model.learn(3)) != before).any() and adam_steps(model) == adam_steps(trained) + (
        1 if stock is sb3.TD3 else 3
    )


@pytest.mark.slow
@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="the published agents are not beside the checkout")
@pytest.mark.parametrize(
    "name, algorithm, expected",
    [
        ("dqn-CartPole-v1", DQN, 500),
        ("qrdqn-Acrobot-v1", QRDQN, -68.8),
        ("ddpg-Pendulum-v1", DDPG, -135.2),
        ("sac-MountainCarContinuous-v0", SAC, 94.8),
        ("tqc-Pendulum-v1", TQC, -140.2),
    ],
)
def test_published_agents_play_as_published_and_train_on(name, algorithm, expected, no_pickle):
    env = gym.make(name.partition("-")[2])
    with pytest.warns(UserWarning, match="Could not recover.*`learning_rate`.*`train_freq`"):
        model = load(PUBLISHED / name, env, learning_starts=0, gradient_steps=1, verbose=0)
    total = 0
    for seed in range(20):
        observation, done = env.reset(seed=seed)[0], False
        while not done:
            observation, reward, *ends, _ = env.step(model.predict(observation, deterministic=True)[0])
            total, done = total + reward, any(ends)
    assert type(model) is algorithm and total / 20 == pytest.approx(expected, abs=0.06)
    before = weights(model)
    assert (weights(model.learn(3)) != before).any()
    assert adam_steps(model) > 9000  # Adam carries on.
    bare, again = algorithm.load(PUBLISHED / name), algorithm.load(PUBLISHED / name, env)
    assert bare.action_space == env.action_space and bare.observation_space.shape == env.observation_space.shape
    assert bare.predict(observation, deterministic=True)[0] == again.predict(observation, deterministic=True)[0]


CASES = {
    "dqn": (
        sb3.DQN,
        "MlpPolicy",
        Noise,
        {"n_steps": 3, "policy_kwargs": {"activation_fn": th.nn.Tanh, "net_arch": [7]}},
    ),
    "cnn": (
        sb3.DQN,
        "CnnPolicy",
        lambda: Noise(IMAGE),
        {"policy_kwargs": {"features_extractor_kwargs": {"features_dim": 8}}},
    ),
    "qrdqn": (
        sb3_contrib.QRDQN,
        "MlpPolicy",
        Noise,
        {"policy_kwargs": {"n_quantiles": 4}, "learning_rate": LinearSchedule(1e-3, 0, 1)},
    ),
    "ddpg": (
        sb3.DDPG,
        "MlpPolicy",
        lambda: Noise(action_space=box(2, -1, 4)),
        {
            "policy_kwargs": {"net_arch": {"pi": [5], "qf": [6, 7]}},
            "action_noise": OrnsteinUhlenbeckActionNoise(np.zeros(2), np.full(2, 0.5)),
        },
    ),
    "td3": (
        sb3.TD3,
        "MlpPolicy",
        lambda: Noise(action_space=box(2)),
        {"policy_delay": 3, "target_noise_clip": 0.1, "policy_kwargs": {"net_arch": [5], "n_critics": 3}},
    ),
    "her": (
        sb3.DQN,
        "MultiInputPolicy",
        lambda: BitFlippingEnv(3),
        {
            "replay_buffer_class": sb3.HerReplayBuffer,
            "replay_buffer_kwargs": {"goal_selection_strategy": sb3.her.GoalSelectionStrategy.FINAL},
        },
    ),
}


def stock_file(case, path, **more):
    algorithm, policy, make, options = CASES[case]
    settings = {"buffer_size": 99, "learning_starts": 10, "batch_size": 8, "train_freq": 3, "gamma": 0.9, "seed": 0}
    model = algorithm(policy, make(), **{**settings, **options, **more}).learn(60)
    model.save(path)
    return model, make()


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_todays_files_open_without_pickle(case, tmp_path, no_pickle):
    stock, env = stock_file(case, tmp_path / "stock")
    assert load(tmp_path / "stock").observation_space == stock.observation_space
    model = load(tmp_path / "stock", env)
    for name in ("gamma", "n_steps", "train_freq", "num_timesteps", "batch_size"):
        assert getattr(model, name) == getattr(stock, name)
    assert model.lr_schedule(0.5) == stock.lr_schedule(0.5) and repr(model.action_noise) == repr(stock.action_noise)
    assert isinstance(
        model.replay_buffer, type(stock.replay_buffer) if case == "her" else sb3.common.buffers.ReplayBuffer
    )
    for _ in range(10):
        observation = env.observation_space.sample()
        np.testing.assert_allclose(*(m.predict(observation, deterministic=True)[0] for m in (model, stock)), atol=1e-6)
    model.learn(20).save(tmp_path / "ours")
    assert (weights(load(tmp_path / "ours")) == weights(model)).all()


def test_what_could_change_the_actions_is_found_refused_or_supplied(tmp_path):
    keywords = {"features_extractor_class": Normalised, "net_arch": [4]}
    stock, env = stock_file("dqn", tmp_path / "stock", policy_kwargs=keywords)
    assert (weights(DQN.load(tmp_path / "stock")) == weights(stock)).all()
    data = json.loads(members(tmp_path / "stock.zip")["data"])["policy_kwargs"]
    data |= {":serialized:": "", "features_extractor_class": "<class 'absent.Normalised'>"}
    absent = altered(tmp_path / "stock.zip", {"policy_kwargs": data})
    with pytest.raises(ValueError, match=r"features_extractor_class=.*Normalised.*Import.*allow_pickle=True"):
        load(absent, env)
    assert (weights(load(absent, env, policy_kwargs=keywords)) == weights(stock)).all()
    stock_file("dqn", tmp_path / "lambda", policy_kwargs={"activation_fn": lambda: th.nn.LeakyReLU(0.5)})
    with pytest.raises(ValueError, match="activation_fn"):
        load(tmp_path / "lambda", env)


def test_what_only_matters_to_training_is_reported(tmp_path):
    def Own(*args, **kwargs):
        return th.optim.SGD(*args, **kwargs)

    _, env = stock_file("dqn", tmp_path / "stock", policy_kwargs={"optimizer_class": Own}, learning_rate=lambda _: 0.25)
    with pytest.warns(UserWarning, match=r"the optimiser.*Own.*`learning_rate` \(0.25.*starts afresh"):
        assert load(tmp_path / "stock", env).learn(20)._n_updates > 17


@pytest.mark.parametrize(
    "env, message",
    [
        (Noise(box(4), box(2, -1, 4)), "another `observation_space`"),
        (Noise(action_space=box(2, -1, 5)), "another `action_space`"),
        (Noise(action_space=spaces.Discrete(2)), "another `action_space`"),
    ],
)
def test_the_environment_must_fit(env, message, tmp_path):
    stock_file("ddpg", tmp_path / "stock")
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "stock", env)


@pytest.mark.parametrize("algorithm", [sb3_contrib.CrossQ, sb3_contrib.TRPO])
def test_other_algorithms_are_named(algorithm, tmp_path):
    algorithm("MlpPolicy", "Pendulum-v1", policy_kwargs={"net_arch": [2]}).save(tmp_path / "stock")
    with pytest.raises(ValueError, match=f"was saved by {algorithm.__name__}"):
        load(tmp_path / "stock", "Pendulum-v1")


def same_actions(model, stock, space):
    space.seed(0)
    samples = [space.sample() for _ in range(40)]
    return all(model.predict(o, deterministic=True)[0] == stock.predict(o, deterministic=True)[0] for o in samples)


def test_an_override_keeps_the_files_other_settings(tmp_path):
    keywords = {"features_extractor_class": Normalised, "activation_fn": th.nn.Tanh}
    stock, env = stock_file("dqn", tmp_path / "stock", policy_kwargs=keywords)
    model = load(
        tmp_path / "stock", env, policy_kwargs={"features_extractor_class": Normalised}, replay_buffer_kwargs={}
    )
    assert model.policy.activation_fn is th.nn.Tanh and model.n_steps == 3
    assert same_actions(model, stock, env.observation_space)


def test_dict_keys_follow_the_file(tmp_path):
    stock = sb3.DQN("MultiInputPolicy", Noise(spaces.Dict([("z", box(2, -9, 9)), ("a", box(2, -9, 9))])), seed=0)
    stock.save(tmp_path / "stock")
    sorted_space = spaces.Dict({"z": box(2, -9, 9), "a": box(2, -9, 9)})
    assert same_actions(load(tmp_path / "stock", Noise(sorted_space)), stock, sorted_space)
    with pytest.raises(ValueError, match="another `observation_space`"):
        load(tmp_path / "stock", Noise(spaces.Dict(b=box(2), c=box(2))))


def test_a_rate_that_decayed_past_zero_gives_way_to_the_default(tmp_path):
    stock, env = stock_file("dqn", tmp_path / "stock", learning_rate=lambda progress: 1e-3 * progress, train_freq=7)
    assert stock.policy.optimizer.param_groups[0]["lr"] < 0
    assert load(tmp_path / "stock", env).learning_rate == 1e-4


def test_the_action_noise_of_several_environments(tmp_path):
    noise = sb3.common.noise.NormalActionNoise(np.zeros(1), np.full(1, 0.25))
    env = sb3.common.env_util.make_vec_env("Pendulum-v1", 2)
    sb3.DDPG("MlpPolicy", env, action_noise=noise, policy_kwargs={"net_arch": [2]}).learn(4).save(tmp_path / "stock")
    assert repr(load(tmp_path / "stock", "Pendulum-v1").learn(1).action_noise) == repr(noise)


def test_td3_opens_a_file_that_looks_like_ddpgs(tmp_path, no_pickle):
    options = {"policy_delay": 1, "target_noise_clip": 0, "policy_kwargs": {"net_arch": [4]}}
    stock = sb3.TD3("MlpPolicy", "Pendulum-v1", **options)
    stock.save(tmp_path / "td3")
    for model in (TD3.load(tmp_path / "td3", "Pendulum-v1"), load(tmp_path / "td3", "Pendulum-v1")):
        np.testing.assert_array_equal(weights(model), weights(stock))


def test_own_attributes_come_along_and_code_does_not_run(tmp_path):
    stock = sb3.DQN("MlpPolicy", Noise())
    stock.best, stock.note = np.arange(3), Mark(tmp_path / "mark")
    stock.save(tmp_path / "stock")
    with pytest.warns(UserWarning, match="`note`.*allow_pickle=True"):
        assert DQN.load(tmp_path / "stock").best.tolist() == [0, 1, 2]
    assert not (tmp_path / "mark").exists()


def test_classes_pickled_whole_from_a_script_are_found_by_name(tmp_path, monkeypatch, no_pickle):
    policy = type("ScriptPolicy", (sb3.dqn.MlpPolicy,), {"__module__": "__main__"})
    extractor = type("ScriptExtractor", (Normalised,), {"__module__": "__main__"})
    for cls in (policy, extractor):
        monkeypatch.setattr(sys.modules["__main__"], cls.__name__, cls, raising=False)
    sb3.DQN(policy, Noise(), policy_kwargs={"features_extractor_class": extractor}).save(tmp_path / "stock")
    model = DQN.load(tmp_path / "stock")
    assert (type(model.policy), type(model.q_net.features_extractor)) == (policy, extractor)


@pytest.mark.parametrize(
    "space", [IMAGE, spaces.Discrete(3), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(4), spaces.Dict(a=box())]
)
def test_a_space_whose_pickle_is_unreadable_comes_from_its_text(space, tmp_path):
    stock = sb3.DQN("MultiInputPolicy" if type(space) is spaces.Dict else "MlpPolicy", Noise(space), buffer_size=1)
    stock.save(path := tmp_path / "stock.zip")
    entry = json.loads(members(path)["data"])["observation_space"] | {":serialized:": ""}
    file = altered(path, {"observation_space": entry})
    if type(space) is spaces.Dict:
        with pytest.raises(ValueError, match="Pass `env=`"):
            load(file)
    else:
        assert load(file).observation_space == stock.observation_space


@pytest.mark.parametrize("stock, algorithm", [(sb3.A2C, A2C), (sb3.DQN, DQN)])
def test_a_file_that_shows_vec_normalize_does_not_act_on_raw_observations(stock, algorithm, tmp_path):
    def bare():
        return DummyVecEnv([lambda: Noise(box(3, 50, 60))])

    env = VecNormalize(bare())
    stock("MlpPolicy", env, seed=0).learn(5).save(path := tmp_path / "stock")
    for call in (lambda: load(path), lambda: load(path, bare()), lambda: algorithm.load(path, bare())):
        with pytest.raises(ValueError, match="trained under VecNormalize"):
            call()
    with pytest.warns(UserWarning, match="trained under VecNormalize"):  # SB3's own way, with the wrapper apart.
        algorithm.load(path)
    assert load(path, env).get_vec_normalize_env() is env


@pytest.mark.parametrize(
    "train_freq, n_episodes_rollout, expected", [(-1, 1, (1, "episode")), (-1, 3, (3, "episode")), (4, -1, (4, "step"))]
)
def test_the_oldest_files_give_the_length_of_a_rollout_in_two_entries(train_freq, n_episodes_rollout, expected):
    env = Noise(action_space=box())
    old = sb3.TD3("MlpPolicy", env, gradient_steps=-1, learning_starts=0, policy_kwargs={"net_arch": [8]})
    old.train_freq = train_freq
    old.n_episodes_rollout = n_episodes_rollout
    old.save(file := io.BytesIO())

    model = load(file, env, batch_size=4)
    assert (model.train_freq.frequency, model.train_freq.unit.value) == expected
    assert not hasattr(model, "n_episodes_rollout")
    assert model.learn(12)._n_updates > 0
    assert load(file, train_freq=7).train_freq.frequency == 7
