"""Twin and categorical critics, on problems with known answers."""

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext import C51, D4PG, DDPG, TD3
from tests.helpers import Bandit, Loop, box, logged, small
from tests.rules.test_closed_form import STATE, solve

SUPPORT = {"n_atoms": 21, "v_min": -2, "v_max": 3}
BACKENDS = pytest.mark.parametrize("backend", ["torch", "fused"])


def gamble():
    """The action is the stake. It wins twice the stake, or loses it, on the toss of a coin."""
    return Bandit(box(1, 0, 1), lambda action, rng: action[0] * rng.choice([-1, 2]))


@pytest.mark.slow
@pytest.mark.parametrize("algorithm, options", [(DDPG, SUPPORT), (TD3, SUPPORT), (D4PG, {})])
def test_the_distribution_of_a_gamble_that_the_actor_takes(algorithm, options):
    model = solve(algorithm, gamble(), 2000, **options)
    assert model.predict(STATE)[0] > 0.75  # It starts at 0.5. D4PG's `saturation_penalty` can hold it near 0.9.
    values, probabilities = model.return_distribution(STATE, [1.0])
    assert probabilities[abs(values + 1) < 0.3].sum() == pytest.approx(0.5, abs=0.07)
    assert probabilities[abs(values - 2) < 0.3].sum() == pytest.approx(0.5, abs=0.07)
    assert model.q_values(STATE, [1.0]) == pytest.approx(values @ probabilities, abs=1e-4)
    batch = model.return_distribution(np.ones((3, 1)), np.ones((3, 1)))
    np.testing.assert_allclose(batch, np.stack([[values, probabilities]] * 3, axis=1), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("alpha, stake", [(0.25, 0), (0.95, 1)])
def test_a_risk_averse_actor_declines_it(alpha, stake):
    # The worst share alpha has the mean (2 * (alpha - 0.5) - 0.5) / alpha for each unit staked: 0 at 0.75.
    assert solve(D4PG, gamble(), 2000, cvar_alpha=alpha).predict(STATE)[0] == pytest.approx(stake, abs=0.1)


@pytest.mark.slow
def test_a_categorical_critic_bootstraps():
    model = solve(
        D4PG, Loop(box(1, 0, 4), lambda action, _: 100 - 25 * (action[0] - 3) ** 2), 2500, target_policy_noise=0
    )
    assert model.predict(STATE)[0] == pytest.approx(3, abs=0.25)
    np.testing.assert_allclose(model.q_values(np.ones((3, 1)), [[2.0], [3.0], [4.0]]), [175, 200, 175], atol=6)


@BACKENDS
@pytest.mark.parametrize("n_atoms", [None, 3])
@pytest.mark.parametrize("terminates", [False, True])
def test_the_target_follows_the_lower_critic(terminates, n_atoms, backend):
    model = small(TD3, Loop(box(), lambda *_: 0), n_atoms=n_atoms, gamma=0.5, backend=backend).learn(4)
    outputs = {-10: [99, 0, 0], 0: [0, 99, 0], 10: [0, 0, 99]}
    for network, constant in zip([model.critic.qf0, *model.critic_target.q_networks], (0, 10, -10), strict=True):
        network[-1].weight.data.zero_()
        network[-1].bias.data[:] = th.tensor(outputs[constant] if n_atoms else constant)
    batch = model.replay_buffer.sample(4)
    batch.dones[0] = terminates
    model.replay_buffer.sample = lambda *_, **__: batch._replace(discounts=None)
    model.train(1, 4)
    assert logged(model, "train/td_error") == pytest.approx(0.5 * 10 * (4 - terminates) / 4, abs=1e-4)


def with_linear_critics(slopes, backend, **options):
    """Each critic's value, and its target's, is its slope times the action. The actor gives 0, and its target 0.5."""
    options |= {"gamma": 0.5, "policy_delay": 1, "target_policy_noise": 0, "critic_learning_rate": 1e-12}
    model = small(TD3, Loop(box(), lambda *_: 0), backend=backend, policy_kwargs={"net_arch": []}, **options).learn(4)
    for parameter in model.policy.parameters():
        parameter.data.zero_()
    model.actor_target.mu[0].bias.data.fill_(np.arctanh(0.5))
    for critic in (model.critic, model.critic_target):
        for network, slope in zip(critic.q_networks, slopes, strict=True):
            network[0].weight.data[0, -1] = slope
    return model


@BACKENDS
@pytest.mark.parametrize("twin_objective, direction", [("first", 1), ("mean", -1)])
def test_which_critic_the_actor_climbs(twin_objective, direction, backend):
    model = with_linear_critics((1, -3), backend, twin_objective=twin_objective)
    model.train(1, 4)
    assert np.sign(model.predict(STATE)[0]) == direction


@BACKENDS
@pytest.mark.parametrize("target_actor, next_action", [(True, 0.5), (False, 0)])
def test_which_actor_gives_the_next_action(target_actor, next_action, backend):
    model = with_linear_critics((0, -8), backend, target_actor=target_actor)
    model.train(1, 4)
    assert logged(model, "train/td_error") == pytest.approx(0.5 * 8 * next_action, abs=1e-4)


@BACKENDS
def test_the_penalty_brings_back_an_actor_that_is_stuck_at_a_bound(backend):
    def action(penalty):
        options = {"saturation_penalty": penalty, "learning_rate": 0.05, "backend": backend}
        model = small(DDPG, Bandit(box(), lambda action, _: -abs(action[0])), **options)
        model.actor.mu[-2].bias.data.fill_(30)
        return model.learn(80).predict(STATE)[0].item()

    assert action(0) == 1 and action(1) < 0.9


def test_a_narrow_support_warns_if_it_was_chosen_and_is_an_error_if_not():
    env = VecNormalize(make_vec_env(lambda: Bandit(box(), lambda *_: 50)), norm_reward=False)
    with pytest.warns(UserWarning, match="support .* too narrow"):
        small(TD3, env, n_atoms=5, v_max=10).learn(60)
    with pytest.raises(ValueError, match=r"support .* too narrow"):
        small(TD3, env, n_atoms=5).learn(60)


@pytest.mark.parametrize(
    "algorithm, options, message",
    [
        (DDPG, {"v_min": 0}, "give `n_atoms`"),
        (TD3, {"cvar_alpha": 0.5}, "give `n_atoms`"),
        (TD3, {"n_atoms": 5, "v_min": 3, "v_max": 3}, "`v_min` must be below"),
        (TD3, {"policy_delay": 0}, "`policy_delay`"),
        (D4PG, {"huber_delta": 1}, "`huber_delta`"),
        (D4PG, {"auto_scale": True, "v_max": 5}, "chooses the support"),
        (C51, {"n_atoms": None}, "`n_atoms`"),
    ],
)
def test_what_is_refused(algorithm, options, message):
    with pytest.raises(ValueError, match=message):
        small(algorithm, **options)


def test_d4pg_scales_unless_it_is_given_a_support_and_a_plain_critic_has_no_distribution():
    assert small(D4PG).auto_scale and not small(D4PG, v_min=-5).auto_scale
    with pytest.raises(TypeError, match="`n_atoms`"):
        small(TD3).return_distribution(np.zeros(3), np.zeros(2))
