"""With `auto_scale`, units do not matter, and whatever comes out is in the environment's."""

import io
import warnings

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext import C51, D4PG, DDPG, DQN, IQN, NAF, QRDQN, SAC, TD3, TQC, Rainbow, evaluate, load, plots
from sb3_ext.experts import record
from sb3_ext.exploration import Explorer
from sb3_ext.policies.observation_scale import ObservationScale
from tests.helpers import (
    CONTINUOUS,
    DISCRETE,
    Bandit,
    Counter,
    Loop,
    Noise,
    action_space_for,
    box,
    logged,
    small,
    weights,
)
from tests.rules.test_closed_form import STATE, TWO, gamble, solve


def in_units(env, factor, scale=1.0, shift=0.0):
    space = box(env.observation_space.shape[0], -np.inf, np.inf)
    env = gym.wrappers.TransformObservation(env, lambda o: ((o + shift) * scale).astype(np.float32), space)
    return gym.wrappers.TransformReward(env, lambda reward: reward * factor)


def scaled(algorithm, env=None, *args, **options):
    return small(algorithm, env, *args, auto_scale=True, **options)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("algorithm", [*DISCRETE, *CONTINUOUS])
@pytest.mark.parametrize("factor, scale", [(1e4, [1e-6, 1, 1e5]), (1e-4, [1e3, 1e-2, 7])])
def test_other_units_give_the_same_run(algorithm, backend, factor, scale):
    def run(*units):
        env = in_units(Noise(action_space=action_space_for(algorithm)), *units)
        keywords = {"net_arch": [8], "optimizer_kwargs": {"eps": 1e-3}}
        options = {"prioritized": True, "n_steps": 2, "learning_rate": 0.01, "policy_kwargs": keywords}
        model = scaled(algorithm, env, backend=backend, **options).learn(40)
        actions = [np.zeros(2)] * (algorithm in CONTINUOUS)
        return model, model.q_values(env.reset(seed=1)[0], *actions)

    (plain, values), (odd, odd_values) = run(1), run(factor, np.array(scale), np.array([3, -20, 0]))
    np.testing.assert_allclose(weights(odd), weights(plain), atol=1e-4)
    np.testing.assert_allclose(odd_values / factor, values, atol=2e-3)
    for name in ("mean_q", "td_error", "value_unit", *["actor_loss"] * (algorithm is DDPG)):
        assert logged(odd, f"train/{name}") / factor == pytest.approx(logged(plain, f"train/{name}"), abs=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("factor", [1e4, -1e-4])
@pytest.mark.parametrize("algorithm", [DQN, C51, QRDQN, Rainbow])
def test_values_under_a_short_time_limit_are_exact_and_in_the_environments_units(algorithm, factor):
    # Five steps collect under half of a value at this discount. The one observation entry is constant.
    env = in_units(Loop(TWO, lambda action, _: 5 + action), factor, 1e6)
    model = solve(algorithm, env, 2000, gamma=0.9, auto_scale=True)
    expected = np.array([5, 6]) + 0.9 * (60 if factor > 0 else 50)
    np.testing.assert_allclose(model.q_values(STATE * 1e6) / factor, expected, atol=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", CONTINUOUS)
def test_continuous_values_and_actions(algorithm):
    env = Loop(box(1, 0, 500), lambda action, _: 1e5 - (action[0] - 300) ** 2 / 10)
    # Dropping quantiles lowers the value by design, and extreme ones are slow to settle.
    few = {"net_arch": [16, 16], "activation_fn": th.nn.Tanh, "n_quantiles": 3}
    options = {"top_quantiles_to_drop_per_net": 0, "policy_kwargs": few} if algorithm is TQC else {}
    if algorithm is SAC:  # With tanh, some seeds settle 30 or more from the peak.
        options = {"policy_kwargs": {"net_arch": [16, 16]}}
    model = solve(algorithm, env, 1500, auto_scale=True, **options)
    assert model.predict(STATE)[0] == pytest.approx(300, abs=25)
    assert model.q_values(STATE, [100]) == pytest.approx(2e5 - 4000, abs=400)


def test_a_distribution_and_its_plot_are_in_the_environments_units():
    model = solve(C51, in_units(Bandit(TWO, gamble), 1000), 2000, auto_scale=True, n_atoms=41)
    values, probabilities = model.return_distribution(STATE)
    assert probabilities[1, abs(values[1] + 1000) < 1].sum() == pytest.approx(0.25, abs=0.04)
    assert probabilities[1, abs(values[1] - 2000) < 1].sum() == pytest.approx(0.75, abs=0.04)
    assert plots.return_distribution(model, STATE).axes[0].get_xlim() == pytest.approx((-1550, 2550))


class Corridor(gym.Env):
    """Only the sixth cell pays, and it ends the episode."""

    observation_space, action_space = box(1, 0, 6), TWO

    def reset(self, seed=None, options=None):
        self.cell = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.cell = self.cell + 1 if action else 0
        return np.array([self.cell], np.float32), float(self.cell == 6), self.cell == 6, False, {}


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("factor", [1e4, 1e-4])
@pytest.mark.parametrize("algorithm", [DQN, C51])
def test_a_sparse_reward(algorithm, factor):
    atoms = {"n_atoms": 51} if algorithm is C51 else {}
    # Random actions alone would reach the reward only about twenty times.
    options = {"gamma": 0.9, "auto_scale": True, "exploration_final_eps": 0.3}
    model = solve(algorithm, in_units(Corridor(), factor), 2500, **options, **atoms)
    values = model.q_values(np.arange(6.0)[:, None]) / factor
    np.testing.assert_allclose(values[:, 1], 0.9 ** np.arange(5, -1, -1), atol=0.04)


def test_before_any_reward_the_scale_is_one():
    model = scaled(DQN, Loop(TWO, lambda *_: 0)).learn(400)
    assert model.policy.auto_scale.returns.centre_and_unit() == [0, 1]


@given(st.integers(0, 999), st.sampled_from([1e-6, 1.0, 1e6]), st.integers(2, 40))
def test_the_statistics_are_numpys(seed, unit, n_rows):
    space = spaces.Dict(a=box(2), b=spaces.Box(0, 9, (2, 2), int), image=spaces.Box(0, 255, (1, 2, 2), np.uint8))
    rng, scale = np.random.default_rng(seed), ObservationScale(space)
    rows = {"a": rng.normal(50, [1, 0], (n_rows, 2)) * unit, "b": rng.normal(size=(n_rows, 2, 2))}
    rows = {key: array.astype(np.float32) for key, array in rows.items()} | {"image": np.ones((n_rows, 1, 2, 2))}
    for part in np.array_split(np.arange(n_rows), 2):
        scale.add_observations({key: array[part] for key, array in rows.items()})
    result = scale({key: th.from_numpy(array) for key, array in rows.items()})
    for key in "ab":
        exact = rows[key].astype(float)
        expected = (exact - exact.mean(0)) / np.where(np.ptp(exact, 0) > 0, exact.std(0), np.inf)
        np.testing.assert_allclose(result[key], expected, atol=0.01)
    assert (result["image"] == 1).all()
    far = scale({"a": th.tensor([[1e9, 1e9]]), "b": th.zeros(1, 2, 2)})["a"]
    assert far.tolist() == [[10, 0]]  # The network has never seen the constant entry change.


@pytest.mark.parametrize("algorithm", [DQN, IQN, NAF, DDPG])
def test_predicting_changes_nothing_and_every_way_of_copying_keeps_the_statistics(algorithm, tmp_path):
    def build():
        env = Noise(spaces.Dict(a=box(2, 900, 1000), b=spaces.Discrete(2)), action_space_for(algorithm))
        return scaled(algorithm, env, "MultiInputPolicy")

    model, other = build().learn(30), build()
    observations = {"a": np.random.default_rng(0).uniform(900, 1000, (50, 2)), "b": np.ones(50, int)}
    actions = [np.zeros((50, 2))] * (algorithm in CONTINUOUS)
    before, chosen = model.q_values(observations, *actions), model.policy.predict(observations, deterministic=True)[0]
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    other.set_parameters(tmp_path / "model")
    for copy in (model, other, load(tmp_path / "model")):
        np.testing.assert_array_equal(copy.q_values(observations, *actions), before)
    alone = type(model.policy).load(tmp_path / "policy")
    np.testing.assert_array_equal(alone.predict(observations, deterministic=True)[0], chosen)


def test_demonstrations_and_a_given_buffer_count_once():
    shown = record(lambda o: o[:, 0] > 2, Counter(length=5), 2)
    model = scaled(DQN, Counter(), demonstrations=shown, pretrain_steps=2, gamma=0.5).learn(0).learn(0)
    assert model.policy.auto_scale.observations.moments[:, :4].tolist() == [[10, 2, 2, pytest.approx(2**-0.5)]]
    assert model.policy.auto_scale.returns.centre_and_unit() == pytest.approx([1.9375 / 2, 1.9375 / 15])
    played, fresh = (scaled(DQN, make_vec_env(Noise, 2)) for _ in range(2))
    played.learn(60).save_replay_buffer(file := io.BytesIO())
    fresh.load_replay_buffer(io.BytesIO(file.getvalue()))
    fresh.train(1)
    fresh.train(1)
    th.testing.assert_close(fresh.policy.auto_scale.observations.moments, played.policy.auto_scale.observations.moments)


def test_experts_explorers_and_metrics_get_the_environments_units():
    seen = {}

    class Looking(Explorer):
        def act(self, step):
            np.testing.assert_allclose(step.q_values(), model.q_values(step.observations), rtol=1e-6)
            seen["explorer"] = step.q_values().mean()
            return step.greedy_actions()

    def metric(observations, clean, perturbed):
        np.testing.assert_allclose(clean, model.q_values(observations), rtol=1e-4)
        seen["metric"] = clean.mean()
        return 0.1

    def expert(observations):
        seen["expert"] = observations.min()
        return np.zeros(len(observations))

    for options in ({"explorer": Looking, "expert": expert}, {"param_noise": True, "param_noise_metric": metric}):
        model = scaled(DQN, in_units(Counter(length=5), 1e4, 1, 1e4), **options)
        model.learn(20)
    assert len(seen) == 3 and min(seen.values()) >= 1e4


def test_her_leaves_room_for_the_rewards_that_it_makes_up():
    options = {"replay_buffer_class": sb3.HerReplayBuffer, "gamma": 0.5, "learning_starts": 30}
    env = gym.wrappers.TransformReward(BitFlippingEnv(14), lambda reward: reward + np.random.normal(0, 0.01))
    env = gym.Wrapper(env)
    env.step = lambda action, step=env.step: (*(result := step(action))[:2], False, result[2] or result[3], result[4])
    centre, unit = scaled(DQN, env, "MultiInputPolicy", **options).learn(60).policy.auto_scale.returns.centre_and_unit()
    assert centre + 7.5 * unit == pytest.approx(0)


@pytest.mark.parametrize("support", [{"v_min": 0}, {"v_max": 100}, {"v_min": -10.0, "v_max": 10.0}])
def test_a_given_support_is_refused_and_turns_a_default_off(support):
    with pytest.raises(ValueError, match=r"`auto_scale=True`.*`v_min`"):
        Rainbow("MlpPolicy", Noise(), auto_scale=True, **support)
    assert Rainbow.auto(Noise(), **support).auto_scale is False


def test_vec_normalize_is_refused_wherever_it_comes_in_and_turns_a_default_off():
    model, env = scaled(C51).learn(20), VecNormalize(make_vec_env(Noise))
    model.save(file := io.BytesIO())
    for call in (lambda: scaled(C51, env), lambda: model.set_env(env), lambda: load(file, env)):
        with pytest.raises(ValueError, match=r"`auto_scale=True`.*VecNormalize"):
            call()
    for override in ({"v_max": 3}, {"auto_scale": False}):
        with pytest.raises(ValueError, match="auto_scale"):
            load(file, **override)
    assert C51.auto(env).auto_scale is False and model.get_vec_normalize_env() is None
    env.obs_rms.mean += 5
    assert (evaluate(model, env, seed=0) == evaluate(model, Noise(), seed=0)).all()


@pytest.mark.parametrize(
    "units, named", [((1, 1e3), "Observations"), ((1, 1e-4), "Observations"), ((1e3,), "returns"), ((1e-4,), "returns")]
)
def test_a_run_far_from_unit_scale_warns_once(units, named):
    with pytest.warns(UserWarning, match=f"{named} reach .* `auto_scale=True`") as caught:
        small(DQN, in_units(Noise(), *units), train_freq=20).learn(300).learn(300)
    assert len(caught) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scaled(DQN, in_units(Noise(), *units), train_freq=20).learn(100)
        small(DQN, VecNormalize(make_vec_env(lambda: in_units(Noise(), *units))), train_freq=20).learn(100)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("env", ["CartPole-v1", "MountainCar-v0", "Acrobot-v1", "Pendulum-v1"])
def test_the_usual_tasks_get_no_warning(env):
    small(NAF if "Pendulum" in env else DQN, env, train_freq=50, buffer_size=2000).learn(1000)


@pytest.mark.parametrize("algorithm", [*DISCRETE, *CONTINUOUS])
def test_it_is_on_unless_the_class_has_a_twin_in_sb3_or_a_support_or_vec_normalize_is_given(algorithm):
    def is_on(wrap=lambda env: env, **options):
        env = wrap(make_vec_env(lambda: Noise(action_space=action_space_for(algorithm))))
        return algorithm("MlpPolicy", env, buffer_size=9, policy_kwargs={"net_arch": [4]}, **options).auto_scale

    atoms = {"n_atoms": 11} if issubclass(algorithm, DDPG | C51) or algorithm is SAC else {}
    assert is_on() is (algorithm not in (DQN, QRDQN, DDPG, TD3, SAC, TQC))
    assert is_on(VecNormalize, **atoms) is is_on(auto_scale=False, **atoms) is False
    logs = record(small(algorithm), Noise(action_space=action_space_for(algorithm)), 1)
    assert is_on(demonstrations=logs) and not is_on(VecNormalize, demonstrations=logs)
    assert not atoms or (is_on(**atoms), is_on(v_max=10, **atoms)) == (True, False)


def test_a_loaded_model_keeps_its_own_setting():
    small(NAF, auto_scale=False).learn(12).save(file := io.BytesIO())
    assert load(file).auto_scale is False


@pytest.mark.parametrize("algorithm", [C51, Rainbow, D4PG])
def test_the_defaults_tell_returns_beyond_ten_apart(algorithm):
    env = Bandit(box() if algorithm is D4PG else TWO, lambda action, _: 50 if np.sum(action) > 0 else 20)
    model = algorithm("MlpPolicy", env, learning_starts=200, batch_size=32, train_freq=1, seed=0).learn(700)
    values = model.q_values([STATE, STATE], [[-0.9], [0.9]]) if algorithm is D4PG else model.q_values(STATE)
    np.testing.assert_allclose(values, [20, 50], rtol=0.1)
