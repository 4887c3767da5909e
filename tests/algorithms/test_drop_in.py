"""DQN, QRDQN, DDPG, TD3, SAC and TQC against the classes that they stand in for."""

import inspect
import subprocess
import sys
from copy import deepcopy

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_ext import C51, DDPG, DQN, NAF, QRDQN, SAC, TD3, TQC
from sb3_ext.policies import A3CCNN, GridCNN, ImpalaCNN
from sb3_ext.replay import ReplayBuffer
from tests.helpers import CONTINUOUS, DISCRETE, FAMILIES, Counter, Each, Noise, action_space_for, logged, small, weights
from tests.sampling import sample

pytestmark = pytest.mark.slow

TWINS = [(DQN, sb3.DQN, "CartPole-v1"), (QRDQN, sb3_contrib.QRDQN, "CartPole-v1"), (DDPG, sb3.DDPG, "Pendulum-v1")]
TWINS += [(TD3, sb3.TD3, "Pendulum-v1"), (SAC, sb3.SAC, "Pendulum-v1"), (TQC, sb3_contrib.TQC, "Pendulum-v1")]
IMAGE = spaces.Box(0, 255, (36, 36, 3), np.uint8)


@pytest.mark.parametrize("ours, theirs, _", TWINS)
def test_same_arguments_order_and_defaults(ours, theirs, _):
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]

    for method in ("__init__", "load", "save", "load_replay_buffer", "set_parameters"):
        assert positional(getattr(ours, method)) == positional(getattr(theirs, method))


@pytest.mark.parametrize("ours, theirs, env", TWINS)
def test_same_attributes_and_initial_weights(ours, theirs, env):
    own, stock = (cls("MlpPolicy", env, seed=3) for cls in (ours, theirs))
    td3_only = {"policy_delay", "target_noise_clip", "target_policy_noise"}
    assert {name for name in vars(stock) if not hasattr(own, name)} <= (td3_only if ours is DDPG else set())
    assert own.policy_kwargs == stock.policy_kwargs
    np.testing.assert_array_equal(weights(own), weights(stock))


@pytest.mark.parametrize("backend", ["torch", "fused"])
@pytest.mark.parametrize("n_steps", [1, 3])
@pytest.mark.parametrize("ours, theirs, env", TWINS)
def test_updates_equal_theirs(ours, theirs, env, n_steps, backend):
    settings = {"policy_kwargs": {"net_arch": [16, 16]}, "learning_rate": 1e-3, "n_steps": n_steps, "seed": 0}
    stock = theirs("MlpPolicy", env, learning_starts=200, **deepcopy(settings)).learn(220)
    own = ours("MlpPolicy", env, backend=backend, **settings)
    own.set_logger(sb3.common.logger.Logger(None, []))
    own.set_parameters(stock.get_parameters())
    if issubclass(ours, SAC):
        own.log_ent_coef.data.copy_(stock.log_ent_coef)
    before, batch = weights(own), stock.replay_buffer.sample(32)
    for model in (own, stock):
        model.replay_buffer.sample = lambda *_, **__: batch
        th.manual_seed(0)
        model.train(gradient_steps=3, batch_size=32)
    assert abs(weights(own) - before).max() > 1e-3
    np.testing.assert_allclose(weights(own), weights(stock), atol=1e-6)
    for name in ("train/critic_loss", "train/actor_loss") if ours in CONTINUOUS else ("train/loss",):
        assert logged(own, name) == pytest.approx(logged(stock, name), rel=1e-5)


@pytest.mark.parametrize("backend", ["torch", "fused"])
@pytest.mark.parametrize("learning_starts", [0, 50])
@pytest.mark.parametrize("ours, theirs, env", TWINS)
def test_a_seed_gives_sb3s_whole_run(ours, theirs, env, learning_starts, backend):
    settings = {
        "seed": 5,
        "learning_starts": learning_starts,
        "learning_rate": 1e-3,
        "batch_size": 16,
        "buffer_size": 90,
    }
    settings |= {} if ours in CONTINUOUS else {"target_update_interval": 30, "exploration_fraction": 0.8}
    own = ours("MlpPolicy", env, policy_kwargs={"net_arch": [8]}, backend=backend, **settings).learn(150)
    stock = theirs("MlpPolicy", env, policy_kwargs={"net_arch": [8]}, **settings).learn(150)
    np.testing.assert_allclose(own.replay_buffer.actions, stock.replay_buffer.actions, atol=1e-4)
    np.testing.assert_allclose(weights(own), weights(stock), atol=1e-4)


def test_a_cnn_update_equals_sb3s():
    settings = {
        "buffer_size": 50,
        "learning_starts": 99,
        "seed": 0,
        "policy_kwargs": {"features_extractor_kwargs": {"features_dim": 8}},
    }
    own, stock = (cls("CnnPolicy", Noise(IMAGE), **settings).learn(20) for cls in (DQN, sb3.DQN))
    batch = stock.replay_buffer.sample(8)
    for model in (own, stock):
        model.replay_buffer.sample = lambda *_, **__: batch
        model.train(gradient_steps=1)
    for ours, theirs in zip(own.q_net.parameters(), stock.q_net.parameters(), strict=True):
        np.testing.assert_allclose(ours.grad, theirs.grad, atol=1e-6)
    np.testing.assert_allclose(weights(own), weights(stock), atol=1e-5)


@pytest.mark.parametrize("tau", [1.0, 0.25])
@pytest.mark.parametrize("backend", ["torch", "fused"])
def test_on_step_updates_the_target(tau, backend):
    model = small(DQN, tau=tau, target_update_interval=10**6, backend=backend).learn(30)
    online, target = model.q_net.parameters_to_vector(), model.q_net_target.parameters_to_vector()
    model.target_update_interval = 1
    model._on_step()
    assert not np.allclose(online, target)
    np.testing.assert_allclose(model.q_net_target.parameters_to_vector(), tau * online + (1 - tau) * target, atol=1e-7)


class Normalised(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 3)
        self.norm, self.dropout = th.nn.BatchNorm1d(3), th.nn.Dropout()

    def forward(self, observations):
        return self.dropout(self.norm(observations))


@pytest.mark.parametrize("algorithm, options", [(DQN, {"double_q": True}), (QRDQN, {"param_noise": True}), (NAF, {})])
def test_batch_norm_moves_once_per_update_and_reaches_the_target(algorithm, options):
    keywords = {"features_extractor_class": Normalised, "net_arch": [8]}
    model = small(algorithm, policy_kwargs=keywords, tau=0.0, target_update_interval=1, **options).learn(30)
    model._on_step()
    online, target = (network.features_extractor.norm for network in model._trained_networks()[0][:2])
    assert online.num_batches_tracked == model._n_updates == 20
    assert th.equal(online.running_mean, target.running_mean) and not target.training
    assert online.bias.any() and not target.bias.any()


@pytest.mark.parametrize("algorithm", DISCRETE + CONTINUOUS)
@pytest.mark.parametrize(
    "policy, space",
    [
        ("CnnPolicy", IMAGE),
        ("MultiInputPolicy", spaces.Dict(image=IMAGE, x=spaces.Box(-1, 1, (2,)), k=spaces.Discrete(3))),
    ],
)
def test_images_and_dicts_with_every_replay_option(algorithm, policy, space):
    env = make_vec_env(lambda: Noise(space, action_space_for(algorithm)), 2)
    env = VecNormalize(env, norm_obs_keys=["x"]) if policy == "MultiInputPolicy" else VecNormalize(env, norm_obs=False)
    model = small(algorithm, env, policy, prioritized=True, n_steps=3)
    before = weights(model)
    model.learn(16)
    assert np.isfinite(weights(model)).all() and (weights(model) != before).any()
    assert model.action_space.contains(model.predict(space.sample())[0])
    stored, seen = model.replay_buffer.next_observations, env.get_original_obs()
    stored, seen = (stored["image"], seen["image"]) if isinstance(seen, dict) else (stored, seen)
    still_open = model.replay_buffer.dones[7] == 0
    assert still_open.any() and (stored[7] == seen.transpose(0, 3, 1, 2))[still_open].all()


@pytest.mark.parametrize(
    "extractor, space, n_weights",
    [
        (A3CCNN, spaces.Box(0, 255, (4, 84, 84), np.uint8), 4112 + 8224 + 2592 * 256 + 256),
        (GridCNN, spaces.Box(0, 1, (10, 10, 4), bool), 592 + 1024 * 128 + 128),
        (GridCNN, spaces.Box(0, 1, (7, 10, 10)), 1024 + 1024 * 128 + 128),
        (ImpalaCNN, spaces.Box(0, 255, (64, 64, 3), np.uint8), 97_600 + 2048 * 256 + 256),
    ],
)
def test_extractors_have_their_papers_sizes_and_train(extractor, space, n_weights):
    model = small(DQN, Noise(space), "CnnPolicy", policy_kwargs={"features_extractor_class": extractor, "net_arch": []})
    network = model.learn(12).q_net.features_extractor
    assert sum(parameter.numel() for parameter in network.parameters()) == n_weights
    assert network.cnn[0].weight.grad.any()


@pytest.mark.parametrize("algorithm", FAMILIES)
def test_her(algorithm):
    env = BitFlippingEnv(4, continuous=algorithm in CONTINUOUS)
    options = {"replay_buffer_class": sb3.HerReplayBuffer, "param_noise": True}
    model = small(algorithm, env, "MultiInputPolicy", **options).learn(30).learn(30)
    assert isinstance(model.replay_buffer, sb3.HerReplayBuffer) and model._n_updates == 50
    assert model.replay_buffer.ep_length.max() <= 4  # No episode runs on over the reset between the calls.


@pytest.mark.parametrize("algorithm", DISCRETE + CONTINUOUS)
def test_a_policy_or_a_network_saves_alone(algorithm, tmp_path):
    options = {"dueling": "max", "noisy": True} if algorithm in DISCRETE else {}
    model = small(algorithm, layer_norm=True, backend="torch", **options).learn(30)
    observations = np.random.default_rng(0).normal(size=(50, 3)).astype(np.float32)
    for module in (model.policy, model._trained_networks()[0][0]):
        module.save(tmp_path / "alone")
        loaded = type(module).load(tmp_path / "alone")
        np.testing.assert_array_equal(loaded.parameters_to_vector(), module.parameters_to_vector())
        np.testing.assert_array_equal(*(m.predict(observations, deterministic=True)[0] for m in (loaded, model)))


def test_a_policy_derived_from_sb3s_decides_the_actions():
    class Always(sb3.dqn.policies.DQNPolicy):
        def _predict(self, obs, deterministic=True):
            return th.ones(len(obs), dtype=th.long)

    env = Counter()
    small(DQN, env, Always, learning_starts=0, exploration_initial_eps=0, exploration_final_eps=0).learn(30)
    assert np.all(env.actions)
    with pytest.raises(ValueError, match="Always cannot honour `dueling`"):
        small(DQN, env, Always, dueling=True)
    assert small(DQN, env, sb3.dqn.MlpPolicy, dueling=True).active_backend == "fused"


def test_a_subclass_collects_through_its_own_predict():
    class Always(DQN):
        def predict(self, observation, **_):
            return np.ones(len(observation), int), None

    env = Counter()
    small(Always, env, learning_starts=0).learn(30)
    assert np.all(env.actions)


def test_a_callback_can_change_the_reward_before_it_is_stored():
    model = small(DQN, Counter()).learn(20, Each(lambda callback: callback.locals["rewards"].fill(5)))
    assert (model.replay_buffer.rewards[:20] == 5).all()


@pytest.mark.parametrize(
    "algorithm, options, names",
    [
        (C51, {"v_min": -50, "v_max": 50}, "train/loss train/clipped_mass rollout/exploration_rate"),
        (
            DDPG,
            {"expert": lambda o: o[:, :2]},
            "train/actor_loss train/critic_loss train/cloning_loss rollout/expert_share",
        ),
    ],
)
def test_tensorboard_shows_why_a_run_fails(algorithm, options, names, tmp_path):
    env = Noise(action_space=action_space_for(algorithm))
    settings = {"learning_starts": 10, "batch_size": 8, "prioritized": True, "param_noise": True, "seed": 0}
    algorithm("MlpPolicy", env, tensorboard_log=str(tmp_path), **settings, **options).learn(120, progress_bar=True)
    found = EventAccumulator(str(tmp_path / f"{algorithm.__name__}_1")).Reload().Tags()["scalars"]
    shared = "train/mean_q train/td_error train/priority_beta rollout/param_noise_std rollout/param_noise_distance"
    assert set(found) >= {*names.split(), *shared.split()}


def test_importing_changes_nothing_and_needs_no_extra():
    code = """
import sys, numpy, torch, stable_baselines3, sb3_contrib
state = lambda: (torch.get_num_threads(), numpy.geterr(), torch.get_rng_state().tolist(), str(numpy.random.get_state()))
before, loaded = state(), set(sys.modules)
import sb3_ext
assert state() == before
assert not {"ray", "rl_zoo3", "minari", "huggingface_hub", "matplotlib", "optuna"} & (set(sys.modules) - loaded)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_the_public_modules_come_with_the_package_where_no_extra_is_installed():
    code = """
import sys
sys.modules.update(dict.fromkeys(["matplotlib", "pandas", "pyarrow", "loky", "optuna", "rl_zoo3", "ray", "onnx"]))
import sb3_ext
assert sb3_ext.experts.record and sb3_ext.wrappers.FinalActionMask
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("algorithm", [DQN, QRDQN])
@pytest.mark.filterwarnings("ignore")
def test_a_traced_policy_takes_any_batch_size(algorithm):
    policy, observations = small(algorithm).policy, th.linspace(-9, 9, 15).view(5, 3)
    assert th.equal(th.jit.trace(policy, observations[:1])(observations), policy(observations))


def test_a_network_derived_from_sb3s_decides_the_actions():
    class Always(sb3.dqn.policies.QNetwork):
        def _predict(self, observation, deterministic=True):
            return th.full((len(observation),), 7)

    class Own(DQN.policy_aliases["MlpPolicy"]):
        def make_q_net(self):
            return Always(**self._update_features_extractor(self.net_args))

    env = Counter(spaces.Discrete(50))
    small(DQN, env, Own, learning_starts=0, exploration_initial_eps=0, exploration_final_eps=0).learn(20)
    assert set(np.ravel(env.actions)) == {7}
    with pytest.raises(ValueError, match="Own cannot honour `noisy`"):
        small(DQN, env, Own, noisy=True)


def test_cvar_with_a_policy_derived_from_sb3_contribs():
    class Own(sb3_contrib.qrdqn.policies.QRDQNPolicy):
        pass

    model, observations = small(QRDQN, policy=Own, cvar_alpha=0.2), np.random.default_rng(0).normal(0, 9, (99, 3))
    worst = model.return_distribution(observations)[0].min(axis=2).argmax(axis=1)
    assert (model.predict(observations, deterministic=True)[0] == worst).all()


@pytest.mark.parametrize("algorithm, stock", [(DQN, sb3.dqn), (QRDQN, sb3_contrib.qrdqn), (DDPG, sb3.ddpg)])
def test_sb3s_class_loads_a_policy_without_options(algorithm, stock, tmp_path):
    model = small(algorithm, policy=stock.MlpPolicy)
    model.policy.save(tmp_path / "policy")
    assert (stock.MlpPolicy.load(tmp_path / "policy").parameters_to_vector() == weights(model)).all()


@pytest.mark.parametrize("shape, channels", [((12, 8, 8), 12), ((8, 8, 12), 12), ((10, 10, 10), 10), ((9, 7, 3), 3)])
def test_the_grid_extractor_finds_the_channels(shape, channels):
    assert GridCNN(spaces.Box(0, 1, shape)).cnn[0].in_channels == channels


def test_layer_norm_reaches_a_cnns_features():
    model = small(DQN, Noise(IMAGE), "CnnPolicy", policy_kwargs={}, param_noise=True).learn(12)
    assert [m.normalized_shape for m in model.q_net.modules() if isinstance(m, th.nn.LayerNorm)] == [(512,)]


def test_a_buffer_subclass_is_sampled_through_its_override():
    class Doubled(ReplayBuffer):
        def _get_samples(self, batch_inds, env=None):
            samples = super()._get_samples(batch_inds, env)
            return samples._replace(rewards=2 * samples.rewards)

    assert (sample(small(DQN, Counter(), replay_buffer_class=Doubled).learn(12), 4).rewards == 2).all()
