"""Each family on a problem small enough to solve by hand."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_ext import C51, DDPG, DQN, IQN, NAF, QRDQN, Rainbow
from tests.helpers import DISCRETE, Bandit, Counter, Loop, box, logged, small, weights

pytestmark = pytest.mark.slow

STATE = np.ones(1, np.float32)
TWO = spaces.Discrete(2)


def solve(algorithm, env, steps=1200, **options):
    settings = {"learning_rate": "lin_0.01", "batch_size": 64, "buffer_size": steps, "n_steps": 1, "gamma": 0.5}
    settings |= {"learning_starts": 100, "policy_kwargs": {"net_arch": [16, 16]}}
    if algorithm in DISCRETE:
        settings |= {"exploration_initial_eps": 1.0, "exploration_final_eps": 1.0, "target_update_interval": 20}
    else:
        # A ReLU critic is piecewise linear, so its peak is a corner anywhere near the true one.
        smooth = {"net_arch": [16, 16], "activation_fn": th.nn.Tanh}
        settings |= {"action_noise_std": 0.5, "tau": 0.1, "policy_kwargs": smooth}
    return small(algorithm, env, **{**settings, **options}).learn(steps)


@pytest.mark.parametrize(
    "algorithm, options",
    [
        (DQN, {}),
        (DQN, {"double_q": True, "dueling": "max", "prioritized": True, "huber_delta": None}),
        (DQN, {"dueling": "naive", "tau": 0.1, "target_update_interval": 1, "layer_norm": True}),
        (C51, {"v_min": 0, "v_max": 4, "n_atoms": 21}),
        (Rainbow, {"v_min": 0, "v_max": 4, "n_atoms": 21}),
        (QRDQN, {"kappa": 0}),
        (IQN, {"steps": 600}),
    ],
)
def test_optimal_values_bootstrap_past_the_time_limit(algorithm, options):
    # Action 1 pays 1 for ever, so it is worth 1 / (1 - 0.5); action 0 pays nothing first.
    model = solve(algorithm, Loop(TWO, lambda action, _: action), **options)
    np.testing.assert_allclose(model.q_values(STATE), [1, 2], atol=0.05)
    assert model.predict(STATE, deterministic=True)[0] == 1


def gamble(action, rng):
    """Action 0 pays 0.5. Action 1 pays -1 a quarter of the time and otherwise 2: 1.25 on average."""
    return 0.5 if action == 0 else -1 if rng.random() < 0.25 else 2


def test_c51_recovers_the_distribution_and_cvar_avoids_the_gamble():
    model = solve(C51, Bandit(TWO, gamble), 2500, v_min=-1, v_max=2, n_atoms=4)
    values, probabilities = model.return_distribution(STATE[None])
    np.testing.assert_allclose(values, [[[-1, 0, 1, 2]] * 2])
    np.testing.assert_allclose(probabilities, [[[0, 0.5, 0.5, 0], [0.25, 0, 0, 0.75]]], atol=0.04)
    assert model.predict(STATE, deterministic=True)[0] == 1
    model.cvar_alpha = 0.25
    assert model.predict(STATE, deterministic=True)[0] == 0


@pytest.mark.parametrize("algorithm, tolerance", [(QRDQN, 0.06), (IQN, 0.12)])
def test_quantiles_of_a_uniform_reward(algorithm, tolerance):
    model = solve(algorithm, Bandit(TWO, lambda action, rng: rng.random() * (1 + action)), 1500, kappa=0)
    values, probabilities = model.return_distribution(STATE)
    np.testing.assert_allclose(values / [[1], [2]], [[0.1, 0.3, 0.5, 0.7, 0.9]] * 2, atol=tolerance)
    np.testing.assert_allclose(probabilities, 0.2)


@pytest.mark.parametrize(
    "algorithm, options", [(QRDQN, {}), (IQN, {}), (C51, {"v_min": -2, "v_max": 4, "n_atoms": 25})]
)
def test_cvar_also_chooses_the_targets_action(algorithm, options):
    # A cautious agent goes on with 0.5 per step, which is worth 1; a bold one's action 0 would be worth 1.75.
    options = options if algorithm is C51 else {"kappa": 0}
    if algorithm is IQN:  # With ReLU, about one seed in five never tells the actions' lowest quantiles apart.
        options["policy_kwargs"] = {"net_arch": [16, 16], "activation_fn": th.nn.Tanh}
    model = solve(algorithm, Loop(TWO, gamble), cvar_alpha=0.2, **options)
    assert model.predict(STATE, deterministic=True)[0] == 0
    assert model.q_values(STATE)[0] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("backend", ["torch", "auto"])
@pytest.mark.parametrize("algorithm", [DQN, QRDQN, IQN])
def test_the_munchausen_target(algorithm, backend):
    options = {"munchausen": True, "n_steps": 2, "gamma": 0.5, "learning_starts": 99, "backend": backend}
    model = small(algorithm, Counter(), auto_scale=False, **options).learn(2)
    model.replay_buffer._draw_slots = lambda count, *_: (np.zeros(count, int), np.ones(count, np.float32))
    first, last = model._trainer.rule().outputs_for(np.array([[0.0], [2.0]]), None)[0].astype(float)
    action, temperature = model.replay_buffer.actions[0, 0, 0], 0.03
    soft_first, soft_last = (temperature * np.logaddexp.reduce(q / temperature) for q in (first, last))
    target = 1 + 0.5 + 0.9 * np.clip(first[action] - soft_first, -1, 0) + 0.25 * soft_last
    model.train(1, batch_size=512)
    # IQN's values are at drawn fractions, and so only near those on the grid.
    assert logged(model, "train/td_error") == pytest.approx(
        abs(target - first[action]), abs=0.02 if algorithm is IQN else 1e-5
    )


@pytest.mark.parametrize("algorithm", [DQN, QRDQN])
def test_values_are_true_returns_although_munchausen_widens_their_gaps(algorithm):
    # The bonus makes the network's gaps ten times as wide, until it is clipped at -0.9.
    env = Loop(spaces.Discrete(3), lambda action, _: [1.0, 0.95, 0.0][action])
    model = solve(algorithm, env, 3000, munchausen=True, gamma=0.5, auto_scale=False)
    true_values = [2.0, 1.95, 1.0]
    assert model.q_values(STATE) == pytest.approx(true_values, abs=0.03)
    if algorithm is QRDQN:
        returns, _ = model.return_distribution(STATE)
        assert returns.mean(axis=1) == pytest.approx(true_values, abs=0.03)


def test_double_q_reduces_overestimation():
    # Every action pays pure noise, so every true value is 0, and a maximum over ten estimates is too high.
    def mean_value(double_q, seed):
        env = Loop(spaces.Discrete(10), lambda _, rng: rng.normal())
        options = {"learning_rate": 0.02, "batch_size": 8, "gamma": 0.9, "huber_delta": None}
        return (
            solve(DQN, env, 2000, double_q=double_q, seed=seed, target_update_interval=100, **options)
            .q_values(STATE)
            .mean()
        )

    single, double = (np.mean([mean_value(double_q, seed) for seed in range(3)]) for double_q in (False, True))
    assert single > 0.5 and abs(double) < 0.75 * single


@pytest.mark.parametrize("algorithm", [NAF, DDPG])
def test_a_quadratic_reward_in_the_environments_units(algorithm):
    model = solve(algorithm, Loop(box(1, 0, 4), lambda action, _: 1 - 0.25 * (action[0] - 3) ** 2), 2000)
    assert model.predict(STATE)[0] == pytest.approx(3, abs=0.25)
    values = model.q_values(np.ones((3, 1)), np.array([[2.0], [3.0], [4.0]]))
    np.testing.assert_allclose(values, [1.75, 2, 1.75], atol=0.06)


def test_only_a_full_covariance_couples_the_actions():
    env = Bandit(box(2), lambda action, _: -((action[0] + action[1]) ** 2) - 0.1 * (action @ action))
    actions = np.array([[0.5, 0.5], [0.5, -0.5]])
    full, diagonal = (solve(NAF, env, covariance=kind).q_values(np.ones((2, 1)), actions) for kind in ("full", "diag"))
    np.testing.assert_allclose(full, [-1.05, -0.05], atol=0.03)
    assert diagonal[1] - diagonal[0] < 0.5


@pytest.mark.parametrize("backend", ["torch", "fused"])
def test_ddpg_warm_up_rates_and_hard_targets(backend):
    def parts(model):
        return [network.parameters_to_vector() for network in (model.actor, model.critic, model.critic_target)]

    options = {"learning_rate": 1e-3, "critic_learning_rate": 1e-2, "tau": 1.0, "target_update_interval": 3}
    model = small(DDPG, actor_learning_starts=13, backend=backend, **options)
    actor, critic, _ = parts(model)
    first = parts(model.learn(11))  # Adam's first step moves a weight by the learning rate.
    assert (first[0] == actor).all() and (first[2] == critic).all()
    assert abs(first[1] - critic).max() == pytest.approx(1e-2, rel=1e-3)
    third = parts(model.learn(2, reset_num_timesteps=False))
    assert abs(third[0] - actor).max() == pytest.approx(1e-3, rel=1e-3)
    assert (third[1] == third[2]).all()


def test_noisy_layers_are_off_when_deterministic_and_learn_their_scale():
    model = small(Rainbow, Counter())
    sigma = model.q_net.q_net[0].weight_sigma.detach().clone()
    assert len({int(model.predict(STATE)[0]) for _ in range(30)}) == 1
    np.random.seed(0)
    assert len({int(model.predict(STATE, deterministic=False)[0]) for _ in range(100)}) == 2
    assert model.learn(30).exploration_rate == 0
    assert not th.equal(sigma, model.q_net.q_net[0].weight_sigma) and np.isfinite(weights(model)).all()


def test_c51_warns_once_of_a_narrow_support():
    with pytest.warns(UserWarning, match="too narrow") as caught:
        model = solve(C51, Loop(TWO, lambda *_: 1), 400, v_min=-1, v_max=1)
    assert len(caught) == 1 and logged(model, "train/clipped_mass") > 0.9


def test_beta_rises_to_one():
    model = small(DQN, prioritized=True, priority_beta=0.4)
    model.learn(100, callback=lambda *_: model.num_timesteps <= 50, log_interval=None)
    assert logged(model, "train/priority_beta") == pytest.approx(0.7)


@pytest.mark.parametrize("backend", ["torch", "fused"])
def test_naf_comes_back_from_a_saturated_action(backend):
    env = Bandit(box(), lambda action, _: -(action[0] ** 2))
    model = small(NAF, env, learning_rate=0.02, learning_starts=999, backend=backend).learn(200)
    model.q_net.q_net[-1].bias.data[1] = 12
    model.train(600, batch_size=32)
    assert model.predict(STATE)[0] < 0.8


@pytest.mark.parametrize("backend", ["torch", "fused"])
def test_naf_ends_near_a_bound_that_is_best_despite_noisy_rewards(backend):
    env = Bandit(box(), lambda action, rng: action[0] + 2 * rng.normal())
    model = small(NAF, env, learning_rate=0.005, learning_starts=9999, backend=backend).learn(2000)
    model._n_updates = 20_000
    model.train(600, batch_size=32)
    # Seeds give 0.82 to 0.95. With the early updates' way back from saturation left on, they give 0.42 to 0.5.
    assert model.predict(STATE)[0] > 0.7
