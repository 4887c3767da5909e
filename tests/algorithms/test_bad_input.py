"""Input on which stock SB3 goes wrong without a word."""

import copy
import signal
import warnings
from functools import partial

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_ext import C51, DDPG, DQN, IQN, NAF, QRDQN, Rainbow, load
from tests.helpers import CONTINUOUS, DISCRETE, Counter, Each, Noise, action_space_for, box, small, stop_at, weights


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [DQN, DDPG])
@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("what, length", [("reward", 99), ("observation", 99), ("final observation", 15)])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_value_that_is_not_finite_stops_training_and_spoils_nothing(
    algorithm, normalized, what, length, bad, tmp_path
):
    def spoil(step, observation, reward):
        return (
            (observation, reward)
            if step != 15
            else (observation, bad)
            if what == "reward"
            else (observation + bad, reward)
        )

    space = action_space_for(algorithm)
    env = DummyVecEnv([lambda: Counter(space), lambda: Counter(space, length, spoil)])
    model = small(algorithm, VecNormalize(env) if normalized else env)
    with pytest.raises(ValueError, match=f"Environment 1 gave a NaN or infinite {what} at step 30"):
        model.learn(100)
    assert model.replay_buffer.size() == 14
    model.save(tmp_path / "model")
    model.learn(20, reset_num_timesteps=False)
    assert np.isfinite(weights(model)).all()
    assert np.isfinite(load(tmp_path / "model", env).get_env().reset()).all()


BAD = [
    *[(DQN, name, value) for name, value in [("gamma", 2), ("tau", -1), ("batch_size", 0), ("n_steps", 0)]],
    *[(DQN, name, 2) for name in ("exploration_initial_eps", "exploration_final_eps", "priority_beta", "demo_ratio")],
    *[(DQN, "gamma", value) for value in (float("nan"), "high", None, True)],
    *[(DQN, "train_freq", value) for value in (0, 1.5, (1, "hour"))],
    (DQN, "buffer_size", 10.5),
    (DQN, "learning_rate", -1),
    (DQN, "dueling", "mean"),
    (DQN, "double_q", "perhaps"),
    (DQN, "huber_delta", 0),
    (DQN, "backend", "jax"),
    (DQN, "q_filter", True),
    (C51, "v_min", 100),
    (C51, "n_atoms", 1),
    (C51, "munchausen", True),
    (QRDQN, "kappa", -1),
    (IQN, "cvar_alpha", 0),
    (Rainbow, "param_noise", True),
    (NAF, "covariance", "sparse"),
    (NAF, "q_filter", True),
    (NAF, "action_noise", 0.1),
    (DDPG, "action_noise_std", -0.1),
    (DDPG, "expert_prob", "lin_2"),
    (DDPG, "expert_prob", 0.5),
    (DDPG, "explorer", object()),
]


@pytest.mark.slow
@pytest.mark.parametrize("algorithm, name, value", BAD)
def test_bad_values_are_named_at_construction_and_at_load(algorithm, name, value, tmp_path):
    with pytest.raises(ValueError, match=f"`{name}`"):
        small(algorithm, **{name: value})
    small(algorithm).save(tmp_path / "model")
    for loader in (load, algorithm.load):
        with pytest.raises(ValueError, match=f"`{name}`"):
            loader(tmp_path / "model", **{name: value})


@pytest.mark.parametrize(
    "algorithm, options, message",
    [
        (DQN, {"munchausen": True, "double_q": True}, "`munchausen`.*`double_q`"),
        (DQN, {"expert_prob": 0.5}, "`expert_prob` has no effect without `expert=`"),
        (DQN, {"pretrain_steps": 5}, "`pretrain_steps` has no effect without `demonstrations=`"),
        (DQN, {"policy_kwargs": {"dueling": True}}, "Pass `dueling` to DQN itself"),
        (DQN, {"replay_buffer_kwargs": {"gamma": 0.5}}, "Pass `gamma` to DQN itself"),
        (DQN, {"replay_buffer_class": ReplayBuffer, "n_steps": 3}, "cannot honour `n_steps`"),
        (QRDQN, {"n_quantiles": 5, "policy_kwargs": {"n_quantiles": 7}}, "conflicts"),
        (DDPG, {"action_noise": lambda: 0, "action_noise_std": 0.1}, "exclude each other"),
    ],
)
def test_options_that_do_not_go_together(algorithm, options, message):
    with pytest.raises(ValueError, match=message):
        small(algorithm, **options)


@pytest.mark.parametrize(
    "option", [{"prioritized": True}, {"n_steps": 3}, {"use_masking": True}, {"demonstrations": {}}]
)
def test_her_refuses_what_it_cannot_honour(option):
    with pytest.raises(ValueError, match=f"HerReplayBuffer` cannot honour `{next(iter(option))}`"):
        small(DQN, BitFlippingEnv(4), "MultiInputPolicy", replay_buffer_class=HerReplayBuffer, **option)


def test_a_misspelt_or_foreign_option_is_named(tmp_path):
    with pytest.raises(TypeError, match=r"no argument `prioritised`\. Did you mean `prioritized`"):
        small(C51, prioritised=True)
    with pytest.raises(TypeError, match="NAF has no argument `dueling`"):
        small(NAF, dueling=True)
    small(DQN).save(tmp_path / "model")
    with pytest.raises(TypeError, match="Did you mean `gamma`"):
        load(tmp_path / "model", gama=0.9)


@pytest.mark.parametrize(
    "algorithm, space, advice",
    [
        (C51, box(), "NAF, DDPG or PPO"),
        (DDPG, spaces.MultiDiscrete([2, 2]), "Use DQN"),
        (NAF, spaces.Discrete(2), "Use DQN"),
    ],
)
def test_a_wrong_action_space_names_what_to_use(algorithm, space, advice):
    with pytest.raises(ValueError, match=advice):
        small(algorithm, Counter(space))


def test_values_as_yaml_gives_them():
    typed = {"learning_rate": "1e-3", "buffer_size": 1e3, "batch_size": "8", "train_freq": [2.0, "step"]}
    clean = {"learning_rate": 0.001, "buffer_size": 1000, "batch_size": 8, "train_freq": 2}
    typed |= {"double_q": "true", "prioritized": "False", "dueling": True, "huber_delta": "None"}
    clean |= {"double_q": True, "prioritized": False, "dueling": "avg", "huber_delta": None}
    np.testing.assert_array_equal(*(weights(small(DQN, **options).learn(40)) for options in (typed, clean)))


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", DISCRETE)
def test_discrete_spaces_that_do_not_start_at_zero(algorithm):
    env = Noise(spaces.Discrete(4, start=10), spaces.Discrete(3, start=-1))
    model = small(algorithm, env).learn(60)  # The environment asserts that each action is in its space.
    observations = np.arange(10, 14)
    for predictor in (model, model.policy):
        chosen = predictor.predict(observations, deterministic=True)[0]
        np.testing.assert_array_equal(chosen, model.q_values(observations).argmax(axis=1) - 1)
    model.exploration_rate = 1.0
    np.random.seed(0)
    assert set(model.predict(np.full(100, 10), deterministic=False)[0]) == {-1, 0, 1}


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", CONTINUOUS)
@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(np.float32([-1, 2]), np.float32([1, 2])),
        spaces.Box(0.1, 0.7, (2, 3)),
        spaces.Box(0, 1, (2,), np.float64),
    ],
)
def test_odd_boxes(algorithm, space):
    model = small(algorithm, Noise(action_space=space), action_noise_std=3.0).learn(40)
    assert np.isfinite(weights(model)).all()
    assert np.isfinite(model.q_values(np.zeros(3), space.high))


def last_return_before(model, row):
    return model.replay_buffer._get_samples(np.array([row - 1])).rewards.item()


def test_returns_are_cut_at_every_reset(tmp_path):
    model = small(DQN, Counter(), n_steps=9, gamma=1.0).learn(20).learn(20)
    assert last_return_before(model, 20) == 1
    model.learn(20, reset_num_timesteps=False)
    assert last_return_before(model, 40) == 9
    model.save_replay_buffer(tmp_path / "buffer")
    model.learn(5, reset_num_timesteps=False).save(tmp_path / "model")
    for env, force_reset in ((Counter(), True), (model.get_env(), False)):  # The second buffer is five steps behind.
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            resumed = load(tmp_path / "model", env, force_reset=force_reset)
            resumed.load_replay_buffer(tmp_path / "buffer")
            resumed.learn(20, reset_num_timesteps=False)
        assert last_return_before(resumed, 60) == 1


def test_overrides_reach_the_buffer(tmp_path):
    model = small(DQN, Counter(), n_steps=2).learn(20)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = DQN.load(tmp_path / "model", Counter(), gamma=0.5, n_steps=3, prioritized=True)
    loaded.load_replay_buffer(tmp_path / "buffer")
    assert last_return_before(loaded, 1) == 1.75 and loaded.replay_buffer.prioritized


@pytest.mark.parametrize("algorithm", [QRDQN, IQN, DDPG])
def test_the_users_dicts_are_untouched(algorithm):
    options = {
        "policy_kwargs": {"net_arch": [4], "normalize_images": False, "features_extractor_kwargs": {}},
        "replay_buffer_kwargs": {"handle_timeout_termination": True},
    }
    before = copy.deepcopy(options)
    env = Noise(spaces.Dict(x=box()), action_space_for(algorithm))
    small(algorithm, env, "MultiInputPolicy", n_steps=3, **options).learn(12)
    assert options == before


def test_each_environment_has_its_own_coin():
    model = small(DQN, make_vec_env(lambda: Counter(spaces.Discrete(1000)), 8), learning_starts=0, gradient_steps=0)
    model.exploration_schedule = lambda _: 0.5
    counts = []

    def count_greedy(callback):
        counts.append((callback.locals["actions"] == model.predict(model._last_obs, deterministic=True)[0]).sum())

    model.learn(8 * 200, Each(count_greedy))
    assert np.mean(counts) == pytest.approx(4, abs=0.4) and np.var(counts) == pytest.approx(2, abs=0.7)
    model.exploration_rate = 0.5
    np.random.seed(0)
    assert 20 < np.unique(model.predict(np.zeros((100, 1)), deterministic=False)[0], return_counts=True)[1].max() < 80


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("how", ["callback stops", "callback raises", "signal", "environment raises"])
def test_the_buffer_stays_true_when_training_is_cut_short(how):
    def spoil(step, *result):
        if step == 14 and how in ("signal", "environment raises"):
            signal.raise_signal(signal.SIGINT) if how == "signal" else interrupt()
        return result

    model = small(DQN, Counter(spoil=spoil), train_freq=4)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        if how == "callback stops":
            model.learn(40, stop_at(14))
        else:
            with pytest.raises(KeyboardInterrupt):
                model.learn(
                    40, Each(lambda c: interrupt() if (c.num_timesteps, how) == (14, "callback raises") else None)
                )
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)
    buffer = model.learn(10, reset_num_timesteps=False).replay_buffer
    rows = slice(buffer.size())
    assert buffer.size() == model.num_timesteps
    assert (buffer.next_observations[rows] == buffer.observations[rows] + 1).all()
    assert buffer.timeouts[rows].nonzero()[0].tolist() == ([12] if how == "environment raises" else [])


@pytest.mark.parametrize("algorithm", DISCRETE)
@pytest.mark.parametrize("dueling", ["avg", "max", "naive"])
def test_q_is_the_same_alone_or_in_a_batch(algorithm, dueling):
    model, observations = small(algorithm, dueling=dueling), np.random.default_rng(0).normal(size=(5, 3))
    np.testing.assert_allclose(model.q_values(observations), [model.q_values(o) for o in observations], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2, 18])
@pytest.mark.parametrize("covariance", ["full", "diag"])
@pytest.mark.parametrize("extreme", [0.0, 1e30, -1e30])
@pytest.mark.parametrize("backend", ["torch", "fused"])
def test_naf_stays_finite_and_peaks_at_its_action(size, covariance, extreme, backend):
    model = small(NAF, Noise(action_space=box(size, -2, 3)), covariance=covariance, backend=backend, auto_scale=False)
    with th.no_grad():
        model.q_net.q_net[-1].bias[1 + size :] += extreme
    model.learn(20)
    rng = np.random.default_rng(0)
    observations = rng.normal(size=(9, 3)).astype(np.float32)
    value = model.q_net(th.from_numpy(observations))[0].detach().numpy()
    others = model.q_values(observations, rng.uniform(-2, 3, (9, size)))
    assert np.isfinite(weights(model)).all() and np.isfinite(others).all() and (others <= value).all()
    np.testing.assert_allclose(model.q_values(observations, model.predict(observations)[0]), value, atol=1e-4)


def test_divergence_is_an_error():
    with pytest.raises(FloatingPointError, match="diverged at step"):
        small(DQN, learning_rate=1e30, huber_delta=None).learn(100)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm, options", [(DDPG, {"param_noise": True}), (NAF, {"covariance": "diag"})])
def test_ten_thousand_action_entries(algorithm, options):
    def expert(observations):
        return np.full((len(observations), 10_000), 0.9)

    env = Noise(action_space=box(10_000, 0, 1))
    model = small(algorithm, env, expert=expert, bc_weight=100, learning_rate=0.02, **options).learn(80)
    assert model.predict(np.zeros(3))[0].mean() > 0.7
    with pytest.raises(ValueError, match="use 'diag'"):
        small(NAF, env)


def test_an_evaluation_on_the_training_environment_cuts_the_episode():
    model = small(DQN, Counter(length=20), n_steps=3, gamma=1.0).learn(8)
    evaluate_policy(model, model.get_env(), 1)
    buffer = model.learn(4, reset_num_timesteps=False).replay_buffer
    assert buffer.observations[:12].ravel().tolist() == [*range(8), *range(4)] and last_return_before(model, 8) == 1


def test_a_nan_at_reset_leaves_the_statistics_alone():
    class Broken(Counter):
        def reset(self, seed=None, options=None):
            return super().reset()[0] + np.nan, {}

    env = VecNormalize(make_vec_env(Broken))
    with pytest.raises(ValueError, match="Environment 0 gave a NaN or infinite observation at step 0"):
        small(DQN, env).learn(5)
    assert np.isfinite(env.obs_rms.mean).all()


def test_noise_settings_without_the_noise_are_refused(tmp_path):
    small(DDPG, param_noise=True, param_noise_distance=0.1).save(tmp_path / "model")
    assert DDPG.load(tmp_path / "model", param_noise=False).param_noise_distance == 0.1  # A file's own must open.
    for make in (partial(small, DDPG), partial(DDPG.load, tmp_path / "model")):
        with pytest.raises(ValueError, match="no effect without `param_noise=True`"):
            make(param_noise=False, param_noise_distance=0.1)


@pytest.mark.parametrize("algorithm", DISCRETE)
def test_predict_explores_only_when_asked_to(algorithm):
    model, observations = small(algorithm, noisy=True), np.ones((200, 3))
    model.exploration_rate = 0.5
    assert set(model.predict(observations)[0]) == {model.q_values(observations[0]).argmax()}
    assert len(set(model.predict(observations, deterministic=False)[0])) == 3


def test_training_explores_through_a_users_predict():
    class Own(DQN):
        def predict(self, *args, **options):
            return super().predict(*args, **options)

    small(Own, env := Counter(spaces.Discrete(50)), learning_starts=0, exploration_final_eps=1).learn(60)
    assert len(set(np.ravel(env.actions))) > 20
